//! Memory that the CPU can use: pinned host memory, and managed memory, of which RM never hears.

use std::ptr;

use memwarden_sim_wire::abi::{class, index};

use crate::{
    Cuda,
    error::{Error, Result},
    memory::{Kind, Region},
    round_up,
};

const HOST_PAGE: u64 = 4096;

fn map(bytes: u64) -> Result<u64> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let start = unsafe {
        libc::mmap(ptr::null_mut(), index(bytes), libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
    };
    Error::OutOfMemory.unless(start != libc::MAP_FAILED).map(|()| start.expose_provenance() as u64)
}

/// Undoes [`map`].
pub fn unmap(address: u64, bytes: u64) {
    // SAFETY: the range is a region that `map` made, and the caller of the API has given it up.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(index(address)), index(bytes)) };
}

/// How pinned memory is asked of the driver. The real library has been seen to do both.
#[derive(Clone, Copy)]
pub enum Route {
    SystemMemory,
    PinnedPages,
}

impl Cuda {
    pub fn allocate_managed(&mut self, bytes: u64, flags: u32) -> Result<u64> {
        let (context, device) = self.current()?;
        Error::InvalidValue.unless(bytes > 0 && matches!(flags, 1 | 2))?;
        let address = map(bytes)?;
        self.regions
            .insert(address, Region { bytes, context, device, handle: 0, kind: Kind::Managed });
        Ok(address)
    }

    pub fn allocate_host(&mut self, bytes: u64, flags: u32, route: Route) -> Result<u64> {
        let (context, device) = self.current()?;
        Error::InvalidValue.unless(flags <= 7)?;
        if bytes == 0 {
            return Ok(0);
        }
        let rounded = round_up(bytes, HOST_PAGE)?;
        let address = map(rounded)?;
        let handle = match route {
            Route::SystemMemory => self.rm.memory(device, class::SYSTEM_MEMORY, rounded),
            Route::PinnedPages => self.rm.pin(device, address, rounded),
        };
        let handle = handle.inspect_err(|_| unmap(address, rounded))?;
        self.regions.insert(address, Region { bytes, context, device, handle, kind: Kind::Host });
        Ok(address)
    }

    pub fn free_host(&mut self, address: u64) -> Result {
        match self.regions.get(&address) {
            Some(region) if region.kind == Kind::Host => self.release(address),
            _ => Error::InvalidValue.unless(address == 0),
        }
    }

    pub fn register_host(&mut self, address: u64, bytes: u64, flags: u32) -> Result {
        let (context, device) = self.current()?;
        let end = address.checked_add(bytes).filter(|_| address != 0 && bytes > 0 && flags <= 0xf);
        let end = end.ok_or(Error::InvalidValue)?;
        Error::HostMemoryAlreadyRegistered.unless(!self.overlaps_a_region(address, end))?;
        let first = address - address % HOST_PAGE;
        let length = round_up(end, HOST_PAGE)? - first;
        // SAFETY: with MS_ASYNC the call changes nothing; it fails if a page is not mapped.
        let mapped = unsafe {
            libc::msync(ptr::without_provenance_mut(index(first)), index(length), libc::MS_ASYNC)
        };
        Error::InvalidValue.unless(mapped == 0)?;
        let handle = self.rm.pin(device, first, length)?;
        self.regions
            .insert(address, Region { bytes, context, device, handle, kind: Kind::Registered });
        Ok(())
    }

    pub fn unregister_host(&mut self, address: u64) -> Result {
        let registered =
            self.regions.get(&address).is_some_and(|region| region.kind == Kind::Registered);
        Error::HostMemoryNotRegistered.unless(registered)?;
        self.release(address)
    }

    /// Addresses are unified, so a device knows host memory by the host's pointer.
    pub fn device_pointer(&self, address: u64) -> Result<u64> {
        Error::InvalidValue
            .unless(self.region_at(address).is_some_and(|(_, region)| region.is_on_host()))?;
        Ok(address)
    }
}
