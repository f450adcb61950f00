//! Where a program says that memory is to lie, and so whom it is charged to.

use crate::call::Stop;
use crate::driver::Device;
use crate::gpu::Gpu;
use crate::process::Process;

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    sort: u32,
    id: Device,
}

/// How `CUmemAllocationProp` and `CUmemPoolProps` both start.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Properties {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Video(Device),
    /// Pinned host memory.
    Host,
    /// With the device that it prefers, if any.
    Managed(Option<Device>),
    /// One that the driver will reject, or that is newer than this library.
    Unknown,
}

impl Properties {
    pub fn place(self) -> Place {
        self.location.place(self.allocation_type)
    }
}

impl Location {
    /// By `CUmemAllocationType` and `CUmemLocationType`.
    pub fn place(self, allocation_type: u32) -> Place {
        const PINNED: u32 = 1;
        const MANAGED: u32 = 2;
        const DEVICE: u32 = 1;
        const HOST: u32 = 2;
        const HOST_NUMA_CURRENT: u32 = 4;
        const LOCALITY_DOMAIN: u32 = 6;
        let device = match self.sort {
            DEVICE => Some(self.id),
            // The first byte is the device, and the second is the domain.
            LOCALITY_DOMAIN => Some(self.id & 0xff),
            _ => None,
        };
        match (allocation_type, device) {
            (PINNED, Some(device)) => Place::Video(device),
            (PINNED, None) if (HOST..=HOST_NUMA_CURRENT).contains(&self.sort) => Place::Host,
            (MANAGED, _) => Place::Managed(device),
            _ => Place::Unknown,
        }
    }
}

impl Place {
    pub fn gpu(self) -> Result<&'static Gpu, Stop> {
        match self {
            Self::Video(device) | Self::Managed(Some(device)) => Process::gpu_of_device(device),
            Self::Host => Process::host(),
            Self::Managed(None) | Self::Unknown => Err(Stop::PASS),
        }
    }
}
