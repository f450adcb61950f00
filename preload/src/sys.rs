//! System calls, made directly. They leave `errno` alone, are not cancellation points, pass by
//! other preloads, and need no symbol that an old libc lacks.

use core::ffi::{CStr, c_int, c_long};
use core::mem::zeroed;
use core::ptr::NonNull;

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

/// Writes one line to standard error, without raising SIGPIPE if nobody reads it.
pub fn say(parts: &[&[u8]]) {
    const SET_BYTES: usize = 8;
    let mut line = [0; 512];
    let text = b"memwarden: ".iter().chain(parts.iter().copied().flatten()).take(511).chain(b"\n");
    let length = line.iter_mut().zip(text).map(|(to, from)| *to = *from).count();
    let (pipe, mut blocked, mut pending) = (1_u64 << (libc::SIGPIPE - 1), 0_u64, 0_u64);
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: each pointer is to a local of the size that the call expects.
    unsafe {
        let mask = libc::SYS_rt_sigprocmask;
        let _ = syscall(mask, [int(libc::SIG_BLOCK), at(&pipe), at_mut(&mut blocked), SET_BYTES]);
        let _ = syscall(libc::SYS_rt_sigpending, [at_mut(&mut pending), SET_BYTES]);
        if syscall(libc::SYS_write, [2, at(&line), length]) == Err(libc::EPIPE)
            && pending & pipe == 0
        {
            let _ = syscall(libc::SYS_rt_sigtimedwait, [at(&pipe), 0, at(&at_once), SET_BYTES]);
        }
        let _ = syscall(mask, [int(libc::SIG_SETMASK), at(&blocked), 0, SET_BYTES]);
    }
}

/// A descriptor's number. It owns nothing: the program may close it or reuse it at any time.
#[derive(Clone, Copy)]
pub struct Fd(pub c_int);

impl Fd {
    fn made(result: Result<usize, Errno>) -> Option<Self> {
        c_int::try_from(result.ok()?).ok().map(Self)
    }

