//! Arrays and mipmaps. Their layout is the driver's secret, so they are charged by their elements
//! and the least padding, and the other witnesses add the rest.

use super::{Out, linear, round_up};
use crate::call::{Call, Outcome, pass_unless};
use crate::driver::Handle;
use crate::table::Kind;

/// NVIDIA's GPUs lay out a plane in tiles of at least 64 bytes by 8 rows.
const TILE_BYTES: u64 = 64;
const TILE_ROWS: u64 = 8;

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
            0x53 | 0x59 | 0xb0 => 12,
            0x51 | 0x55 | 0x5b | 0xa2 | 0xa5 | 0xc1 | 0xc3 | 0xc7 | 0xc9 => 16,
            0x54 | 0x57 | 0x5a | 0x5d | 0x9f | 0xa1 | 0xb2 | 0xb4 => 24,
            0x50 | 0x52 | 0x56 | 0x5c | 0xa3 | 0xa4 | 0xa6..=0xa9 | 0xc2 | 0xc4 | 0xc8 | 0xca => 32,
            0x58 | 0x5e | 0xb3 | 0xb5 => 48,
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
        (0..levels).fold(0, |sum, level| {
            let depth = if depth_shrinks { depth >> level } else { depth };
            let row = (width >> level).max(1).saturating_mul(self.element_bits()).div_ceil(8);
            let rows = if height == 0 { 1 } else { round_up((height >> level).max(1), TILE_ROWS) };
            let plane = round_up(row, TILE_BYTES).saturating_mul(rows);
            plane.saturating_mul(depth.max(1)).saturating_add(sum)
        })
    }
}

/// With a number of `levels`, it is a mipmap.
pub fn create(
    call: &Call,
    out: Out<Handle>,
    shape: Option<Descriptor3d<u64>>,
    levels: Option<u32>,
) -> Outcome {
    pass_unless(!out.is_null())?;
    let kind = if levels.is_some() { Kind::Mipmap } else { Kind::Array };
    let (gpu, entry) =
        linear::in_context(kind, shape.map_or(0, |shape| shape.bytes(levels.unwrap_or(1))))?;
    linear::whole(call, gpu, entry, out.word())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn floats(extent: [u64; 3], flags: u32) -> Descriptor3d<u64> {
        Descriptor3d { extent, format: 0x20, channels: 1, flags }
    }

    #[test]
    fn levels_halve_every_side_but_the_layers() {
        assert_eq!(floats([32, 32, 4], 0).bytes(2), (4096 + 512) * 4);
        assert_eq!(floats([32, 32, 6], CUBEMAP).bytes(2), (1024 + 256) * 6 * 4);
    }

    #[test]
    fn each_level_takes_a_tile_at_least() {
        assert_eq!(floats([4, 4, 0], 0).bytes(99), 3 * 512);
        assert_eq!(floats([1, 65536, 0], 0).bytes(1), 64 * 65536);
    }

    #[test]
    fn an_array_without_memory_of_its_own_is_free() {
        assert_eq!([SPARSE, DEFERRED_MAPPING].map(|flag| floats([4, 4, 0], flag).bytes(1)), [0, 0]);
    }
}
