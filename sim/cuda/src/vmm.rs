//! Virtual memory management and multicast: memory and addresses that are had apart, and shared by
//! descriptor. An allocation's RM object is freed when its last handle and its last mapping are
//! gone.

use std::{
    collections::{BTreeMap, HashMap},
    os::fd::IntoRawFd,
};

use memwarden_sim_wire::{
    Request,
    abi::{Fields, class},
};

use crate::{
    Cuda, PAGE,
    devices::Location,
    error::{Error, Result},
    memory::{Kind, Region, Width},
    with,
};

const POSIX_DESCRIPTOR: u32 = 1;
const HOST_BIT: usize = 32;

/// `CUmemAllocationProp`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Props {
    allocation_type: u32,
    handle_types: u32,
    location: Location,
    rest: [u64; 2],
}

/// `CUmemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Access {
    pub location: Location,
    flags: u32,
}

/// `CUmulticastObjectProp`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MulticastProps {
    devices: u32,
    bytes: u64,
    handle_types: u64,
    flags: u64,
}

#[derive(Default)]
struct Allocation {
    device: usize,
    class: u32,
    handle: u32,
    bytes: u64,
    props: Props,
    references: u32,
    mappings: u32,
    /// For a multicast object: the devices that this process added, and what it bound.
    team: Vec<usize>,
    bindings: Vec<Binding>,
}

/// Holds a duplicate of the memory's object, and so keeps it alive.
#[derive(Clone, Copy)]
struct Binding {
    device: usize,
    offset: u64,
    bytes: u64,
    handle: u32,
}

#[derive(Default)]
pub struct Vmm {
    allocations: HashMap<u64, Allocation>,
    /// Each reservation's start and length.
    reservations: BTreeMap<u64, u64>,
}

/// Checks that a span is made of whole pages, and gives its end.
fn pages(start: u64, bytes: u64) -> Result<u64> {
    start
        .checked_add(bytes)
        .filter(|_| bytes > 0 && (start | bytes).is_multiple_of(PAGE))
        .ok_or(Error::InvalidValue)
}

/// `cuMemCreate`. It needs no context, and other threads go on while the driver works.
pub fn create(bytes: u64, props: Option<Props>, flags: u64) -> Result<u64> {
    let props = props
        .filter(|props| props.allocation_type == 1 && flags == 0)
        .ok_or(Error::InvalidValue)?;
    pages(0, bytes)?;
    let (rm, (device, class)) = with(|cuda| Ok((cuda.rm, cuda.locate(props.location)?)))?;
    let handle = rm.memory(device, class, bytes)?;
    with(|cuda| {
        Ok(cuda.add_handle(Allocation {
            device,
            class,
            handle,
            bytes,
            props,
            ..Allocation::default()
        }))
    })
}

impl Cuda {
    fn add_handle(&mut self, allocation: Allocation) -> u64 {
        let id = self.new_handle();
        self.vmm.allocations.insert(id, Allocation { references: 1, ..allocation });
        id
    }

    /// An allocation that the caller has not released.
    fn allocation(&mut self, id: u64) -> Result<&mut Allocation> {
        self.vmm
            .allocations
            .get_mut(&id)
            .filter(|allocation| allocation.references > 0)
            .ok_or(Error::InvalidValue)
    }

    fn collect_allocation(&mut self, id: u64) -> Result {
        if self
            .vmm
            .allocations
            .get(&id)
            .is_some_and(|known| known.references == 0 && known.mappings == 0)
            && let Some(allocation) = self.vmm.allocations.remove(&id)
        {
            for binding in allocation.bindings {
                self.rm.free_memory(binding.device, binding.handle)?;
            }
            self.rm.free_memory(allocation.device, allocation.handle)?;
        }
        Ok(())
    }

    pub fn release_handle(&mut self, id: u64) -> Result {
        self.allocation(id)?.references -= 1;
        self.collect_allocation(id)
    }

    pub fn drop_mapping(&mut self, id: u64) -> Result {
        self.vmm.allocations.entry(id).and_modify(|allocation| allocation.mappings -= 1);
        self.collect_allocation(id)
    }

    pub fn retain_handle(&mut self, address: u64) -> Result<u64> {
        let Some((_, Region { kind: Kind::Mapped { allocation, .. }, .. })) =
            self.region_at(address)
        else {
            return Err(Error::InvalidValue);
        };
        self.vmm.allocations.entry(allocation).and_modify(|allocation| allocation.references += 1);
        Ok(allocation)
    }

    pub fn handle_props(&mut self, id: u64) -> Result<Props> {
        Ok(self.allocation(id)?.props)
    }

