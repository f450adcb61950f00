//! The escapes that make objects: the two routes to video memory, and their look-alikes.

use memwarden_sim_wire::{
    Object,
    abi::{Fields, class, status},
};

use super::{Call, object_at, placement};
use crate::model::{Backing, Demand, Placement, Status};

const FLAG_HANDLE_PROVIDED: u32 = 0x4000;
const FLAG_VIRTUAL: u32 = 0x8_0000;
const DEVICE_PARAMS_BYTES: usize = 56;

/// Where a struct keeps the fields of a [`Demand`]. `limit` lies 8 bytes after `offset`.
struct Layout {
    owner: usize,
    flags: usize,
    attr: usize,
    attr2: usize,
    size: usize,
    offset: usize,
    va_space: usize,
}

/// `NV_MEMORY_ALLOCATION_PARAMS`.
const PARAMS: Layout =
    Layout { owner: 0, flags: 8, attr: 24, attr2: 28, size: 64, offset: 80, va_space: 108 };
/// The arms of `NVOS32_PARAMETERS` for functions 2, 6 and 14.
const HEAP_SIZE: Layout =
    Layout { owner: 40, flags: 52, attr: 56, attr2: 144, size: 88, offset: 104, va_space: 12 };
const HEAP_TILED: Layout = Layout { attr: 64, ..HEAP_SIZE };
const HEAP_RANGE: Layout = Layout { attr2: 136, size: 80, offset: 96, ..HEAP_SIZE };

impl Layout {
    fn read(&self, data: &[u8]) -> Demand {
        Demand {
            owner: data.u32(self.owner),
            flags: data.u32(self.flags),
            attr: data.u32(self.attr),
            attr2: data.u32(self.attr2),
            size: data.u64(self.size),
            va_space: data.u32(self.va_space),
            internal_flags: 0,
        }
    }

    /// The model has no physical addresses, so `offset` is always 0.
    fn reply(&self, data: &mut [u8], granted: &Demand) {
        data.put32(self.attr, granted.attr).put32(self.attr2, granted.attr2);
        data.put64(self.size, granted.size);
        data.put64(self.offset, 0).put64(self.offset + 8, granted.size - 1);
    }
}

