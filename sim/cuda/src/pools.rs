//! Stream-ordered allocation.
//!
//! A pool has addresses of its own, and puts 32 MiB granules of memory behind those in use. A
//! granule that falls idle stays until a trim, and is moved to wherever it is needed next. Graphs
//! take their memory from a hidden pool of each device.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use memwarden_sim_wire::{In, Out, abi::index};

use crate::{
    ALIGNMENT, Cuda,
    arena::Arena,
    devices::{Device, Location},
    error::{Error, Result},
    memory::{Kind, Region, Width},
    round_up,
    streams::Stream,
};

const GRANULE: u64 = 32 << 20;

/// `CUmemAllocationType`.
const PINNED: u32 = 1;
const MANAGED: u32 = 2;

/// In the place of an RM class: managed memory has none.
const NO_CLASS: u32 = 0;

/// `CUmemPoolProps`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct PoolProps {
    pub allocation_type: u32,
    pub handle_types: u32,
    pub location: Location,
    pub security: u64,
    pub max_bytes: u64,
    pub reserved: [u64; 7],
}

pub struct Pool {
    device: usize,
    class: u32,
    /// Its addresses, as a start and a length, and which of them are free.
    span: (u64, u64),
    arena: Arena,
    /// How many live buffers touch each granule that is not idle.
    busy: HashMap<u64, u32>,
    idle: BTreeSet<u64>,
    max_bytes: u64,
    threshold: u64,
    reuse_policies: [u32; 3],
    used: u64,
    used_high: u64,
    pub reserved_high: u64,
    destroyed: bool,
}

#[derive(Clone, Copy)]
pub struct Buffer {
    pub pool: u64,
    pub bytes: u64,
    pub is_of_graph: bool,
    /// Whether memory is behind it.
    pub is_live: bool,
    /// The graphs, plain or executable, that keep its address reserved.
    pub holders: u32,
}

#[derive(Default)]
pub struct Pools {
    all: HashMap<u64, Pool>,
    /// The default pools other than the devices' own, by location and type.
    defaults: HashMap<[u32; 3], u64>,
    pub buffers: BTreeMap<u64, Buffer>,
}

impl Pool {
    pub fn reserved(&self) -> u64 {
        (self.busy.len() + self.idle.len()) as u64 * GRANULE
    }

    fn leave(&mut self, granule: u64) {
        match self.busy.get_mut(&granule) {
            Some(1) => {
                self.busy.remove(&granule);
                self.idle.insert(granule);
            }
            Some(users) => *users -= 1,
            None => {}
        }
    }
}

impl Pools {
    /// The live buffer that holds an address, and where it starts.
    pub fn buffer_at(&self, address: u64) -> Option<(u64, Buffer)> {
        let (&start, &buffer) = self.buffers.range(..=address).next_back()?;
        (buffer.is_live && address - start < buffer.bytes).then_some((start, buffer))
    }

    /// Any pool, even one that lives on only for its buffers.
    pub fn any(&mut self, handle: u64) -> Result<&mut Pool> {
        self.all.get_mut(&handle).ok_or(Error::InvalidValue)
    }

    /// A pool that a caller may still use.
    pub fn named(&mut self, handle: u64) -> Result<&mut Pool> {
        self.all.get_mut(&handle).filter(|pool| !pool.destroyed).ok_or(Error::InvalidValue)
    }
}

fn granules(address: u64, bytes: u64) -> impl Iterator<Item = u64> {
    (address - address % GRANULE..address + bytes).step_by(index(GRANULE))
}

impl Cuda {
    pub fn add_pool(&mut self, device: usize, class: u32, max_bytes: u64) -> Result<u64> {
        let length = round_up(2 * self.rm.gpus[device].total_bytes, GRANULE)?.max(64 << 30);
        let start = self.addresses(Width::Wide).take(length, GRANULE)?;
        let pool = Pool {
            device,
            class,
            span: (start, length),
            arena: Arena::new(start..start + length),
            busy: HashMap::new(),
            idle: BTreeSet::new(),
            max_bytes: if max_bytes == 0 { u64::MAX } else { round_up(max_bytes, GRANULE)? },
            threshold: 0,
            reuse_policies: [1; 3],
            used: 0,
            used_high: 0,
            reserved_high: 0,
            destroyed: false,
        };
        let handle = self.new_handle();
        self.pools.all.insert(handle, pool);
        Ok(handle)
    }

