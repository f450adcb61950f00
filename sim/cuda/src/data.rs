//! Copies and memsets. The driver keeps the bytes of its objects, so processes that share an object
//! share its contents.

use std::{ptr, slice};

use memwarden_sim_wire::{
    MAX_TRANSFER_BYTES, Object, Request,
    abi::{index, saturate},
};

use crate::{
    Cuda, WIDE_ADDRESSES,
    error::{Error, Result},
    memory::Kind,
};

/// One end of a copy.
#[derive(Clone, Copy)]
pub enum End {
    /// A pointer that the caller vouches for.
    Host(u64),
    /// An address that the library must know.
    Device(u64),
    /// A device address if the library knows it, and else a host pointer.
    Either(u64),
}

/// Where some consecutive bytes are.
#[derive(Clone, Copy)]
enum Place {
    Host(*mut u8),
    Object(Object, u64),
}

impl Cuda {
    /// The places of `bytes` at one end, each with its length.
    fn places(&self, end: End, bytes: u64) -> Result<Vec<(Place, u64)>> {
        let on_host = |address| Place::Host(ptr::with_exposed_provenance_mut(index(address)));
        let mut address = match end {
            End::Device(address) => address,
            End::Either(address)
                if self.region_at(address).is_some() || WIDE_ADDRESSES.contains(&address) =>
            {
                address
            }
            End::Host(0) | End::Either(0) if bytes > 0 => return Err(Error::InvalidValue),
            End::Host(address) | End::Either(address) => {
                return Ok(vec![(on_host(address), bytes)]);
            }
        };
        let (mut places, last) =
            (Vec::new(), address.checked_add(bytes).ok_or(Error::InvalidValue)?);
        while address < last {
            let (start, length) = self.buffer_at(address).ok_or(Error::InvalidValue)?;
            let (base, region) = self.region_at(address).ok_or(Error::InvalidValue)?;
            // Only mappings that lie side by side can be used as one buffer.
            Error::InvalidValue.unless(match region.kind {
                Kind::Mapped { readers, .. } => readers != 0,
                _ => last <= start + length,
            })?;
            let next = last.min(base + region.bytes);
            let object = Place::Object(self.rm.object(region.handle), address - base);
            places.push((
                if region.is_on_host() { on_host(address) } else { object },
                next - address,
            ));
            address = next;
        }
        Ok(places)
    }

    pub fn copy(&self, to: End, from: End, bytes: u64) -> Result {
        let (mut targets, mut sources) = (self.places(to, bytes)?, self.places(from, bytes)?);
        targets.reverse();
        sources.reverse();
        while let (Some(target), Some(source)) = (targets.last_mut(), sources.last_mut()) {
            let length = target.1.min(source.1).min(MAX_TRANSFER_BYTES);
            if length > 0 {
                self.write(target.0, self.read(source.0, length)?)?;
            }
            for (place, left) in [target, source] {
                *left -= length;
                match place {
                    Place::Host(pointer) => *pointer = pointer.wrapping_add(index(length)),
                    Place::Object(_, offset) => *offset += length,
                }
            }
            targets.pop_if(|target| target.1 == 0);
            sources.pop_if(|source| source.1 == 0);
        }
        Ok(())
    }

    fn read(&self, place: Place, length: u64) -> Result<Vec<u8>> {
        match place {
            Place::Host(pointer) => {
                // SAFETY: it lies in a host region, or the caller of the API has vouched for it.
                Ok(unsafe { slice::from_raw_parts(pointer, index(length)) }.to_vec())
            }
            Place::Object(object, offset) => {
                self.rm.port.ask(&Request::Read { object, offset, length })
            }
        }
    }

    fn write(&self, place: Place, bytes: Vec<u8>) -> Result {
        match place {
            // SAFETY: it lies in a host region, or the caller of the API has vouched for it.
            Place::Host(pointer) => unsafe { pointer.copy_from(bytes.as_ptr(), bytes.len()) },
            Place::Object(object, offset) => {
                self.rm.port.ask::<()>(&Request::Write { object, offset, bytes })?;
            }
        }
        Ok(())
    }

    /// Sets each byte at an address `n` to byte `n % 4` of the pattern.
    pub fn fill(&self, address: u64, bytes: u64, pattern: u32) -> Result {
        for (place, length) in self.places(End::Device(address), bytes)? {
            match place {
                Place::Object(object, offset) => {
                    self.rm.port.ask::<()>(&Request::Fill { object, offset, length, pattern })?;
                }
                Place::Host(pointer) => {
                    let unit = pattern.rotate_right(8 * saturate(pointer.addr() % 4)).to_le_bytes();
                    // SAFETY: it lies in a host region.
                    let target = unsafe { slice::from_raw_parts_mut(pointer, index(length)) };
                    let (words, rest) = target.as_chunks_mut();
                    words.fill(unit);
                    rest.copy_from_slice(&unit[..rest.len()]);
                }
            }
        }
        Ok(())
    }
}
