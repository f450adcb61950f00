//! `cuGetProcAddress`, and the macro that makes both the exports and its table from one list.

use std::ffi::{c_char, c_void};

use memwarden_sim_wire::{CUDA_VERSION, In, Out};

use crate::{
    error::{Error, Result},
    table::ENTRIES,
};

const FLAG_PER_THREAD: u64 = 2;
const NO_SUCH_SYMBOL: u32 = 1;
const VERSION_TOO_OLD: u32 = 2;

/// An exported function.
pub struct Entry {
    pub name: &'static str,
    /// The first CUDA version for which `cuGetProcAddress` chooses it.
    pub since: u32,
    pub address: *const c_void,
}

// SAFETY: the address is that of a function, and is only ever copied.
unsafe impl Sync for Entry {}

/// Whether an export is the form whose null stream is the thread's own.
pub const fn is_per_thread(name: &str) -> bool {
    matches!(
        name.as_bytes(),
        [.., b'_', b'p', b't', b's', b'z'] | [.., b'_', b'p', b't', b'd', b's']
    )
}

impl Entry {
    /// The name without its suffixes.
    fn family(&self) -> &str {
        self.name.split('_').next().unwrap_or(self.name)
    }
}

/// Each line is `name version | name version ... (parameters) => body;`. A body can read
/// `PER_THREAD`, which tells whether it is running under a `_ptsz` or `_ptds` name.
macro_rules! entry_points {
    (@export [$($name:ident)+] $parameters:tt $body:expr) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name $parameters -> u32 {
            const PER_THREAD: bool = $crate::lookup::is_per_thread(stringify!($name));
            // Keeps equal functions from being folded into one address.
            std::hint::black_box((stringify!($name), PER_THREAD));
            let run = || -> $crate::error::Result { $body };
            run().map_or_else(|error| error as u32, |()| 0)
        }
    )+};
    ($($($name:ident $since:literal)|+ ($($parameters:tt)*) => $body:expr;)*) => {
        $(entry_points!(@export [$($name)+] ($($parameters)*) $body);)*

        pub static ENTRIES: &[$crate::lookup::Entry] = &[$($(
            $crate::lookup::Entry { name: stringify!($name), since: $since, address: $name as *const _ },
        )+)*];
    };
}
pub(crate) use entry_points;

/// Writes the function's address or null. Gives a `CUdriverProcAddressQueryResult`.
pub fn find(name: &In<c_char>, out: &Out<*const c_void>, version: i32, flags: u64) -> Result<u32> {
    Error::InvalidValue.unless(version <= CUDA_VERSION.cast_signed() && flags <= 3)?;
    let name = name.text().ok_or(Error::InvalidValue)?.to_bytes();
    let family = || ENTRIES.iter().filter(|entry| entry.family().as_bytes() == name);
    let per_thread =
        flags & FLAG_PER_THREAD != 0 && family().any(|entry| is_per_thread(entry.name));
    let chosen = family()
        .filter(|entry| {
            is_per_thread(entry.name) == per_thread && entry.since <= version.cast_unsigned()
        })
        .max_by_key(|entry| entry.since);
    out.put(chosen.map_or(std::ptr::null(), |entry| entry.address)).ok_or(Error::InvalidValue)?;
    Ok(match chosen {
        Some(_) => 0,
        None if family().next().is_some() => VERSION_TOO_OLD,
        None => NO_SUCH_SYMBOL,
    })
}
