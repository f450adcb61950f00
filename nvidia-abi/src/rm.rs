//! The resource manager's escapes on `/dev/nvidiactl` and `/dev/nvidiaN`.
//!
//! The driver reads only a request's number and size, and ignores its direction and type, so this
//! does too.

use crate::{Call, Caller, Effect, Layout, Moment, Params, Unreadable};

const NV_ESC_RM_ALLOC_MEMORY: u32 = 0x27;
const NV_ESC_RM_ALLOC_OBJECT: u32 = 0x28;
pub const NV_ESC_RM_FREE: u32 = 0x29;
pub const NV_ESC_RM_CONTROL: u32 = 0x2a;
pub const NV_ESC_RM_ALLOC: u32 = 0x2b;
const NV_ESC_RM_DUP_OBJECT: u32 = 0x34;
const NV_ESC_RM_VID_HEAP_CONTROL: u32 = 0x4a;
const NV_ESC_IOCTL_XFER_CMD: u32 = 0xd3;

pub const NV01_ROOT_CLIENT: u32 = 0x41;
const NV01_MEMORY_SYSTEM: u32 = 0x3e;
const NV01_MEMORY_LOCAL_USER: u32 = 0x40;
const NV01_MEMORY_SYSTEM_OS_DESCRIPTOR: u32 = 0x71;
const NV01_DEVICE_0: u32 = 0x80;
const NV20_SUBDEVICE_0: u32 = 0x2080;

const NVOS32_ALLOC_FLAGS_VIRTUAL: u32 = 0x8_0000;
const NVOS32_ATTR2_USE_EGM: u32 = 1 << 24;

/// The request that libcuda sends for an escape: `_IOWR('F', number, size)`.
pub const fn request(number: u32, size: u32) -> u32 {
    0xc000_4600 | size << 16 | number
}

#[inline]
const fn number_and_size(request: u32) -> (u32, u32) {
    (request & 0xff, request >> 16 & 0x3fff)
}

/// Whether [`decode`] could find an effect. It reads no memory, so it is the first filter.
#[inline]
pub const fn may_matter(request: u32) -> bool {
    matches!(
        number_and_size(request),
        (NV_ESC_RM_ALLOC, 32 | 48)
            | (NV_ESC_RM_FREE | NV_ESC_IOCTL_XFER_CMD, 16)
            | (NV_ESC_RM_CONTROL, 32)
            | (NV_ESC_RM_ALLOC_MEMORY, 56)
            | (NV_ESC_RM_ALLOC_OBJECT, 20)
            | (NV_ESC_RM_DUP_OBJECT, 28)
            | (NV_ESC_RM_VID_HEAP_CONTROL, 184)
    )
}

/// Fills in `call`, which starts out as [`Call::default`].
#[inline]
pub fn decode<C: Caller>(
    caller: &C,
    (layout, moment): (Layout, Moment),
    request: u32,
    address: u64,
    call: &mut Call,
) -> Result<(), Unreadable> {
    let mut params = Params { caller, address };
    let mut escape = number_and_size(request);
    if escape == (NV_ESC_IOCTL_XFER_CMD, 16) {
        escape = (params.u32(0)?, params.u32(4)?);
        params = params.follow(8)?;
    }
    let status_offset = match escape {
        (NV_ESC_RM_ALLOC, 48) | (NV_ESC_RM_ALLOC_MEMORY, 56) => 40,
        (NV_ESC_RM_ALLOC_OBJECT, 20) => 16,
        (NV_ESC_RM_ALLOC | NV_ESC_RM_CONTROL, 32) => 28,
        (NV_ESC_RM_FREE, 16) => 12,
        (NV_ESC_RM_DUP_OBJECT, 28) => 24,
        (NV_ESC_RM_VID_HEAP_CONTROL, 184) => 20,
        _ => return Ok(()),
    };
    if params.failed(moment, status_offset)? {
        return Ok(());
    }
    call.effect = match escape.0 {
        NV_ESC_RM_CONTROL => control(&params, call)?,
        NV_ESC_RM_VID_HEAP_CONTROL => heap(&params, layout, moment, call)?,
        number => {
            (call.parent, call.handle) = (params.u32(4)?, params.u32(8)?);
            match number {
                NV_ESC_RM_ALLOC => alloc(&params, params.u64(16)?, moment, call)?,
                NV_ESC_RM_ALLOC_OBJECT => alloc(&params, 0, moment, call)?,
                NV_ESC_RM_ALLOC_MEMORY => alloc_memory(&params, call)?,
                NV_ESC_RM_FREE => Effect::Free,
                _ => {
                    (call.source_client, call.source_handle) = (params.u32(12)?, params.u32(16)?);
                    Effect::Duplicate
                }
            }
        }
    };
    call.client = if call.effect == Effect::NewClient { call.handle } else { params.u32(0)? };
    Ok(())
}