    pub fn create_pool(&mut self, props: Option<PoolProps>) -> Result<u64> {
        let props = props.ok_or(Error::InvalidValue)?;
        let (device, class) = match props.allocation_type {
            PINNED => self.locate(props.location)?,
            MANAGED if props.location.kind == 0 => (0, NO_CLASS),
            MANAGED => (self.locate(props.location)?.0, NO_CLASS),
            _ => return Err(Error::InvalidValue),
        };
        self.add_pool(device, class, props.max_bytes)
    }

    /// The pool that serves a location. `choose` picks among a device's own.
    pub fn pool_at(
        &mut self,
        location: Option<Location>,
        allocation_type: u32,
        choose: fn(&Device) -> u64,
    ) -> Result<u64> {
        let location = location.ok_or(Error::InvalidValue)?;
        if (location.kind, allocation_type) == (Location::DEVICE, PINNED) {
            return Ok(choose(self.device(location.id)?));
        }
        let key = [location.kind, location.id, allocation_type];
        if !self.pools.defaults.contains_key(&key) {
            let pool = self.create_pool(Some(PoolProps {
                allocation_type,
                location,
                ..PoolProps::default()
            }))?;
            self.pools.defaults.insert(key, pool);
        }
        Ok(self.pools.defaults[&key])
    }

    /// A pool with live buffers goes when the last of them is freed.
    pub fn destroy_pool(&mut self, handle: u64) -> Result {
        let pool = self.pools.named(handle)?;
        let device = &mut self.devices[pool.device];
        Error::InvalidValue.unless(handle != device.default_pool)?;
        if device.current_pool == handle {
            device.current_pool = device.default_pool;
        }
        pool.destroyed = true;
        self.collect_pool(handle)
    }

    fn collect_pool(&mut self, handle: u64) -> Result {
        let pool = self.pools.any(handle)?;
        if pool.destroyed && pool.used == 0 {
            let (start, length) = pool.span;
            self.trim(handle, 0)?;
            self.pools.all.remove(&handle);
            self.addresses(Width::Wide).give(start, length);
        }
        Ok(())
    }

    pub fn set_current_pool(&mut self, device: u32, handle: u64) -> Result {
        Error::InvalidValue.unless(self.ordinal(device)? == self.pools.named(handle)?.device)?;
        self.device(device)?.current_pool = handle;
        Ok(())
    }

    /// Releases idle granules, as long as at least `keep` bytes stay reserved.
    pub fn trim(&mut self, handle: u64, keep: u64) -> Result {
        loop {
            let pool = self.pools.any(handle)?;
            if pool.reserved() < keep.saturating_add(GRANULE) {
                return Ok(());
            }
            let Some(granule) = pool.idle.pop_last() else { return Ok(()) };
            self.release(granule)?;
        }
    }

    /// Brings each pool down to its release threshold. Graph memory stays until it is trimmed.
    pub fn apply_thresholds(&mut self) -> Result {
        let due = self.pools.all.iter().filter(|&(&handle, pool)| {
            !pool.idle.is_empty() && handle != self.devices[pool.device].graph_pool
        });
        let due: Vec<_> = due.map(|(&handle, pool)| (handle, pool.threshold)).collect();
        due.into_iter()
            .try_for_each(|(handle, threshold)| self.trim(handle, threshold - threshold % GRANULE))
    }

    /// Gives a buffer its address, with no memory yet.
    pub fn reserve_pooled(&mut self, handle: u64, bytes: u64, is_of_graph: bool) -> Result<u64> {
        let address =
            self.pools.named(handle)?.arena.take(round_up(bytes, ALIGNMENT)?, ALIGNMENT)?;
        self.pools.buffers.insert(
            address,
            Buffer { pool: handle, bytes, is_of_graph, is_live: false, holders: 0 },
        );
        Ok(address)
    }

    /// Gives back the address of a buffer that is neither live nor held.
    pub fn collect_pooled(&mut self, address: u64) {
        if let Some(&Buffer { pool, bytes, is_live: false, holders: 0, .. }) =
            self.pools.buffers.get(&address)
        {
            self.pools.buffers.remove(&address);
            if let Ok(pool) = self.pools.any(pool) {
                pool.arena.give(address, bytes.next_multiple_of(ALIGNMENT));
            }
        }
    }

