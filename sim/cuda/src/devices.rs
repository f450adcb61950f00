//! Devices: which are visible, and what they say about themselves.

use memwarden_sim_wire::{
    Out,
    abi::{class, pci_bus, saturate, uuid_text},
};

use crate::{
    Cuda,
    error::{Error, Result},
    rm::Gpu,
};

pub struct Device {
    /// The primary context's handle, which stays the same through resets.
    pub primary: u64,
    pub primary_retains: u32,
    pub primary_flags: u32,
    pub default_pool: u64,
    pub current_pool: u64,
    pub graph_pool: u64,
}

/// `CUmemLocation`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Location {
    pub kind: u32,
    pub id: u32,
}

impl Location {
    pub const DEVICE: u32 = 1;
    pub const HOST: u32 = 2;

    pub fn of_device(device: usize) -> Self {
        Self { kind: Self::DEVICE, id: saturate(device) }
    }
}

/// The indices that `CUDA_VISIBLE_DEVICES` picks. The list ends at the first entry that names no
/// GPU.
pub fn visible(choice: Option<&str>, uuids: &[[u8; 16]]) -> Result<Vec<usize>> {
    let Some(choice) = choice else { return Ok((0..uuids.len()).collect()) };
    let find = |entry: &str| {
        if !entry.starts_with("GPU-") {
            return entry.parse().ok().filter(|&index| index < uuids.len());
        }
        let mut matches =
            (0..uuids.len()).filter(|&index| uuid_text(uuids[index]).starts_with(entry));
        matches.next().filter(|_| matches.next().is_none())
    };
    let mut picked = Vec::new();
    for index in choice.split(',').map_while(|entry| find(entry.trim())) {
        Error::InvalidDevice.unless(!picked.contains(&index))?;
        picked.push(index);
    }
    Error::NoDevice.unless(!picked.is_empty()).map(|()| picked)
}

/// Writes a C string, cut to the room that the caller stated.
pub fn put_text(out: &Out<u8>, room: i32, text: &str) -> Result {
    let room = usize::try_from(room).ok().filter(|&room| room > 0).ok_or(Error::InvalidValue)?;
    let text = [&text.as_bytes()[..text.len().min(room - 1)], &[0]].concat();
    out.put_all(&text, room).ok_or(Error::InvalidValue)
}

impl Cuda {
    pub fn add_device(&mut self, device: usize) -> Result {
        let default_pool = self.add_pool(device, class::VIDEO_MEMORY, 0)?;
        let graph_pool = self.add_pool(device, class::VIDEO_MEMORY, 0)?;
        let primary = self.new_handle();
        self.devices.push(Device {
            primary,
            primary_retains: 0,
            primary_flags: 0,
            default_pool,
            current_pool: default_pool,
            graph_pool,
        });
        Ok(())
    }

    /// Checks a caller's ordinal.
    pub fn ordinal(&self, device: u32) -> Result<usize> {
        Error::InvalidDevice
            .unless((device as usize) < self.devices.len())
            .map(|()| device as usize)
    }

    pub fn device(&mut self, device: u32) -> Result<&mut Device> {
        self.devices.get_mut(device as usize).ok_or(Error::InvalidDevice)
    }

    pub fn gpu(&self, device: u32) -> Result<&'static Gpu> {
        self.rm.gpus.get(device as usize).ok_or(Error::InvalidDevice)
    }

    /// The device and the class of memory that a location stands for.
    pub fn locate(&self, location: Location) -> Result<(usize, u32)> {
        match location.kind {
            Location::DEVICE => Ok((self.ordinal(location.id)?, class::VIDEO_MEMORY)),
            Location::HOST..=4 => Ok((0, class::SYSTEM_MEMORY)),
            _ => Err(Error::InvalidValue),
        }
    }

    pub fn bus_id(&self, device: u32) -> Result<String> {
        Ok(format!("0000:{:02X}:00.0", pci_bus(self.gpu(device)?.minor)))
    }

    /// `CUdevice_attribute`, for a card of compute capability 9.0. Attributes not listed are 0.
    pub fn attribute(&self, attribute: u32, device: u32) -> Result<u32> {
        let gpu = self.gpu(device)?;
        Ok(match attribute {
            1..=3 => 1024,           // threads in a block: all, x, y
            4 => 64,                 // and z
            5 | 11 => 0x7fff_ffff,   // grid x; pitch
            6 | 7 => 0xffff,         // grid y, z
            8 => 48 << 10,           // shared memory for a block
            9 | 12 | 82 => 64 << 10, // constant memory; registers
            10 | 51 => 32,           // warp; texture pitch alignment
            13 => 1_980_000,         // clock in kHz
            14 => 512,               // texture alignment
            16 => 132,               // multiprocessors
            33 => pci_bus(gpu.minor),
            39 => 2048, // threads in a multiprocessor
            75 => 9,    // major compute capability
            // Mapped host memory, concurrent kernels, unified addresses, managed memory and
            // concurrent access to it, pinning, VMM, its descriptors, pools, deferred arrays,
            // multicast.
            19 | 31 | 41 | 83 | 89 | 99 | 102 | 103 | 115 | 121 | 132 => 1,
            0 | 160.. => return Err(Error::InvalidValue),
            _ => 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn visible_devices_are_picked_by_index_or_uuid() {
        let pick = |choice| visible(choice, &[[0xaa; 16], [0xab; 16], [0xcc; 16]]);
        assert_eq!(pick(None), Ok(vec![0, 1, 2]));
        assert_eq!(pick(Some("2,GPU-ab,7,0")), Ok(vec![2, 1]));
        assert_eq!(pick(Some("1,1")), Err(Error::InvalidDevice));
        for nothing in ["", "-1", "GPU-a"] {
            assert_eq!(pick(Some(nothing)), Err(Error::NoDevice), "{nothing}");
        }
    }
}