/// `NVOS21_PARAMETERS`, `NVOS64_PARAMETERS` and `NVOS05_PARAMETERS`, with the class's own struct at
/// `address`. The class decides, never the returned attributes, and `paramsSize` is ignored because
/// libcuda sends zero.
#[inline]
fn alloc<C: Caller>(
    params: &Params<'_, C>,
    address: u64,
    moment: Moment,
    call: &mut Call,
) -> Result<Effect, Unreadable> {
    let inner = Params { caller: params.caller, address };
    Ok(match params.u32(12)? {
        0 | 1 | NV01_ROOT_CLIENT => Effect::NewClient,
        NV20_SUBDEVICE_0 => Effect::NewSubdevice,
        NV01_DEVICE_0 => {
            call.index = if address == 0 { 0 } else { inner.u32(0)? };
            Effect::NewDevice
        }
        // Without its struct, the driver refuses any memory.
        _ if address == 0 => Effect::Nothing,
        NV01_MEMORY_LOCAL_USER => {
            call.bytes = rounded(moment, inner.u64(64)?, inner.u32(24)?, inner.u32(28)?);
            Effect::Allocate
        }
        NV01_MEMORY_SYSTEM => {
            call.bytes = inner.u64(64)?;
            Effect::Pin
        }
        _ => Effect::Nothing,
    })
}

/// `NVOS02_PARAMETERS`. With class 0x40 it allocates nothing, and reports the size of the whole card.
#[inline]
fn alloc_memory<C: Caller>(params: &Params<'_, C>, call: &mut Call) -> Result<Effect, Unreadable> {
    if !matches!(params.u32(12)?, NV01_MEMORY_SYSTEM | NV01_MEMORY_SYSTEM_OS_DESCRIPTOR) {
        return Ok(Effect::Nothing);
    }
    call.bytes = whole_pages(params.u64(32)?);
    Ok(Effect::Pin)
}

/// `NVOS32_PARAMETERS`.
#[inline]
fn heap<C: Caller>(
    params: &Params<'_, C>,
    layout: Layout,
    moment: Moment,
    call: &mut Call,
) -> Result<Effect, Unreadable> {
    const ALLOC_SIZE: u32 = 2;
    const FREE: u32 = 3;
    const ALLOC_TILED_PITCH_HEIGHT: u32 = 6;
    const ALLOC_SIZE_RANGE: u32 = 14;
    const HW_FREE: u32 = 20;
    const ALLOC_OS_DESCRIPTOR: u32 = 27;

    let function = params.u32(8)?;
    let (attr_at, second_attr_at, size_at) = match function {
        ALLOC_SIZE => (56, 144, 88),
        ALLOC_TILED_PITCH_HEIGHT => (64, 144, 88),
        ALLOC_SIZE_RANGE => (56, 136, 80),
        // Both frees take any object, a device or a client too.
        FREE if params.u32(48)? & 1 == 0 => return Ok(Effect::Nothing),
        FREE | HW_FREE => {
            call.handle = params.u32(if function == FREE { 44 } else { 40 })?;
            return Ok(Effect::Free);
        }
        ALLOC_OS_DESCRIPTOR => {
            (call.parent, call.handle) = (params.u32(4)?, params.u32(40)?);
            call.bytes = whole_pages(params.u64(72)?);
            return Ok(Effect::Pin);
        }
        _ => return Ok(Effect::Nothing),
    };
    let (attr, attr2) = (params.u32(attr_at)?, params.u32(second_attr_at)?);
    if params.u32(52)? & NVOS32_ALLOC_FLAGS_VIRTUAL != 0
        || (layout.has_egm && attr2 & NVOS32_ATTR2_USE_EGM != 0)
    {
        return Ok(Effect::Nothing);
    }
    let size = if function == ALLOC_TILED_PITCH_HEIGHT && moment == Moment::Entry {
        let pitch = i64::from(params.u32(60)?.cast_signed()).cast_unsigned();
        u64::from(params.u32(56)?).wrapping_mul(pitch)
    } else {
        params.u64(size_at)?
    };
    (call.parent, call.handle) = (params.u32(4)?, params.u32(44)?);
    let is_video = attr & 3 << 25 == 0;
    call.bytes = if is_video { rounded(moment, size, attr, attr2) } else { size };
    Ok(if is_video { Effect::Allocate } else { Effect::Pin })
}

