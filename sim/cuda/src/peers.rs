//! Access to another context's buffers: peer access within a process, and IPC between processes.
//! Neither takes new memory.

use memwarden_sim_wire::{Object, abi::Fields};

use crate::{
    Cuda, PAGE,
    error::{Error, Result},
    memory::{Kind, Region, Width},
};

const MAGIC: u64 = u64::from_le_bytes(*b"sim-ipc1");

/// `CUipcMemHandle`: a magic number, the object, its size, the buffer's offset and the GPU's UUID.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct IpcHandle([u8; 64]);

impl Cuda {
    /// The devices on which a context's buffers are mapped, its own first.
    pub fn devices_with_access(&mut self, context: u64) -> Result<Vec<usize>> {
        let mut devices = vec![self.context(context)?.device];
        for peer in &self.contexts[&context].peers {
            let device = self.contexts[peer].device;
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        Ok(devices)
    }

    /// Gives the current context access to `owner`'s buffers, or takes it away.
    pub fn set_peer_access(&mut self, owner: u64, enable: bool) -> Result {
        let (accessor, device) = self.current()?;
        let context = self.contexts.get_mut(&owner).ok_or(Error::InvalidContext)?;
        Error::PeerAccessUnsupported.unless(context.device != device)?;
        if enable {
            Error::PeerAccessAlreadyEnabled.unless(!context.peers.contains(&accessor))?;
            context.peers.push(accessor);
        } else {
            Error::PeerAccessNotEnabled.unless(context.peers.contains(&accessor))?;
            context.peers.retain(|&peer| peer != accessor);
        }
        let mapped = self.devices_with_access(owner)?.contains(&device);
        for (&address, region) in &self.regions {
            if region.context != owner || region.is_on_host() {
                continue;
            }
            if mapped {
                self.rm.map_for(address, region.bytes, region.handle, &[device])?;
            } else {
                self.rm.unmap_for(address, region.bytes, device)?;
            }
        }
        Ok(())
    }

    pub fn ipc_handle(&self, address: u64) -> Result<IpcHandle> {
        let (start, _) = self.buffer_at(address).ok_or(Error::InvalidValue)?;
        let (base, region) = self.region_at(address).ok_or(Error::InvalidValue)?;
        Error::InvalidValue.unless(matches!(region.kind, Kind::Buffer { .. } | Kind::Block))?;
        let mut bytes = [0; 64];
        bytes
            .put64(0, MAGIC)
            .put32(8, self.rm.client)
            .put32(12, region.handle)
            .put64(16, region.bytes);
        bytes.put64(24, start - base).put(32, &self.rm.gpus[region.device].uuid);
        Ok(IpcHandle(bytes))
    }

    /// Maps the whole object, so a small buffer brings its block along.
    pub fn open_ipc(&mut self, IpcHandle(ipc): IpcHandle) -> Result<u64> {
        let (context, _) = self.current()?;
        let (source, bytes, offset) = ((ipc.u32(8), ipc.u32(12)), ipc.u64(16), ipc.u64(24));
        Error::InvalidValue
            .unless(ipc.u64(0) == MAGIC && offset < bytes && bytes.is_multiple_of(PAGE))?;
        Error::InvalidContext.unless(source.0 != self.rm.client)?;
        for (address, region) in
            self.regions.iter_mut().filter(|(_, region)| region.context == context)
        {
            if let Kind::Opened { source: known, opens } = &mut region.kind
                && *known == source
            {
                *opens += 1;
                return Ok(address + offset);
            }
        }
        let device = self
            .rm
            .gpus
            .iter()
            .position(|gpu| gpu.uuid == ipc.array(32))
            .ok_or(Error::InvalidDevice)?;
        let handle = self.rm.duplicate(device, Object { client: source.0, handle: source.1 })?;
        let kind = Kind::Opened { source, opens: 1 };
        Ok(self.place(Region { bytes, context, device, handle, kind }, Width::Wide)? + offset)
    }

    pub fn close_ipc(&mut self, address: u64) -> Result {
        let (base, _) = self.region_at(address).ok_or(Error::InvalidValue)?;
        let Some(Region { kind: Kind::Opened { opens, .. }, .. }) = self.regions.get_mut(&base)
        else {
            return Err(Error::InvalidValue);
        };
        *opens -= 1;
        if *opens == 0 { self.release(base) } else { Ok(()) }
    }
}
