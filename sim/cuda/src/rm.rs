//! This process's client of the resource manager, and the ioctls that libcuda sends it.

use std::{
    env,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use memwarden_sim_wire::{
    Link, Node, Object,
    abi::{Branch, Fields, class, control, escape, saturate, uvm},
};

use crate::{
    devices::visible,
    error::{Error, Result},
    port::{Nested, Port, address_of},
};

const OWNER: u32 = 0x6375_6461;
const FLAGS: u32 = 0x1_c101;
const ATTR_VIDEO: u32 = 0x1800_0000;
const ATTR_SYSTEM: u32 = 0x1a00_0000;
const FLAG_VIRTUAL: u32 = 0x8_0000;
const PIN_FLAGS: u32 = 0x4000_1010;

/// A GPU that `CUDA_VISIBLE_DEVICES` lets this process see.
pub struct Gpu {
    pub minor: u32,
    pub instance: u32,
    pub uuid: [u8; 16],
    pub total_bytes: u64,
    pub device: u32,
    pub subdevice: u32,
    node: OwnedFd,
}

/// It never changes after `cuInit`, so threads use it without the library's lock.
pub struct Rm {
    pub port: Port,
    pub client: u32,
    /// By CUDA ordinal.
    pub gpus: Vec<Gpu>,
    pub context_bytes: u64,
    branch: Branch,
    control: OwnedFd,
    uvm: OwnedFd,
    next_handle: AtomicU32,
}

impl Rm {
    /// Does what `cuInit` does. It takes no video memory.
    pub fn open() -> Result<Self> {
        let link = Link::find().ok_or(Error::NoDevice)?;
        let driver = link.snapshot().map_err(|_| Error::NoDevice)?;
        let port = Port { link, has_nodes: driver.has_nodes };
        let mut rm = Self {
            control: port.open(Node::Control {})?,
            uvm: port.open(Node::Uvm {})?,
            port,
            client: 0,
            gpus: Vec::new(),
            context_bytes: driver.context_bytes,
            branch: Branch::of(&driver.version),
            next_handle: AtomicU32::new(0x5c00_0001),
        };
        let mut cards = [0; 32 * 72];
        rm.escape(&rm.control, escape::CARD_INFO, &mut cards, Nested::default())?;
        rm.client = rm.new_client()?;
        rm.free(rm.client, rm.client)?;
        rm.client = rm.new_client()?;
        rm.alloc(rm.client, 0xcb33, &mut [])?;
        rm.control(rm.client, control::SET_SHARE_POLICY, &mut [0; 12], None)?;
        rm.control(rm.client, control::ATTACHED_IDS, &mut [0; 128], None)?;
        rm.unified(uvm::INITIALIZE, &mut [0; 16], 8)?;

        let cards: Vec<_> = cards.chunks_exact(72).filter(|card| card[0] != 0).collect();
        let uuids = cards.iter().map(|card| rm.uuid(card.u32(16))).collect::<Result<Vec<_>>>()?;
        let choice = env::var_os("CUDA_VISIBLE_DEVICES");
        for index in visible(choice.as_ref().map(|text| text.to_string_lossy()).as_deref(), &uuids)?
        {
            let gpu = rm.attach(cards[index].u32(56), cards[index].u32(16), uuids[index])?;
            rm.gpus.push(gpu);
        }
        for device in 0..rm.gpus.len() {
            rm.memory(device, class::VIRTUAL_MEMORY, 1 << 32)?;
        }
        Ok(rm)
    }

    fn new_client(&self) -> Result<u32> {
        let mut data = [0; 32];
        self.escape(&self.control, escape::ALLOC, &mut data, Nested::default())?;
        Error::check_status(data.u32(28)).map(|()| data.u32(8))
    }

    fn uuid(&self, gpu_id: u32) -> Result<[u8; 16]> {
        let (mut params, binary) = ([0; 268], 2);
        self.control(
            self.client,
            control::UUID_FROM_GPU_ID,
            params.put32(0, gpu_id).put32(4, binary),
            None,
        )?;
        Ok(params.array(8))
    }

    fn attach(&self, minor: u32, gpu_id: u32, uuid: [u8; 16]) -> Result<Gpu> {
        let mut info = [0; 32];
        self.control(self.client, control::ID_INFO_V2, info.put32(0, gpu_id), None)?;
        let instance = info.u32(8);
        // The real library first frees the handle that it is about to create.
        self.free(self.client, self.next_handle.load(Relaxed))?;
        let (node, fd) = (self.port.open(Node::Gpu { minor })?, self.control.as_raw_fd());
        let nested = Nested { fd: Some(fd), ..Nested::default() };
        self.escape(&node, escape::REGISTER_FD, &mut fd.to_le_bytes(), nested)?;
        let device = self.alloc(self.client, class::DEVICE, [0; 56].put32(0, instance))?;
        let subdevice = self.alloc(device, class::SUBDEVICE, &mut [0; 4])?;
        for (parent, class) in
            [(subdevice, 0x2081), (subdevice, 0xc461), (device, 0x90f1), (device, 0x90f1)]
        {
            self.alloc(parent, class, &mut [])?;
        }
        self.unified(uvm::REGISTER_GPU, [0; 40].put(0, &uuid), 4)?;
        let total_bytes = self.memory_info(subdevice)?.1;
        Ok(Gpu { minor, instance, uuid, total_bytes, device, subdevice, node })
    }

    fn escape(&self, file: &OwnedFd, number: u32, data: &mut [u8], nested: Nested) -> Result {
        self.port.ioctl(file, 0xc000_4600 | saturate(data.len()) << 16 | number, data, nested)
    }

    fn unified(&self, request: u32, data: &mut [u8], status_from_end: usize) -> Result {
        self.port.ioctl(&self.uvm, request, data, Nested::default())?;
        Error::check_status(data.u32(data.len() - status_from_end))
    }

    /// Writes the client, the parent and a fresh handle at the start of a struct. Gives the handle.
    fn place(&self, data: &mut [u8], parent: u32) -> u32 {
        let handle = self.next_handle.fetch_add(1, Relaxed);
        data.put32(0, self.client).put32(4, parent).put32(8, handle);
        handle
    }

    pub fn object(&self, handle: u32) -> Object {
        Object { client: self.client, handle }
    }

    fn alloc_on(&self, file: &OwnedFd, parent: u32, class: u32, params: &mut [u8]) -> Result<u32> {
        let mut data = [0; 48];
        let handle = self.place(data.put32(12, class).put64(16, address_of(params)), parent);
        self.escape(file, escape::ALLOC, &mut data, Nested { params, fd: None })?;
        Error::check_status(data.u32(40)).map(|()| handle)
    }

    pub fn alloc(&self, parent: u32, class: u32, params: &mut [u8]) -> Result<u32> {
        self.alloc_on(&self.control, parent, class, params)
    }

    pub fn event(&self, device: usize, parent: u32) -> Result<u32> {
        self.alloc_on(&self.gpus[device].node, parent, class::EVENT, &mut [])
    }

    /// Allocates video memory, system memory or address space.
    pub fn memory(&self, device: usize, class: u32, bytes: u64) -> Result<u32> {
        let mut params = vec![0; self.branch.memory_params_bytes()];
        let flags = if class == class::VIRTUAL_MEMORY { FLAGS | FLAG_VIRTUAL } else { FLAGS };
        let attr = if class == class::SYSTEM_MEMORY { ATTR_SYSTEM } else { ATTR_VIDEO };
        params.put32(0, OWNER).put32(8, flags).put32(24, attr).put64(64, bytes);
        self.alloc(self.gpus[device].device, class, &mut params)
    }

    pub fn pin(&self, device: usize, address: u64, bytes: u64) -> Result<u32> {
        let (gpu, mut data) = (&self.gpus[device], [0; 56]);
        let handle = self.place(&mut data, gpu.device);
        data.put32(12, class::PINNED_MEMORY).put32(16, PIN_FLAGS);
        data.put64(24, address).put64(32, bytes - 1).put32(48, u32::MAX);
        self.escape(&gpu.node, escape::ALLOC_MEMORY, &mut data, Nested::default())?;
        Error::check_status(data.u32(40)).map(|()| handle)
    }

    pub fn duplicate(&self, device: usize, source: Object) -> Result<u32> {
        let mut data = [0; 28];
        let handle = self.place(
            data.put32(12, source.client).put32(16, source.handle),
            self.gpus[device].device,
        );
        self.escape(&self.control, escape::DUP_OBJECT, &mut data, Nested::default())?;
        Error::check_status(data.u32(24)).map(|()| handle)
    }

    pub fn free(&self, parent: u32, handle: u32) -> Result {
        let mut data = [0; 16];
        data.put32(0, self.client).put32(4, parent).put32(8, handle);
        self.escape(&self.control, escape::FREE, &mut data, Nested::default())?;
        Error::check_status(data.u32(12))
    }

    pub fn free_memory(&self, device: usize, handle: u32) -> Result {
        self.free(self.gpus[device].device, handle)
    }

    fn control(&self, object: u32, command: u32, params: &mut [u8], fd: Option<RawFd>) -> Result {
        let mut data = [0; 32];
        data.put32(0, self.client).put32(4, object).put32(8, command);
        data.put64(16, address_of(params)).put32(24, saturate(params.len()));
        self.escape(&self.control, escape::CONTROL, &mut data, Nested { params, fd })?;
        Error::check_status(data.u32(28))
    }

    /// A card's free and total bytes.
    pub fn memory_info(&self, subdevice: u32) -> Result<(u64, u64)> {
        let mut params = vec![0; self.branch.fb_info_bytes()];
        params.put32(0, 4).put32(4, 8).put32(12, 9).put32(20, 0x16).put32(28, 0x10);
        self.control(subdevice, control::FB_INFO_V2, &mut params, None)?;
        Ok((u64::from(params.u32(24)) << 10, u64::from(params.u32(16)) << 10))
    }

    /// Makes an address range, and maps an object there for `devices`.
    pub fn map(&self, address: u64, bytes: u64, handle: u32, devices: &[usize]) -> Result {
        self.unified(uvm::CREATE_EXTERNAL_RANGE, [0; 24].put64(0, address).put64(8, bytes), 8)?;
        self.map_for(address, bytes, handle, devices).inspect_err(|_| _ = self.unmap(address))
    }

    /// Maps an object for more devices, in a range that exists.
    pub fn map_for(&self, address: u64, bytes: u64, handle: u32, devices: &[usize]) -> Result {
        let end = self.branch.uvm_map_bytes();
        let mut data = vec![0; end];
        for (at, &device) in devices.iter().enumerate() {
            data.put(24 + 36 * at, &self.gpus[device].uuid);
        }
        data.put64(0, address).put64(8, bytes).put64(end - 24, devices.len() as u64);
        data.put(end - 16, &self.control.as_raw_fd().to_le_bytes());
        self.unified(uvm::MAP_EXTERNAL, data.put32(end - 12, self.client).put32(end - 8, handle), 4)
    }

    pub fn unmap_for(&self, address: u64, bytes: u64, device: usize) -> Result {
        let uuid = &self.gpus[device].uuid;
        self.unified(
            uvm::UNMAP_EXTERNAL,
            [0; 40].put64(0, address).put64(8, bytes).put(16, uuid),
            8,
        )
    }

    /// Frees an address range with its mappings.
    pub fn unmap(&self, address: u64) -> Result {
        self.unified(uvm::FREE, vec![0; self.branch.uvm_free_bytes()].put64(0, address), 8)
    }

    /// A new control file that holds a reference to the object.
    pub fn export(&self, device: usize, handle: u32) -> Result<OwnedFd> {
        let (file, parent) = (self.port.open(Node::Control {})?, self.gpus[device].device);
        let mut params = [0; 24];
        params.put32(0, 1).put32(4, parent).put32(8, parent).put32(12, handle);
        params.put(16, &file.as_raw_fd().to_le_bytes());
        self.control(self.client, control::EXPORT_OBJECT, &mut params, Some(file.as_raw_fd()))?;
        Ok(file)
    }

    /// Gives the device and the new handle of the object that was exported to `fd`.
    pub fn import(&self, fd: RawFd) -> Result<(usize, u32)> {
        let mut info = vec![0; self.branch.export_info_bytes()];
        self.control(self.client, control::EXPORT_INFO, info.put(0, &fd.to_le_bytes()), Some(fd))?;
        let device = self
            .gpus
            .iter()
            .position(|gpu| gpu.instance == info.u32(4))
            .ok_or(Error::InvalidDevice)?;
        let (parent, handle) = (self.gpus[device].device, self.next_handle.fetch_add(1, Relaxed));
        let mut params = [0; 20];
        params
            .put(0, &fd.to_le_bytes())
            .put32(4, 1)
            .put32(8, parent)
            .put32(12, parent)
            .put32(16, handle);
        self.control(self.client, control::IMPORT_OBJECT, &mut params, Some(fd))?;
        Ok((device, handle))
    }
}
