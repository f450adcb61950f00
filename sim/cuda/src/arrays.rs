//! Arrays and mipmapped arrays. Each takes one buffer, a little larger than its elements need.

use memwarden_sim_wire::abi::saturate;

use crate::{
    ALIGNMENT, Cuda,
    error::{Error, Result},
    memory::Width,
    round_up,
};

const LAYERED_OR_CUBEMAP: u32 = 0x1 | 0x4;
const SPARSE: u32 = 0x40;
const DEFERRED_MAPPING: u32 = 0x80;

/// A row is padded to this many bytes, and a plane to this many rows.
const TILE: (u64, u64) = (64, 8);

/// `CUDA_ARRAY_DESCRIPTOR`, with sizes of type `T`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Flat<T> {
    extent: [T; 2],
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`, with sizes of type `T`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape<T = u64> {
    extent: [T; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

pub struct Array {
    pub context: u64,
    shape: Shape,
    bytes: u64,
    /// Its buffer; 0 if it has none.
    address: u64,
    role: Role,
}

enum Role {
    Plain,
    Mipmap { levels: Vec<u64> },
    Level,
}

impl<T: Copy + Into<u64>> Flat<T> {
    pub fn widen(self) -> Shape {
        let Self { extent: [width, height], format, channels } = self;
        Shape { extent: [width.into(), height.into(), 0], format, channels, flags: 0 }
    }
}

impl Shape<u32> {
    pub fn widen(self) -> Shape {
        let Self { extent, format, channels, flags } = self;
        Shape { extent: extent.map(u64::from), format, channels, flags }
    }
}

impl<T: Copy> Shape<T> {
    pub fn flatten(self) -> Flat<T> {
        Flat {
            extent: [self.extent[0], self.extent[1]],
            format: self.format,
            channels: self.channels,
        }
    }
}

impl Shape {
    pub fn narrow(self) -> Shape<u32> {
        let Self { extent, format, channels, flags } = self;
        Shape { extent: extent.map(saturate), format, channels, flags }
    }

    /// How many of the extents shrink from level to level: layers and faces do not.
    fn shrinking(&self) -> usize {
        if self.flags & LAYERED_OR_CUBEMAP == 0 { 3 } else { 2 }
    }

    fn level(mut self, level: u32) -> Self {
        let shrinking = self.shrinking();
        for extent in self.extent[..shrinking].iter_mut().filter(|extent| **extent > 0) {
            *extent = (*extent >> level).max(1);
        }
        self
    }

    fn bytes(&self) -> Result<u64> {
        let [width, height, depth] = self.extent;
        let has_rows = height > 0 || depth == 0 || self.flags & LAYERED_OR_CUBEMAP != 0;
        Error::InvalidValue.unless(width > 0 && has_rows && matches!(self.channels, 1 | 2 | 4))?;
        let channel_bytes = match self.format {
            0x01 | 0x08 | 0xc0..=0xc2 | 0xc6..=0xc8 => 1,
            0x02 | 0x09 | 0x10 | 0xc3..=0xc5 | 0xc9..=0xcb => 2,
            0x03 | 0x0a | 0x20 => 4,
            0x50 | 0x91..=0xb5 => return Err(Error::NotSupported),
            _ => return Err(Error::InvalidValue),
        };
        let times = |a: u64, b: u64| a.checked_mul(b).ok_or(Error::OutOfMemory);
        let row = round_up(times(width, channel_bytes * u64::from(self.channels))?, TILE.0)?;
        round_up(times(times(row, round_up(height, TILE.1)?.max(1))?, depth.max(1))?, ALIGNMENT)
    }
}

impl Cuda {
    /// Makes an array, or with a number of `levels` a mipmapped one.
    pub fn create_array(&mut self, shape: Option<Shape>, levels: Option<u32>) -> Result<u64> {
        let (context, _) = self.current()?;
        let shape = shape.ok_or(Error::InvalidValue)?;
        let longest = shape.extent[..shape.shrinking()]
            .iter()
            .fold(1, |longest, &extent| extent.max(longest));
        let shapes =
            (0..levels.unwrap_or(1).clamp(1, 1 + longest.ilog2())).map(|level| shape.level(level));
        let sized = shapes.map(|shape| Ok((shape, shape.bytes()?))).collect::<Result<Vec<_>>>()?;
        let bytes = sized
            .iter()
            .try_fold(0u64, |sum, level| sum.checked_add(level.1))
            .ok_or(Error::OutOfMemory)?;
        let unbacked = shape.flags & (SPARSE | DEFERRED_MAPPING) != 0;
        let address = if unbacked { 0 } else { self.allocate(bytes, Width::Wide)? };
        let mut add = |shape, bytes, address, role| {
            let handle = self.new_handle();
            self.arrays.insert(handle, Array { context, shape, bytes, address, role });
            handle
        };
        let role = match levels {
            None => Role::Plain,
            Some(_) => Role::Mipmap {
                levels: sized
                    .into_iter()
                    .map(|level| add(level.0, level.1, 0, Role::Level))
                    .collect(),
            },
        };
        Ok(add(shape, bytes, address, role))
    }

    fn array(&self, handle: u64) -> Result<&Array> {
        self.arrays.get(&handle).ok_or(Error::InvalidHandle)
    }

    pub fn destroy_array(&mut self, handle: u64, mipmapped: bool) -> Result {
        let array = self.array(handle)?;
        let levels = match (&array.role, mipmapped) {
            (Role::Plain, false) => Vec::new(),
            (Role::Mipmap { levels }, true) => levels.clone(),
            _ => return Err(Error::InvalidHandle),
        };
        self.free(array.address)?;
        for handle in levels.into_iter().chain([handle]) {
            self.arrays.remove(&handle);
        }
        Ok(())
    }

    pub fn array_shape(&self, handle: u64) -> Result<Shape> {
        Ok(self.array(handle)?.shape)
    }

    pub fn array_level(&self, handle: u64, level: u32) -> Result<u64> {
        let Role::Mipmap { levels } = &self.array(handle)?.role else {
            return Err(Error::InvalidHandle);
        };
        levels.get(level as usize).copied().ok_or(Error::InvalidValue)
    }

    /// `CUDA_ARRAY_MEMORY_REQUIREMENTS`, which only an array with deferred mapping has.
    pub fn array_requirements(&self, handle: u64, device: u32) -> Result<[u64; 4]> {
        self.ordinal(device)?;
        let array = self.array(handle)?;
        Error::InvalidValue.unless(array.shape.flags & DEFERRED_MAPPING != 0)?;
        Ok([array.bytes, ALIGNMENT, 0, 0])
    }
}
