//! What the process's environment says: where the monitor is, and HAMi's limits.

use core::ffi::{CStr, c_char};

use memwarden_protocol::hami::{self, Limits};
use memwarden_protocol::{DEFAULT_RUN_DIR, RUN_DIR_VARIABLE};

use crate::sys::{self, Errno, Line};

unsafe extern "C" {
    static environ: *const *const c_char;
}

fn variables() -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
    // SAFETY: libc keeps `environ` null or a null-terminated list of strings. Like `getenv`, this
    // must not race with `setenv`.
    let list = unsafe { environ };
    let length = if list.is_null() { 0 } else { usize::MAX };
    // SAFETY: see above.
    let entries = (0..length).map(move |index| unsafe { list.add(index).read() });
    entries.take_while(|entry| !entry.is_null()).filter_map(|entry| {
        // SAFETY: see above.
        let mut halves = unsafe { CStr::from_ptr(entry) }.to_bytes().splitn(2, |c| *c == b'=');
        halves.next().zip(halves.next())
    })
}

/// A variable's value, or nothing if it is unset.
pub fn variable(wanted: &str) -> &'static [u8] {
    variables().find(|(name, _)| *name == wanted.as_bytes()).map_or(b"", |(_, value)| value)
}

/// Reads HAMi's limits. If one means nothing, it says which and returns false.
pub fn read_limits(limits: &mut Limits) -> bool {
    variables().all(|(name, value)| {
        let complain = |cause: memwarden_protocol::size::SizeError| {
            Line::say(|line| {
                line.text(name)
                    .text(b"=\"")
                    .text(value)
                    .text(b"\": ")
                    .text(cause.text().as_bytes());
                line.text(b". No GPU memory is granted until it is mended.")
            });
        };
        limits.read(name, value).map_err(complain).is_ok()
    })
}

pub fn has_compute_limit() -> bool {
    variables().any(|(name, value)| hami::limits_compute(name, value))
}

/// The monitor's folder, copied because the program may change its environment later.
pub struct RunDir([u8; Self::CAPACITY]);

impl RunDir {
    /// The size of `sun_path`.
    const CAPACITY: usize = 108;

    /// The variable is not heeded in a set-user-id program, nor in a container that the node's
    /// monitor has mounted the library and its socket in.
    pub fn read(&mut self) {
        let is_in_container = || {
            sys::access(c"/.memwarden/libmemwarden.so").is_ok()
                && sys::access(c"/run/memwarden/clients/socket").is_ok()
        };
        // SAFETY: it takes a number.
        let is_setuid = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let chosen = Some(variable(RUN_DIR_VARIABLE))
            .filter(|path| !path.is_empty() && !is_setuid && !is_in_container());
        for (to, from) in self.0.iter_mut().zip(chosen.unwrap_or(DEFAULT_RUN_DIR.as_bytes())) {
            *to = *from;
        }
    }

    /// Calls `then` with the path of a file in the folder, unless that is too long for a socket.
    pub fn with<R>(&self, file: &str, then: impl FnOnce(&CStr) -> R) -> Option<R> {
        let mut path = [0; Self::CAPACITY];
        let whole = self.0.iter().take_while(|c| **c != 0).chain(b"/").chain(file.as_bytes());
        for (to, from) in path.iter_mut().zip(whole) {
            *to = *from;
        }
        let length = path.iter().position(|c| *c == 0)?;
        // SAFETY: the slice ends at its first zero.
        Some(then(unsafe { CStr::from_bytes_with_nul_unchecked(path.get(..=length)?) }))
    }

    pub fn look_for(&self, file: &str) -> Result<(), Errno> {
        self.with(file, sys::access).unwrap_or(Err(libc::ENOENT))
    }
}