impl Call<'_> {
    /// `RM_ALLOC`, as `NVOS21` or `NVOS64`.
    pub(super) fn alloc(&mut self, data: &mut [u8]) -> Result<(), Status> {
        let serialized = data.len() == 48 && data.u32(36) & 1 != 0;
        if serialized {
            return Err(status::NOT_SUPPORTED);
        }
        if data.u32(12) <= 1 {
            data.put32(12, class::CLIENT);
        }
        let handle = self.create(placement(data), data.u32(12), data.u64(16))?;
        data.put32(8, handle);
        Ok(())
    }

    /// `RM_ALLOC_OBJECT`, which has no parameters to pass.
    pub(super) fn alloc_object(&mut self, data: &mut [u8]) -> Result<(), Status> {
        let handle = self.create(placement(data), data.u32(12), 0)?;
        data.put32(8, handle);
        Ok(())
    }

    /// The class decides how much is read at `params`: callers' `paramsSize` is ignored.
    fn create(&mut self, place: Placement, class: u32, params: u64) -> Result<u32, Status> {
        let read = |length| self.caller.read(params, length).ok_or(status::INVALID_ADDRESS);
        match class {
            0 | 1 | class::CLIENT => self.driver().add_client(self.actor, place.client),
            class::DEVICE => {
                let instance = if params == 0 { 0 } else { read(DEVICE_PARAMS_BYTES)?.u32(0) };
                self.driver().add_device(self.actor, place, instance)
            }
            class::VIDEO_MEMORY | class::SYSTEM_MEMORY | class::VIRTUAL_MEMORY => {
                if params == 0 {
                    return Err(status::INVALID_ARGUMENT);
                }
                let mut data = read(self.module.branch.memory_params_bytes())?;
                let mut demand = Demand { internal_flags: data.u32(112), ..PARAMS.read(&data) };
                let handle = self.grant(place, class, &mut demand)?;
                PARAMS.reply(&mut data, &demand);
                if self.caller.write(params, &data).is_none() {
                    self.driver().free(self.actor, Object { client: place.client, handle })?;
                    return Err(status::INVALID_ADDRESS);
                }
                Ok(handle)
            }
            class::PINNED_MEMORY => Err(status::NOT_SUPPORTED),
            class::MULTICAST if params != 0 => {
                let backing = Backing::uncharged(read(16)?.u64(8));
                self.driver().add_memory(self.actor, place, class, backing)
            }
            _ => self.driver().add_object(self.actor, place, class),
        }
    }

    fn grant(&self, place: Placement, class: u32, demand: &mut Demand) -> Result<u32, Status> {
        let requested_bytes = demand.size;
        let mut backing = Backing { requested_bytes, ..Backing::uncharged(demand.grant(class)?) };
        if class == class::VIDEO_MEMORY {
            self.caller.pause(self.module.settings.delay);
            if self.module.settings.has_limits {
                backing.cgroups = self.caller.cgroups();
            }
        }
        self.driver().add_memory(self.actor, place, class, backing)
    }

    /// `RM_ALLOC_MEMORY`. With class 0x40 it gives a view of the whole card and takes nothing.
    pub(super) fn alloc_memory(&self, data: &mut [u8]) -> Result<(), Status> {
        let (place, class) = (placement(data), data.u32(12));
        let handle = match class {
            class::VIDEO_MEMORY => {
                let gpu = self.driver().gpu_of(self.actor, object_at(data, 4))?;
                let handle = self.driver().add_object(self.actor, place, class)?;
                data.put64(32, self.module.settings.cards[gpu].total_bytes - 1);
                handle
            }
            class::PINNED_MEMORY => self.host_memory(place, class, data.u64(24), data.u64(32))?,
            class::SYSTEM_MEMORY => self.host_memory(place, class, 0, data.u64(32))?,
            _ => return Err(status::INVALID_CLASS),
        };
        data.put32(8, handle);
        Ok(())
    }

    fn host_memory(
        &self,
        place: Placement,
        class: u32,
        address: u64,
        limit: u64,
    ) -> Result<u32, Status> {
        if !address.is_multiple_of(4096) {
            return Err(status::INVALID_ADDRESS);
        }
        let bytes = (limit | 4095).checked_add(1).ok_or(status::INVALID_ARGUMENT)?;
        self.driver().add_memory(self.actor, place, class, Backing::uncharged(bytes))
    }

    /// `RM_VID_HEAP_CONTROL`.
    pub(super) fn heap(&self, data: &mut [u8]) -> Result<(), Status> {
        match data.u32(8) {
            2 => self.heap_alloc(data, &HEAP_SIZE),
            6 => {
                let pitch = i64::from(data.u32(60).cast_signed()).cast_unsigned();
                data.put64(HEAP_TILED.size, u64::from(data.u32(56)).wrapping_mul(pitch));
                self.heap_alloc(data, &HEAP_TILED)
            }
            14 => self.heap_alloc(data, &HEAP_RANGE),
            3 if data.u32(48) & 1 == 0 => Err(status::INVALID_ARGUMENT),
            3 => self.driver().free(self.actor, object_at(data, 44)),
            20 => self.driver().free(self.actor, object_at(data, 40)),
            5 => {
                let gpu = self.driver().gpu_of(self.actor, object_at(data, 4))?;
                data.put64(24, self.module.settings.cards[gpu].total_bytes);
                data.put64(32, self.driver().free_bytes(gpu));
                Ok(())
            }
            27 => {
                let place = Placement { handle: data.u32(40), ..placement(data) };
                let handle =
                    self.host_memory(place, class::PINNED_MEMORY, data.u64(64), data.u64(72))?;
                data.put32(40, handle);
                Ok(())
            }
            _ => Err(status::NOT_SUPPORTED),
        }
    }

    fn heap_alloc(&self, data: &mut [u8], layout: &Layout) -> Result<(), Status> {
        let mut demand = layout.read(data);
        let class = if demand.flags & FLAG_VIRTUAL != 0 {
            class::VIRTUAL_MEMORY
        } else if self.module.branch.has_egm() && demand.attr2 & (1 << 24) != 0 {
            class::EXTENDED_MEMORY
        } else if demand.asks_for_video() {
            class::VIDEO_MEMORY
        } else {
            class::SYSTEM_MEMORY
        };
        let handle = if demand.flags & FLAG_HANDLE_PROVIDED == 0 { 0 } else { data.u32(44) };
        let handle = self.grant(Placement { handle, ..placement(data) }, class, &mut demand)?;
        layout.reply(data.put32(44, handle), &demand);
        Ok(())
    }
}
