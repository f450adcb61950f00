//! The descriptors of the page and the socket.

use core::ffi::{CStr, c_int};
use core::mem::zeroed;

use super::{Errno, at, at_mut, int, syscall};

/// A wait with no bound: the kernel reads it as -1.
pub const FOR_EVER: i64 = u32::MAX as i64;

/// A descriptor's number. It owns nothing: the program may close it or reuse it at any time.
#[derive(Clone, Copy)]
pub struct Fd(pub c_int);

impl Fd {
    pub(super) fn made(result: Result<usize, Errno>) -> Result<Self, Errno> {
        c_int::try_from(result?).map(Self).or(Err(libc::EBADF))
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
            let file = Self::made(syscall(libc::SYS_memfd_create, [at(name), flags])).ok()?;
            let sealed = syscall(libc::SYS_ftruncate, [int(file.0), bytes]).and_then(|_| {
                syscall(libc::SYS_fcntl, [int(file.0), int(libc::F_ADD_SEALS), int(seals)])
            });
            file.kept_if(sealed).ok()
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
            let socket =
                Self::made(syscall(libc::SYS_socket, [int(libc::AF_UNIX), int(kind)])).ok()?;
            let arguments = [int(socket.0), at(&address), size_of_val(&address)];
            socket.kept_if(syscall(libc::SYS_connect, arguments)).ok()
        }
    }

    /// Closes it if a step in its making has failed.
    pub fn kept_if<T>(self, step: Result<T, Errno>) -> Result<Self, Errno> {
        step.map(|_| self).inspect_err(|_| self.close())
    }

    pub fn close(self) {
        // SAFETY: it takes a number.
        let _ = unsafe { syscall(libc::SYS_close, [int(self.0)]) };
    }

    /// Moves the file onto `target`, or else above the numbers that the program expects to get
    /// next. Staying under 64 spares a threaded program the wait for a larger table.
    pub fn moved(self, target: Option<Self>) -> Result<Self, Errno> {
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
