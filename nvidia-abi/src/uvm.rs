//! The calls on `/dev/nvidia-uvm` that keep the resource manager's memory alive.
//!
//! Requests here are plain numbers, which collide with other devices': check the device first.

use crate::{Call, Caller, Effect, Layout, Moment, Params, Unreadable};

const UVM_MAP_EXTERNAL_ALLOCATION: u32 = 33;
const UVM_FREE: u32 = 34;
const UVM_UNMAP_EXTERNAL: u32 = 66;
const UVM_CREATE_EXTERNAL_RANGE: u32 = 73;

/// Whether [`decode`] could find an effect.
#[inline]
pub const fn may_matter(request: u32) -> bool {
    matches!(
        request,
        UVM_MAP_EXTERNAL_ALLOCATION | UVM_FREE | UVM_UNMAP_EXTERNAL | UVM_CREATE_EXTERNAL_RANGE
    )
}

/// Fills in `call` after `ioctl` returned 0.
#[inline]
pub fn decode<C: Caller>(
    caller: &C,
    layout: Layout,
    request: u32,
    address: u64,
    call: &mut Call,
) -> Result<(), Unreadable> {
    let params = Params { caller, address };
    let (effect, status_offset) = match request {
        UVM_CREATE_EXTERNAL_RANGE => (Effect::NewRange, 16),
        UVM_MAP_EXTERNAL_ALLOCATION => (Effect::Map, layout.uvm_map_tail + 8),
        UVM_UNMAP_EXTERNAL => (Effect::Unmap, 32),
        UVM_FREE => (Effect::FreeRange, layout.uvm_free_status),
        _ => return Ok(()),
    };
    if params.failed(Moment::Return, status_offset)? {
        return Ok(());
    }
    call.address = params.u64(0)?;
    if effect != Effect::FreeRange {
        call.bytes = params.u64(8)?;
    }
    if effect == Effect::Map {
        call.source_client = params.u32(layout.uvm_map_tail)?;
        call.source_handle = params.u32(layout.uvm_map_tail + 4)?;
    }
    call.effect = effect;
    Ok(())
}
