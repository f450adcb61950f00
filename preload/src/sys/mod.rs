//! System calls, made directly. They leave `errno` alone, are not cancellation points, pass by
//! other preloads, and need no symbol that an old libc lacks.

mod fd;
mod mapped;
pub mod userfault;

use core::ffi::{CStr, c_int, c_long};
use core::ptr::NonNull;

pub use fd::{FOR_EVER, Fd};
pub use mapped::Mapped;

/// An `errno` value.
pub type Errno = c_int;

/// # Safety
/// The arguments must be valid for that system call.
unsafe fn syscall<const N: usize>(number: c_long, given: [usize; N]) -> Result<usize, Errno> {
    let argument = |index| given.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: the kernel changes only these registers, and the caller vouches for the rest.
    unsafe {
        core::arch::asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    usize::try_from(result).map_err(|_| Errno::try_from(result.wrapping_neg()).unwrap_or(0))
}

const fn int(value: c_int) -> usize {
    value.cast_unsigned() as usize
}

fn at<T: ?Sized>(value: &T) -> usize {
    core::ptr::from_ref(value).cast::<u8>().expose_provenance()
}

fn at_mut<T: ?Sized>(value: &mut T) -> usize {
    core::ptr::from_mut(value).cast::<u8>().expose_provenance()
}

/// Zeroed memory, or the start of `file`.
pub fn map(bytes: usize, file: Option<Fd>) -> Option<NonNull<u8>> {
    let (flags, fd) = match file {
        Some(file) => (libc::MAP_SHARED, file.0),
        None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1),
    };
    let protection = int(libc::PROT_READ | libc::PROT_WRITE);
    // SAFETY: the kernel chooses the address.
    let address = unsafe { syscall(libc::SYS_mmap, [0, bytes, protection, int(flags), int(fd)]) };
    NonNull::new(core::ptr::with_exposed_provenance_mut(address.ok()?))
}

/// # Safety
/// Nothing may use the mapping afterwards.
pub unsafe fn unmap(address: NonNull<u8>, bytes: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { syscall(libc::SYS_munmap, [address.addr().get(), bytes]) };
}

/// What a fork child gets of a mapping.
#[derive(Clone, Copy)]
#[repr(i32)]
pub enum OnFork {
    Nothing = libc::MADV_DONTFORK,
    Zeros = libc::MADV_WIPEONFORK,
}

pub fn on_fork(address: NonNull<u8>, bytes: usize, fate: OnFork) -> bool {
    // SAFETY: neither advice changes this process's memory.
    unsafe { syscall(libc::SYS_madvise, [address.addr().get(), bytes, int(fate as c_int)]) }.is_ok()
}

pub fn pid() -> usize {
    // SAFETY: it takes no arguments.
    unsafe { syscall(libc::SYS_getpid, []) }.unwrap_or(0)
}

/// A number that no other live thread has.
pub fn thread() -> u64 {
    let pointer: u64;
    // SAFETY: on x86-64 the thread control block starts with its own address.
    unsafe { core::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly)) };
    pointer
}

pub fn now_ms() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    let _ = unsafe {
        syscall(libc::SYS_clock_gettime, [int(libc::CLOCK_MONOTONIC), at_mut(&mut time)])
    };
    time.tv_sec * 1000 + time.tv_nsec / 1_000_000
}

pub fn sleep_ms(ms: i64) {
    Fd(-1).wait(0, ms);
}

/// Waits while `word` holds `value`, or wakes `value` waiters.
pub fn futex(word: &core::sync::atomic::AtomicU32, operation: c_int, value: usize) {
    // SAFETY: `word` is valid, and there is no timeout.
    let _ = unsafe {
        syscall(libc::SYS_futex, [at(word), int(operation | libc::FUTEX_PRIVATE_FLAG), value])
    };
}

pub fn access(path: &CStr) -> Result<(), Errno> {
    // SAFETY: the path is terminated.
    unsafe { syscall(libc::SYS_access, [at(path), int(libc::F_OK)]) }.map(drop)
}

/// A number that changes with a file's modification time.
pub fn modified(path: &CStr) -> Option<i64> {
    // SAFETY: zeros are a valid `stat`, which has the kernel's layout on x86-64.
    let mut status: libc::stat = unsafe { core::mem::zeroed() };
    // SAFETY: the path is terminated, and `status` is writable.
    unsafe { syscall(libc::SYS_stat, [at(path), at_mut(&mut status)]) }.ok()?;
    Some(status.st_mtime ^ status.st_mtime_nsec)
}

pub fn name_thread(name: &CStr) {
    // SAFETY: the name is terminated.
    let _ = unsafe { syscall(libc::SYS_prctl, [int(libc::PR_SET_NAME), at(name)]) };
}

const SIGNAL_SET_BYTES: usize = 8;

/// Changes the thread's mask of signals, and returns the old one.
pub fn mask_signals(how: c_int, signals: u64) -> u64 {
    let mut old = 0_u64;
    let arguments = [int(how), at(&signals), at_mut(&mut old), SIGNAL_SET_BYTES];
    // SAFETY: both sets are locals of that size.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// A line for standard error. What does not fit is cut off.
pub struct Line {
    text: [u8; 512],
    length: usize,
}

impl Line {
    pub fn say(write: impl FnOnce(&mut Self) -> &mut Self) {
        write(Self { text: [b'\n'; _], length: 0 }.text(b"memwarden: ")).send();
    }

    #[inline(never)]
    pub fn text(&mut self, text: &[u8]) -> &mut Self {
        for byte in text {
            if let Some(place) = self.text[..511].get_mut(self.length) {
                *place = *byte;
                self.length += 1;
            }
        }
        self
    }

    pub fn number(&mut self, number: u64) -> &mut Self {
        if number >= 10 {
            self.number(number / 10);
        }
        self.text(&[b'0' + (number % 10) as u8])
    }

    /// Raises no SIGPIPE if nobody reads it.
    fn send(&self) {
        let (pipe, mut pending) = (1_u64 << (libc::SIGPIPE - 1), 0_u64);
        let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        let mask = mask_signals(libc::SIG_BLOCK, pipe);
        // SAFETY: each pointer is to a local of the size that the call expects.
        unsafe {
            let _ = syscall(libc::SYS_rt_sigpending, [at_mut(&mut pending), SIGNAL_SET_BYTES]);
            if syscall(libc::SYS_write, [2, at(&self.text), self.length + 1]) == Err(libc::EPIPE)
                && pending & pipe == 0
            {
                let arguments = [at(&pipe), 0, at(&at_once), SIGNAL_SET_BYTES];
                let _ = syscall(libc::SYS_rt_sigtimedwait, arguments);
            }
        }
        mask_signals(libc::SIG_SETMASK, mask);
    }
}