    pub fn granularity(&self, props: Option<Props>) -> Result<u64> {
        self.locate(props.ok_or(Error::InvalidValue)?.location).map(|_| PAGE)
    }

    pub fn reserve(&mut self, bytes: u64, alignment: u64, wanted: u64, flags: u64) -> Result<u64> {
        pages(wanted, bytes)?;
        Error::InvalidValue
            .unless(flags == 0 && (alignment == 0 || alignment.is_power_of_two()))?;
        let (addresses, alignment) = (self.addresses(Width::Wide), alignment.max(PAGE));
        let exact =
            wanted.is_multiple_of(alignment).then(|| addresses.take_at(wanted, bytes)).flatten();
        let address = exact.map_or_else(|| addresses.take(bytes, alignment), Ok)?;
        self.vmm.reservations.insert(address, bytes);
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, bytes: u64) -> Result {
        let reserved = self.vmm.reservations.get(&address) == Some(&bytes);
        Error::InvalidValue
            .unless(reserved && !self.overlaps_a_region(address, address + bytes))?;
        self.vmm.reservations.remove(&address);
        self.addresses(Width::Wide).give(address, bytes);
        Ok(())
    }

    pub fn map(&mut self, address: u64, bytes: u64, offset: u64, id: u64, flags: u64) -> Result {
        let end = pages(address, bytes)?;
        // Reservations that lie side by side can be used as one.
        let mut reserved_to = address;
        while reserved_to < end {
            let (start, length) = self
                .vmm
                .reservations
                .range(..=reserved_to)
                .next_back()
                .ok_or(Error::InvalidValue)?;
            Error::InvalidValue.unless(start + length > reserved_to)?;
            reserved_to = start + length;
        }
        Error::InvalidValue.unless(flags == 0 && !self.overlaps_a_region(address, end))?;
        Error::NotSupported.unless(offset == 0)?;
        let (rm, allocation) = (self.rm, self.allocation(id)?);
        let (device, handle) = (allocation.device, allocation.handle);
        rm.map(address, bytes, handle, &[device])?;
        allocation.mappings += 1;
        let kind = Kind::Mapped { allocation: id, readers: 0, writers: 0 };
        self.regions.insert(address, Region { bytes, context: 0, device, handle, kind });
        Ok(())
    }

    /// The starts of the whole mappings that make up a span.
    fn mappings(&self, address: u64, bytes: u64) -> Result<Vec<u64>> {
        let (end, mut next, mut starts) = (pages(address, bytes)?, address, Vec::new());
        while next < end {
            let region =
                self.regions.get(&next).filter(|region| matches!(region.kind, Kind::Mapped { .. }));
            starts.push(next);
            next += region.ok_or(Error::InvalidValue)?.bytes;
        }
        Error::InvalidValue.unless(next == end).map(|()| starts)
    }

    pub fn unmap(&mut self, address: u64, bytes: u64) -> Result {
        self.mappings(address, bytes)?.into_iter().try_for_each(|start| self.release(start))
    }

    /// A location's bit in the masks of [`Kind::Mapped`].
    pub fn access_bit(&self, location: Location) -> Result<usize> {
        self.locate(location)
            .map(|(device, class)| if class == class::VIDEO_MEMORY { device } else { HOST_BIT })
    }

    pub fn set_access(&mut self, address: u64, bytes: u64, changes: Option<Vec<Access>>) -> Result {
        let starts = self.mappings(address, bytes)?;
        for change in changes.filter(|changes| !changes.is_empty()).ok_or(Error::InvalidValue)? {
            let bit = self.access_bit(change.location)?;
            Error::InvalidValue.unless(matches!(change.flags, 0 | 1 | 3))?;
            for start in &starts {
                let Some(region) = self.regions.get_mut(start) else { continue };
                let Kind::Mapped { readers, writers, .. } = &mut region.kind else { continue };
                *readers = *readers & !(1 << bit) | u64::from(change.flags & 1) << bit;
                *writers = *writers & !(1 << bit) | u64::from(change.flags >> 1) << bit;
                match change.flags {
                    _ if bit == HOST_BIT || bit == region.device => {}
                    0 => self.rm.unmap_for(*start, region.bytes, bit)?,
                    _ => self.rm.map_for(*start, region.bytes, region.handle, &[bit])?,
                }
            }
        }
        Ok(())
    }

    pub fn access(&self, location: Option<Location>, address: u64) -> Result<u64> {
        let bit = self.access_bit(location.ok_or(Error::InvalidValue)?)?;
        match self.region_at(address).map(|(_, region)| region.kind) {
            Some(Kind::Mapped { readers, writers, .. }) => {
                Ok((readers >> bit & 1) | (writers >> bit & 1) << 1)
            }
            _ => Err(Error::InvalidValue),
        }
    }