    /// Puts memory behind a reserved buffer. A failure leaves the pool no larger than it was.
    pub fn back_pooled(&mut self, address: u64) -> Result {
        let buffer = self.pools.buffers.get(&address).filter(|buffer| !buffer.is_live);
        let Buffer { pool: handle, bytes, .. } = *buffer.ok_or(Error::InvalidValue)?;
        let pool = self.pools.any(handle)?;
        let (before, mut missing) = (pool.reserved(), Vec::new());
        for granule in granules(address, bytes) {
            if pool.idle.remove(&granule) || pool.busy.contains_key(&granule) {
                *pool.busy.entry(granule).or_default() += 1;
            } else {
                missing.push(granule);
            }
        }
        let fits = (pool.busy.len() + missing.len()) as u64 * GRANULE <= pool.max_bytes;
        let backed = Error::OutOfMemory.unless(fits).and_then(|()| {
            missing.into_iter().try_for_each(|granule| self.add_granule(handle, granule))
        });
        let pool = self.pools.any(handle)?;
        if backed.is_err() {
            granules(address, bytes).for_each(|granule| pool.leave(granule));
            return self.trim(handle, before).and(backed);
        }
        pool.used += bytes;
        pool.used_high = pool.used_high.max(pool.used);
        pool.reserved_high = pool.reserved_high.max(pool.reserved());
        self.pools.buffers.entry(address).and_modify(|buffer| buffer.is_live = true);
        Ok(())
    }

    fn add_granule(&mut self, pool: u64, address: u64) -> Result {
        let (rm, pool) = (self.rm, self.pools.any(pool)?);
        let device = pool.device;
        let handle = match pool.idle.pop_last().and_then(|idle| self.regions.remove_entry(&idle)) {
            Some((idle, region)) => rm.unmap(idle).map(|()| region.handle)?,
            None => rm.memory(device, pool.class, GRANULE)?,
        };
        rm.map(address, GRANULE, handle, &[device])
            .inspect_err(|_| _ = rm.free_memory(device, handle))?;
        self.regions.insert(
            address,
            Region { bytes: GRANULE, context: 0, device, handle, kind: Kind::Granule },
        );
        pool.busy.insert(address, 1);
        Ok(())
    }

    pub fn free_pooled(&mut self, address: u64) -> Result {
        let buffer = self.pools.buffers.get_mut(&address).filter(|buffer| buffer.is_live);
        let buffer = buffer.ok_or(Error::InvalidValue)?;
        buffer.is_live = false;
        let Buffer { pool: handle, bytes, .. } = *buffer;
        let pool = self.pools.any(handle)?;
        pool.used -= bytes;
        granules(address, bytes).for_each(|granule| pool.leave(granule));
        self.collect_pooled(address);
        self.collect_pool(handle)
    }

    /// Allocates from a pool, by default the current one of the stream's device.
    pub fn allocate_async(&mut self, bytes: u64, pool: Option<u64>, stream: Stream) -> Result<u64> {
        let (_, device) = self.stream_owner(stream)?;
        let pool = pool.unwrap_or(self.devices[device].current_pool);
        let device = self.pools.named(pool)?.device;
        if bytes == 0 {
            return Ok(0);
        }
        if let Some(graph) = self.capture(stream)? {
            return Ok(self.add_allocation(graph, &[], device, bytes)?.1);
        }
        if self.pools.named(pool)?.class == NO_CLASS {
            let address = self.allocate_managed(bytes, 1)?;
            self.regions.entry(address).and_modify(|region| region.context = 0);
            return Ok(address);
        }
        let address = self.reserve_pooled(pool, bytes, false)?;
        self.back_pooled(address).inspect_err(|_| self.collect_pooled(address))?;
        Ok(address)
    }

    /// Reads a `CUmemPool_attribute`: the first three are 32 bits wide, the rest 64.
    pub fn pool_attribute(&mut self, handle: u64, attribute: u32, out: &Out<u8>) -> Result {
        let pool = self.pools.named(handle)?;
        let value = match attribute {
            1..=3 => pool.reuse_policies[attribute as usize - 1].into(),
            4 => pool.threshold,
            5 => pool.reserved(),
            6 => pool.reserved_high,
            7 => pool.used,
            8 => pool.used_high,
            _ => return Err(Error::InvalidValue),
        };
        out.put_all(&value.to_le_bytes(), if attribute <= 3 { 4 } else { 8 })
            .ok_or(Error::InvalidValue)
    }

    pub fn set_pool_attribute(&mut self, handle: u64, attribute: u32, value: &In<u32>) -> Result {
        let pool = self.pools.named(handle)?;
        let words = value.get_all(if attribute <= 3 { 1 } else { 2 }).ok_or(Error::InvalidValue)?;
        match (attribute, words.as_slice()) {
            (1..=3, &[on]) => pool.reuse_policies[attribute as usize - 1] = on,
            (4, &[low, high]) => pool.threshold = u64::from(high) << 32 | u64::from(low),
            (6, [0, 0]) => pool.reserved_high = pool.reserved(),
            (8, [0, 0]) => pool.used_high = pool.used,
            _ => return Err(Error::InvalidValue),
        }
        Ok(())
    }
}
