//! What the library can say about an address.

use memwarden_sim_wire::Out;

use crate::{
    Cuda,
    error::{Error, Result},
    memory::Kind,
};

impl Cuda {
    /// The start and the size, as it was asked for, of the buffer that holds an address.
    pub fn buffer_at(&self, address: u64) -> Option<(u64, u64)> {
        let (start, region) = self.region_at(address)?;
        match region.kind {
            Kind::Buffer { requested } => {
                (address - start < requested).then_some((start, requested))
            }
            Kind::Block => self
                .contexts
                .get(&region.context)?
                .blocks
                .iter()
                .find_map(|blocks| blocks.find(address)),
            Kind::Granule => {
                self.pools.buffer_at(address).map(|(start, buffer)| (start, buffer.bytes))
            }
            _ => Some((start, region.bytes)),
        }
    }

    /// Writes a `CUpointer_attribute`, in the width that each one has.
    pub fn pointer_attribute(&self, out: &Out<u8>, attribute: u32, address: u64) -> Result {
        let (start, bytes) = self.buffer_at(address).ok_or(Error::InvalidValue)?;
        let (base, region) = self.region_at(address).ok_or(Error::InvalidValue)?;
        let pool = self.pools.buffer_at(address).filter(|(_, buffer)| !buffer.is_of_graph);
        let (value, width) = match attribute {
            1 => (region.context, 8),
            2 => (if matches!(region.kind, Kind::Host | Kind::Registered) { 1 } else { 2 }, 4),
            3 => (address, 8),
            4 if region.is_on_host() => (address, 8),
            8 => (u64::from(region.kind == Kind::Managed), 4),
            9 => (region.device as u64, 4),
            10 => (u64::from(matches!(region.kind, Kind::Buffer { .. } | Kind::Block)), 4),
            11 => (start, 8),
            12 => (bytes, 8),
            13 => (1, 4),
            17 => (pool.map_or(0, |(_, buffer)| buffer.pool), 8),
            18 => (region.bytes, 8),
            19 => (base, 8),
            5..=7 | 14..=16 | 20 | 21 => return Err(Error::NotSupported),
            _ => return Err(Error::InvalidValue),
        };
        out.put_all(&value.to_le_bytes(), width).ok_or(Error::InvalidValue)
    }
}