    /// A memfd whose size can never change, so that the monitor can map it without fear.
    pub fn sealed(name: &CStr, bytes: usize) -> Option<Self> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        let flags = (libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING) as usize;
        let seals = libc::F_SEAL_SHRINK | libc::F_SEAL_GROW | libc::F_SEAL_SEAL;
        // SAFETY: `limit` is writable, the name is terminated, and the rest are numbers.
        unsafe {
            // Growing a file past this limit would raise SIGXFSZ.
            syscall(libc::SYS_getrlimit, [libc::RLIMIT_FSIZE as usize, at_mut(&mut limit)]).ok()?;
            if limit.rlim_cur < bytes as u64 {
                return None;
            }
            let file = Self::made(syscall(libc::SYS_memfd_create, [at(name), flags]))?;
            let sealed = syscall(libc::SYS_ftruncate, [int(file.0), bytes]).and_then(|_| {
                syscall(libc::SYS_fcntl, [int(file.0), int(libc::F_ADD_SEALS), int(seals)])
            });
            file.unless(sealed.is_err())
        }
    }

    /// A connected socket that never blocks.
    pub fn connect(path: &CStr) -> Option<Self> {
        // SAFETY: zeros are a valid address.
        let mut address: libc::sockaddr_un = unsafe { zeroed() };
        address.sun_family = libc::sa_family_t::try_from(libc::AF_UNIX).ok()?;
        for (to, from) in address.sun_path.iter_mut().zip(path.to_bytes()) {
            *to = from.cast_signed();
        }
        let kind = libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        // SAFETY: the address is passed with its size.
        unsafe {
            let socket = Self::made(syscall(libc::SYS_socket, [int(libc::AF_UNIX), int(kind)]))?;
            let arguments = [int(socket.0), at(&address), size_of_val(&address)];
            socket.unless(syscall(libc::SYS_connect, arguments).is_err())
        }
    }

    fn unless(self, failed: bool) -> Option<Self> {
        if failed {
            self.close();
        }
        (!failed).then_some(self)
    }

    pub fn close(self) {
        // SAFETY: it takes a number.
        let _ = unsafe { syscall(libc::SYS_close, [int(self.0)]) };
    }

    /// Moves the file onto `target`, or else above the numbers that the program expects to get
    /// next. Staying under 64 spares a threaded program the wait for a larger table.
    pub fn moved(self, target: Option<Self>) -> Option<Self> {
        let from = int(self.0);
        // SAFETY: they take numbers, and `target` is one of ours.
        let result = unsafe {
            let above = |floor| syscall(libc::SYS_fcntl, [from, int(libc::F_DUPFD_CLOEXEC), floor]);
            match target {
                Some(target) => {
                    syscall(libc::SYS_dup3, [from, int(target.0), int(libc::O_CLOEXEC)])
                }
                None => above(56).or_else(|_| above(3)),
            }
        };
        self.close();
        Self::made(result)
    }

    /// Tells this file from any other that the number may come to name.
    pub fn identity(self) -> Option<u64> {
        // SAFETY: zeros are a valid `stat`, which has the kernel's layout on x86-64.
        let mut status: libc::stat = unsafe { zeroed() };
        // SAFETY: `status` is writable.
        unsafe { syscall(libc::SYS_fstat, [int(self.0), at_mut(&mut status)]) }.ok()?;
        Some(status.st_dev.rotate_right(20) ^ status.st_ino)
    }

    pub fn send(self, packet: &[u8], passed: Option<Self>) -> Result<(), Errno> {
        #[repr(C)]
        struct Rights(libc::cmsghdr, c_int);
        let mut part =
            libc::iovec { iov_base: packet.as_ptr().cast_mut().cast(), iov_len: packet.len() };
        // SAFETY: zeros are valid for both.
        let (mut message, mut rights): (libc::msghdr, Rights) = unsafe { zeroed() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
        if let Some(passed) = passed {
            rights.0.cmsg_len = size_of::<libc::cmsghdr>() + size_of::<c_int>();
            (rights.0.cmsg_level, rights.0.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            rights.1 = passed.0;
            (message.msg_control, message.msg_controllen) =
                ((&raw mut rights).cast(), size_of::<Rights>());
        }
        let flags = int(libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT);
        // SAFETY: the message points to locals that outlive the call.
        unsafe { syscall(libc::SYS_sendmsg, [int(self.0), at(&message), flags]) }.map(drop)
    }

    pub fn receive(self, packet: &mut [u8]) -> Result<usize, Errno> {
        let arguments = [int(self.0), at_mut(packet), packet.len(), int(libc::MSG_DONTWAIT)];
        // SAFETY: the buffer is passed with its size.
        unsafe { syscall(libc::SYS_recvfrom, arguments) }
    }

    /// Returns at one of `events`, at a signal, or after `ms`.
    pub fn wait(self, events: i16, ms: i64) {
        let mut watch = libc::pollfd { fd: self.0, events, revents: 0 };
        // SAFETY: there is one entry.
        let _ = unsafe {
            syscall(libc::SYS_poll, [at_mut(&mut watch), 1, usize::try_from(ms).unwrap_or(0)])
        };
    }
}

/// An array in a mapping of its own, which stands in for the heap.
pub struct Mapped<T> {
    start: Option<NonNull<T>>,
    length: usize,
}

// SAFETY: it owns its elements.
unsafe impl<T: Send> Send for Mapped<T> {}

impl<T: zerocopy::FromZeros> Mapped<T> {
    pub fn zeroed(length: usize) -> Option<Self> {
        let bytes = length.checked_mul(size_of::<T>())?;
        let start = map(bytes, None)?;
        on_fork(start, bytes, OnFork::Nothing);
        Some(Self { start: Some(start.cast()), length })
    }
}

impl<T> core::ops::Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping holds `length` initialised elements.
        self.start.map_or(&[], |start| unsafe {
            core::slice::from_raw_parts(start.as_ptr(), self.length)
        })
    }
}

impl<T> core::ops::DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and `self` is borrowed uniquely.
        self.start.map_or(&mut [], |start| unsafe {
            core::slice::from_raw_parts_mut(start.as_ptr(), self.length)
        })
    }
}

impl<T> Default for Mapped<T> {
    fn default() -> Self {
        Self { start: None, length: 0 }
    }
}

impl<T> Drop for Mapped<T> {
    fn drop(&mut self) {
        if let Some(start) = self.start {
            // SAFETY: no borrow outlives `self`.
            unsafe { unmap(start.cast(), self.length * size_of::<T>()) };
        }
    }
}
