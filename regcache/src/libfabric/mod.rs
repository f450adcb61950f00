//! Offers the watches to libfabric as its imported memory monitor.
//!
//! The layouts are those of `rdma/fabric.h` and `rdma/fi_ext.h`, which libfabric keeps stable. It is
//! found at run time, so nothing of it is needed to build or to use the rest.

mod subscriptions;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{io, ptr};

use self::subscriptions::Subscriptions;
use crate::{Error, process};

const FI_VERSION_1_13: u32 = 1 << 16 | 0xd;
const FI_CLASS_MEM_MONITOR: usize = 23;

type FiOpen = unsafe extern "C" fn(
    version: u32,
    name: *const c_char,
    attributes: *mut c_void,
    attributes_length: usize,
    flags: u64,
    opened: *mut *mut Fid,
    context: *mut c_void,
) -> c_int;

#[repr(C)]
struct Fid {
    class: usize,
    context: *mut c_void,
    operations: *const FidOperations,
}

/// The start of `struct fi_ops`.
#[repr(C)]
struct FidOperations {
    size: usize,
    close: unsafe extern "C" fn(*mut Fid) -> c_int,
    bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
}

/// `struct fid_mem_monitor`, and then our own state.
#[repr(C)]
struct Import {
    fid: Fid,
    ours: &'static MonitorOperations,
    theirs: *const NotifyOperations,
    subscriptions: Subscriptions,
}

#[repr(C)]
struct MonitorOperations {
    size: usize,
    start: extern "C" fn(&Import) -> c_int,
    stop: extern "C" fn(&Import),
    subscribe: extern "C" fn(&Import, usize, usize) -> c_int,
    unsubscribe: extern "C" fn(&Import, usize, usize),
    valid: extern "C" fn(&Import, usize, usize) -> bool,
}

#[repr(C)]
struct NotifyOperations {
    size: usize,
    notify: unsafe extern "C" fn(&Import, usize, usize),
}

// SAFETY: libfabric writes the pointers only during the import, and what they point to is static.
unsafe impl Sync for Import {}

static OPERATIONS: MonitorOperations = MonitorOperations {
    size: size_of::<MonitorOperations>(),
    start,
    stop,
    subscribe,
    unsubscribe,
    valid,
};

/// libfabric calls it when its first cache opens. If it fails, that domain does not cache.
extern "C" fn start(import: &Import) -> c_int {
    // SAFETY: an import that libfabric has taken is never freed.
    let import: &'static Import = unsafe { &*ptr::from_ref(import) };
    // SAFETY: libfabric has filled `theirs` in, and this runs on a thread that holds no lock.
    let purge = |(address, length)| unsafe { ((*import.theirs).notify)(import, address, length) };
    import.subscriptions.start(purge).map_or_else(|error| -error.errno(), |()| 0)
}

extern "C" fn stop(import: &Import) {
    import.subscriptions.clear();
}

extern "C" fn subscribe(import: &Import, address: usize, length: usize) -> c_int {
    import.subscriptions.add((address, length)).map_or_else(|errno| -errno, |()| 0)
}

extern "C" fn unsubscribe(import: &Import, address: usize, length: usize) {
    import.subscriptions.remove((address, length));
}

extern "C" fn valid(import: &Import, address: usize, length: usize) -> bool {
    import.subscriptions.is_valid((address, length))
}

/// A function of the libfabric that the program uses, or else of the system's, which stays loaded.
///
/// # Safety
/// `F` is that function's pointer type.
unsafe fn find<F>(name: &CStr) -> Result<F, Error> {
    // SAFETY: the names end in NUL, and the type is the caller's promise.
    unsafe {
        let mut symbol = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if symbol.is_null()
            && let Some(library) =
                libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY).as_mut()
        {
            symbol = libc::dlsym(library, name.as_ptr());
        }
        if symbol.is_null() {
            Err(Error::NoLibfabric)
        } else {
            Ok(std::mem::transmute_copy(&symbol))
        }
    }
}

/// libfabric reads `FI_MR_CACHE_MONITOR` as it initialises, and the monitor named there would
/// silently replace an earlier import. Listing its parameters makes it initialise now.
fn get_past_the_environment() -> Result<(), Error> {
    type FiGetparams = unsafe extern "C" fn(*mut *mut c_void, *mut c_int) -> c_int;
    type FiFreeparams = unsafe extern "C" fn(*mut c_void);
    if std::env::var_os("FI_MR_CACHE_MONITOR").is_some_and(|name| name != "disabled") {
        let (mut list, mut count) = (ptr::null_mut(), 0);
        // SAFETY: these are the functions' types, and the second frees what the first gave.
        unsafe {
            let get = find::<FiGetparams>(c"fi_getparams")?;
            check("fi_getparams", get(&raw mut list, &raw mut count))?;
            find::<FiFreeparams>(c"fi_freeparams")?(list);
        }
    }
    Ok(())
}

fn check(call: &'static str, result: c_int) -> Result<(), Error> {
    if result == 0 { Ok(()) } else { Err(Error::of(call)(io::Error::from_raw_os_error(-result))) }
}

/// Becomes the memory monitor of libfabric 1.13 or later. Call it before opening a domain.
///
/// libfabric takes one import, and answers `EBUSY` to a second. After an error it is as it was.
pub fn import_into_libfabric() -> Result<(), Error> {
    // SAFETY: it has this type in every version.
    let fi_open = unsafe { find::<FiOpen>(c"fi_open") }?;
    let subscriptions = Subscriptions::new(process::monitor()?);
    get_past_the_environment()?;
    let (mut cache, none) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the name ends in NUL, and `mr_cache` takes no attributes.
    let opened =
        unsafe { fi_open(FI_VERSION_1_13, c"mr_cache".as_ptr(), none, 0, 0, &raw mut cache, none) };
    check("fi_open", opened)?;
    let fid = Fid { class: FI_CLASS_MEM_MONITOR, context: none, operations: ptr::null() };
    let import = Import { fid, ours: &OPERATIONS, theirs: ptr::null(), subscriptions };
    let import = Box::into_raw(Box::new(import));
    // SAFETY: `cache` is open, and libfabric keeps no pointer to an import that it refuses.
    unsafe {
        let operations = &*(*cache).operations;
        check("fi_import_fid", (operations.bind)(cache, import.cast(), 0)).inspect_err(|_| {
            drop(Box::from_raw(import));
            (operations.close)(cache);
        })
    }
}
