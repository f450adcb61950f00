//! What differs between driver versions. `docs/drivers.md` says how to add one.

use core::ops::RangeInclusive;

/// The major versions whose layouts are known. Before 535 the status fields lie elsewhere.
pub const KNOWN_VERSIONS: RangeInclusive<u32> = 535..=615;

/// The layouts of one driver version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    /// Whether `NVOS32_ATTR2_USE_EGM` turns a heap allocation into host memory.
    pub(crate) has_egm: bool,
    /// Where `hClient`, `hMemory` and `rmStatus` start in `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS`.
    pub(crate) uvm_map_tail: u64,
    /// Where `rmStatus` lies in `UVM_FREE_PARAMS`, which lost its length in 590.
    pub(crate) uvm_free_status: u64,
}

impl Layout {
    /// The layouts of a major version. The caller checks it against [`KNOWN_VERSIONS`].
    #[inline]
    pub const fn of(major: u32) -> Self {
        Self {
            has_egm: matches!(major, 550..=590),
            uvm_map_tail: if major < 550 { 1188 } else { 9252 },
            uvm_free_status: if major < 590 { 16 } else { 8 },
        }
    }
}