/// `NVOS54_PARAMETERS`, for the four controls that pass objects through a file.
#[inline]
fn control<C: Caller>(params: &Params<'_, C>, call: &mut Call) -> Result<Effect, Unreadable> {
    const EXPORT_OBJECT_TO_FD: u32 = 0x3d05;
    const IMPORT_OBJECT_FROM_FD: u32 = 0x3d06;
    const EXPORT_OBJECTS_TO_FD: u32 = 0x3d0b;
    const IMPORT_OBJECTS_FROM_FD: u32 = 0x3d0c;

    let command = params.u32(8)?;
    let (effect, descriptor_at, parent_at, handles_at, count_at) = match command {
        EXPORT_OBJECT_TO_FD => (Effect::Export, 16, 8, 12, 0),
        IMPORT_OBJECT_FROM_FD => (Effect::Import, 0, 12, 16, 0),
        EXPORT_OBJECTS_TO_FD => (Effect::Export, 0, 4, 76, 2124),
        IMPORT_OBJECTS_FROM_FD => (Effect::Import, 0, 4, 8, 648),
        _ => return Ok(Effect::Nothing),
    };
    let inner = params.follow(16)?;
    (call.descriptor, call.parent) = (inner.u32(descriptor_at)?, inner.u32(parent_at)?);
    call.address = inner.address.wrapping_add(handles_at);
    let count_and_index = if count_at == 0 { 1 } else { inner.u32(count_at)? };
    (call.count, call.index) = (count_and_index & 0xffff, count_and_index >> 16);
    call.types_at = if command == IMPORT_OBJECTS_FROM_FD { 512 } else { 0 };
    Ok(effect)
}

/// One handle of an export or an import that has returned, or zero for an empty slot.
#[inline]
pub fn listed<C: Caller>(caller: &C, call: &Call, item: u32) -> Result<u32, Unreadable> {
    let list = Params { caller, address: call.address };
    // An import skips an empty slot, and leaves the caller's handle in the list.
    if call.types_at != 0
        && list.u32(u64::from(call.types_at) + u64::from(item))?.trailing_zeros() >= 8
    {
        return Ok(0);
    }
    list.u32(u64::from(item) * 4)
}

/// The host pages up to a last byte.
#[inline]
const fn whole_pages(limit: u64) -> u64 {
    (limit | 4095).saturating_add(1)
}

/// What a size takes from the card. The allocator's smallest piece is 64 KiB, even where the
/// driver reports 4 KiB pages.
#[inline]
fn rounded(moment: Moment, size: u64, attr: u32, attr2: u32) -> u64 {
    let shift = match (moment, attr >> 23 & 3, attr2 >> 20 & 3) {
        (Moment::Entry, 0, _) if size >= 2 << 20 => 21,
        (Moment::Entry, 3, 2) => 29,
        (Moment::Entry, 3, 3) => 38,
        (Moment::Entry, 3, _) => 21,
        _ => 16,
    };
    let mask = (1_u64 << shift) - 1;
    size.saturating_add(mask) & !mask
}
