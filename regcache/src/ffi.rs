//! The C interface, as `include/memwarden_regcache.h` describes it.

use std::ffi::{c_int, c_void};

use crate::{Error, Watch};

fn set_errno(error: &Error) -> c_int {
    // SAFETY: libc returns this thread's own errno.
    unsafe { *libc::__errno_location() = error.errno() };
    error.errno()
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_watch(address: *const c_void, length: usize) -> Option<Box<Watch>> {
    Watch::new(address.cast(), length).map(Box::new).map_err(|error| set_errno(&error)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_watch_is_valid(watch: Option<&Watch>) -> bool {
    watch.is_some_and(Watch::is_valid)
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_unwatch(watch: Option<Box<Watch>>) {
    drop(watch);
}

#[unsafe(no_mangle)]
extern "C" fn memwarden_import_into_libfabric() -> c_int {
    crate::import_into_libfabric().map_or_else(|error| -set_errno(&error), |()| 0)
}
