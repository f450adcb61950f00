//! Arrays and mipmaps. Their layout is the driver's secret, so they are charged by their elements,
//! and the other witnesses add the padding.

use memwarden_protocol::BLOCK_BYTES;
use memwarden_protocol::page::UNIT_BYTES;

use super::{Call, Out, charged, linear, round_up};
use crate::driver::{Handle, OUT_OF_MEMORY, Status};
use crate::gpu::Gpu;
use crate::table::{Entry, Kind};

const LAYERED: u32 = 0x01;
const CUBEMAP: u32 = 0x04;
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;

/// `CUDA_ARRAY_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Descriptor2d<T> {
    extent: [T; 2],
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Descriptor3d<T> {
    extent: [T; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

impl<T: Into<u64>> From<Descriptor2d<T>> for Descriptor3d<u64> {
    fn from(Descriptor2d { extent: [width, height], format, channels }: Descriptor2d<T>) -> Self {
        Self { extent: [width.into(), height.into(), 0], format, channels, flags: 0 }
    }
}

impl Descriptor3d<u32> {
    pub fn widened(self) -> Descriptor3d<u64> {
        let Self { extent, format, channels, flags } = self;
        Descriptor3d { extent: extent.map(Into::into), format, channels, flags }
    }
}

impl Descriptor3d<u64> {
    /// By `CUarray_format`. An unknown format gets the least that any has, so that nothing is
    /// refused on a guess.
    fn element_bits(&self) -> u64 {
        let channels = u64::from(self.channels.clamp(1, 4));
        match self.format {
            0x01 | 0x08 => 8 * channels,
            0x02 | 0x09 | 0x10 => 16 * channels,
            0x03 | 0x0a | 0x20 => 32 * channels,
            0x93..=0x96 | 0x99..=0x9e | 0xc0 | 0xc6 => 8,
            0xb0 => 12,
            0xa2 | 0xa5 | 0xc1 | 0xc3 | 0xc7 | 0xc9 => 16,
            0x9f | 0xa1 | 0xb2 | 0xb4 => 24,
            0x50 | 0xa3 | 0xa4 | 0xa6..=0xa9 | 0xc2 | 0xc4 | 0xc8 | 0xca => 32,
            0xb3 | 0xb5 => 48,
            0xb1 | 0xc5 | 0xcb => 64,
            _ => 4,
        }
    }

    fn bytes(&self, levels: u32) -> u64 {
        let [width, height, depth] = self.extent;
        if width == 0 || self.flags & (SPARSE | DEFERRED_MAPPING) != 0 {
            return 0;
        }
        let depth_shrinks = self.flags & (LAYERED | CUBEMAP) == 0;
        let longest = width.max(height).max(if depth_shrinks { depth } else { 0 });
        let levels = levels.min(u64::BITS - longest.leading_zeros()).max(1);
        let elements = (0..levels).fold(0_u64, |sum, level| {
            let depth = if depth_shrinks { depth >> level } else { depth };
            let sides = [width >> level, height >> level, depth];
            sum.saturating_add(
                sides.iter().fold(1, |volume, side| volume.saturating_mul(*side.max(&1))),
            )
        });
        elements.saturating_mul(self.element_bits()).div_ceil(8)
    }
}

pub fn create(call: Call<'_>, out: Out<Handle>, shape: Option<Descriptor3d<u64>>) -> Status {
    make(call, out, Kind::Array, shape.map_or(0, |shape| shape.bytes(1)))
}

pub fn create_mipmap(
    call: Call<'_>,
    out: Out<Handle>,
    shape: Option<Descriptor3d<u64>>,
    levels: u32,
) -> Status {
    make(call, out, Kind::Mipmap, shape.map_or(0, |shape| shape.bytes(levels)))
}

fn make(call: Call<'_>, out: Out<Handle>, kind: Kind, asked: u64) -> Status {
    if out.is_null() || asked == 0 {
        return call();
    }
    let bytes = round_up(asked, if asked > BLOCK_BYTES / 2 { BLOCK_BYTES } else { UNIT_BYTES });
    charged(call, Gpu::current(), |(gpu, link)| {
        let entry = || Entry { kind, key: out.get().unwrap_or(0), bytes, link, ..Entry::default() };
        let Some(ticket) = gpu.reserve(asked, bytes, 0) else { return OUT_OF_MEMORY };
        linear::finish(call, gpu, ticket, out.word(), &entry)
    })
}

pub fn destroy(call: Call<'_>, handle: Handle) -> Status {
    linear::release(call, Kind::Array, handle, true)
}

pub fn destroy_mipmap(call: Call<'_>, handle: Handle) -> Status {
    linear::release(call, Kind::Mipmap, handle, true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(extent: [u64; 3], flags: u32) -> Descriptor3d<u64> {
        Descriptor3d { extent, format: 0x20, channels: 1, flags }
    }

    #[test]
    fn levels_halve_every_side_but_the_layers() {
        assert_eq!(floats([4, 4, 0], 0).bytes(99), (16 + 4 + 1) * 4);
        assert_eq!(floats([4, 4, 4], 0).bytes(2), (64 + 8) * 4);
        assert_eq!(floats([4, 4, 6], CUBEMAP).bytes(2), (96 + 24) * 4);
    }

    #[test]
    fn an_array_without_memory_of_its_own_is_free() {
        assert_eq!([SPARSE, DEFERRED_MAPPING].map(|flag| floats([4, 4, 0], flag).bytes(1)), [0, 0]);
    }
}
