//! The map of all memory that the library knows, and plain device buffers.

use memwarden_sim_wire::abi::class;

use crate::{
    ALIGNMENT, Cuda, PAGE,
    arena::Arena,
    blocks::SMALL,
    error::{Error, Result},
    host, round_up, with,
};

/// Which addresses a buffer may have.
#[derive(Clone, Copy)]
pub enum Width {
    Wide,
    /// Below 4 GiB, for the calls with 32-bit pointers.
    Narrow,
}

/// A range of addresses with memory behind it.
#[derive(Clone, Copy)]
pub struct Region {
    pub bytes: u64,
    /// The context that it is freed with, or 0.
    pub context: u64,
    pub device: usize,
    /// Its RM object; 0 for managed memory.
    pub handle: u32,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Buffer {
        requested: u64,
    },
    /// Shared by small buffers.
    Block,
    /// Part of a pool.
    Granule,
    /// Mapped with `cuMemMap`. Each mask has a bit for each device, and bit 32 for the host.
    Mapped {
        allocation: u64,
        readers: u64,
        writers: u64,
    },
    /// Another process's buffer or block.
    Opened {
        source: (u32, u32),
        opens: u32,
    },
    Managed,
    /// Pinned host memory that the library allocated.
    Host,
    /// Host memory that the caller had pinned.
    Registered,
}

impl Region {
    /// Whether the CPU can use its addresses.
    pub fn is_on_host(&self) -> bool {
        matches!(self.kind, Kind::Managed | Kind::Host | Kind::Registered)
    }
}

/// Allocates a buffer in the current context. Other threads go on while the driver finds a large
/// one.
pub fn allocate(bytes: u64, width: Width) -> Result<u64> {
    if bytes <= SMALL {
        return with(|cuda| cuda.allocate(bytes, width));
    }
    let (rm, (context, device)) = with(|cuda| Ok((cuda.rm, cuda.current()?)))?;
    let rounded = round_up(bytes, PAGE)?;
    let handle = rm.memory(device, class::VIDEO_MEMORY, rounded)?;
    let kind = Kind::Buffer { requested: bytes };
    with(|cuda| cuda.place(Region { bytes: rounded, context, device, handle, kind }, width))
}

/// Gives the address and the pitch. Rows are padded to 512 bytes, however narrow they are.
pub fn allocate_pitched(
    row_bytes: u64,
    rows: u64,
    element_bytes: u32,
    width: Width,
) -> Result<(u64, u64)> {
    with(|cuda| {
        cuda.current().and(Error::InvalidValue.unless(matches!(element_bytes, 4 | 8 | 16)))
    })?;
    let pitch = round_up(row_bytes, ALIGNMENT)?;
    Ok((allocate(pitch.checked_mul(rows).ok_or(Error::OutOfMemory)?, width)?, pitch))
}

impl Cuda {
    pub fn addresses(&mut self, width: Width) -> &mut Arena {
        &mut self.addresses[width as usize]
    }

    /// The region that holds an address, and where it starts.
    pub fn region_at(&self, address: u64) -> Option<(u64, Region)> {
        let (&start, &region) = self.regions.range(..=address).next_back()?;
        (address - start < region.bytes).then_some((start, region))
    }

    pub fn overlaps_a_region(&self, address: u64, end: u64) -> bool {
        self.regions
            .range(..end)
            .next_back()
            .is_some_and(|(start, region)| start + region.bytes > address)
    }

    /// Gives a new object an address in its context, and maps it. On failure the object is freed.
    pub fn place(&mut self, region: Region, width: Width) -> Result<u64> {
        let rm = self.rm;
        let placed = self.devices_with_access(region.context).and_then(|devices| {
            let addresses = self.addresses(width);
            let address = addresses.take(region.bytes, PAGE)?;
            rm.map(address, region.bytes, region.handle, &devices)
                .inspect_err(|_| addresses.give(address, region.bytes))?;
            self.regions.insert(address, region);
            Ok(address)
        });
        placed.inspect_err(|_| _ = rm.free_memory(region.device, region.handle))
    }

    /// Allocates a buffer in the current context.
    pub fn allocate(&mut self, bytes: u64, width: Width) -> Result<u64> {
        let (context, device) = self.current()?;
        Error::InvalidValue.unless(bytes > 0)?;
        let small = bytes <= SMALL;
        if small && let Some(address) = self.context(context)?.blocks[width as usize].take(bytes) {
            return Ok(address);
        }
        let rounded = round_up(bytes, PAGE)?;
        let handle = self.rm.memory(device, class::VIDEO_MEMORY, rounded)?;
        let kind = if small { Kind::Block } else { Kind::Buffer { requested: bytes } };
        let address =
            self.place(Region { bytes: rounded, context, device, handle, kind }, width)?;
        if !small {
            return Ok(address);
        }
        let blocks = &mut self.context(context)?.blocks[width as usize];
        blocks.add_block(address);
        blocks.take(bytes).ok_or(Error::OutOfMemory)
    }

    /// Frees a buffer of any context or pool.
    pub fn free(&mut self, address: u64) -> Result {
        let mut all_blocks = self.contexts.values_mut().flat_map(|context| &mut context.blocks);
        match all_blocks.find_map(|blocks| blocks.give(address)) {
            Some(true) => self.release(address - address % PAGE),
            Some(false) => Ok(()),
            None if address == 0 => Ok(()),
            None => match self.regions.get(&address).map(|region| region.kind) {
                Some(Kind::Buffer { .. } | Kind::Managed) => self.release(address),
                _ => self.free_pooled(address),
            },
        }
    }

    /// Removes a region, and gives back whatever it alone holds.
    pub fn release(&mut self, address: u64) -> Result {
        let region = self.regions.remove(&address).ok_or(Error::InvalidValue)?;
        match region.kind {
            Kind::Buffer { .. } | Kind::Block | Kind::Opened { .. } => {
                self.rm.unmap(address)?;
                let width = if address >> 32 == 0 { Width::Narrow } else { Width::Wide };
                self.addresses(width).give(address, region.bytes);
            }
            Kind::Granule => self.rm.unmap(address)?,
            Kind::Mapped { allocation, .. } => {
                self.rm.unmap(address)?;
                return self.drop_mapping(allocation);
            }
            Kind::Managed | Kind::Host => host::unmap(address, region.bytes),
            Kind::Registered => {}
        }
        if region.handle == 0 { Ok(()) } else { self.rm.free_memory(region.device, region.handle) }
    }

    /// The free and total bytes of the current context's card.
    pub fn memory_info(&mut self) -> Result<(u64, u64)> {
        let (_, device) = self.current()?;
        self.rm.memory_info(self.rm.gpus[device].subdevice)
    }
}