    pub fn export(&mut self, id: u64, handle_type: u32) -> Result<i32> {
        Error::NotSupported.unless(handle_type == POSIX_DESCRIPTOR)?;
        let (rm, allocation) = (self.rm, self.allocation(id)?);
        Error::InvalidValue.unless(allocation.props.handle_types & POSIX_DESCRIPTOR != 0)?;
        Ok(rm.export(allocation.device, allocation.handle)?.into_raw_fd())
    }

    pub fn import(&mut self, descriptor: u64, handle_type: u32) -> Result<u64> {
        Error::NotSupported.unless(handle_type == POSIX_DESCRIPTOR)?;
        let (device, handle) =
            self.rm.import(descriptor.try_into().map_err(|_| Error::InvalidValue)?)?;
        let (bytes, class) =
            self.rm.port.ask(&Request::Inspect { object: self.rm.object(handle) })?;
        let location = match class {
            class::SYSTEM_MEMORY => Location { kind: Location::HOST, id: 0 },
            _ => Location::of_device(device),
        };
        let props =
            Props { allocation_type: 1, handle_types: POSIX_DESCRIPTOR, location, rest: [0; 2] };
        Ok(self.add_handle(Allocation {
            device,
            class,
            handle,
            bytes,
            props,
            ..Allocation::default()
        }))
    }

    /// A multicast object takes no memory of its own.
    pub fn create_multicast(&mut self, props: Option<MulticastProps>) -> Result<u64> {
        let props = props
            .filter(|props| props.devices > 0 && props.flags == 0)
            .ok_or(Error::InvalidValue)?;
        let (bytes, class) = (pages(0, props.bytes)?, class::MULTICAST);
        let handle =
            self.rm.alloc(self.rm.client, class, [0; 32].put64(0, PAGE).put64(8, bytes))?;
        let handle_types = props.handle_types.try_into().unwrap_or(0);
        let props = Props { allocation_type: 1, handle_types, ..Props::default() };
        Ok(self.add_handle(Allocation { class, handle, bytes, props, ..Allocation::default() }))
    }

    fn multicast(&mut self, id: u64) -> Result<&mut Allocation> {
        self.allocation(id)
            .ok()
            .filter(|object| object.class == class::MULTICAST)
            .ok_or(Error::InvalidValue)
    }

    pub fn join_multicast(&mut self, id: u64, device: u32) -> Result {
        let device = self.ordinal(device)?;
        let team = &mut self.multicast(id)?.team;
        Error::InvalidValue.unless(!team.contains(&device)).map(|()| team.push(device))
    }

    pub fn bind_memory(
        &mut self,
        id: u64,
        offset: u64,
        memory: u64,
        memory_offset: u64,
        bytes: u64,
    ) -> Result {
        let &mut Allocation { device, handle, bytes: size, .. } = self.allocation(memory)?;
        Error::InvalidValue.unless(pages(memory_offset, bytes)? <= size)?;
        self.bind(id, Binding { device, offset, bytes, handle })
    }

    pub fn bind_address(&mut self, id: u64, offset: u64, address: u64, bytes: u64) -> Result {
        for start in self.mappings(address, bytes)? {
            let Region { device, handle, bytes, .. } = self.regions[&start];
            self.bind(
                id,
                Binding { device, offset: offset.saturating_add(start - address), bytes, handle },
            )?;
        }
        Ok(())
    }

    fn bind(&mut self, id: u64, new: Binding) -> Result {
        let (rm, end, object) = (self.rm, pages(new.offset, new.bytes)?, self.multicast(id)?);
        let clashes = |old: &Binding| {
            old.device == new.device && old.offset < end && new.offset < old.offset + old.bytes
        };
        let fits = end <= object.bytes && !object.bindings.iter().any(clashes);
        Error::InvalidValue.unless(fits && object.team.contains(&new.device))?;
        object
            .bindings
            .push(Binding { handle: rm.duplicate(new.device, rm.object(new.handle))?, ..new });
        Ok(())
    }

    pub fn unbind(&mut self, id: u64, device: u32, offset: u64, bytes: u64) -> Result {
        let (rm, device, end) = (self.rm, self.ordinal(device)?, pages(offset, bytes)?);
        let inside = |old: &mut Binding| {
            old.device == device && offset <= old.offset && old.offset + old.bytes <= end
        };
        self.multicast(id)?
            .bindings
            .extract_if(.., inside)
            .try_for_each(|old| rm.free_memory(device, old.handle))
    }
}
