//! Safe wrappers for the system calls that the standard library lacks.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    ptr,
};

use memwarden_sim_wire::abi::{index, saturate};

fn check(result: impl TryInto<u32>) -> io::Result<u32> {
    result.try_into().map_err(|_| io::Error::last_os_error())
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub fn unshare(flags: i32) -> io::Result<()> {
    // SAFETY: no memory is passed. `Aside` keeps descriptors from crossing into an unshared table.
    check(unsafe { libc::unshare(flags) }).map(drop)
}

pub fn mount(
    source: impl AsRef<Path>,
    target: &Path,
    kind: &str,
    flags: u64,
    data: &str,
) -> io::Result<()> {
    let (source, target) = (c_path(source.as_ref())?, c_path(target)?);
    let (kind, data) = (CString::new(kind)?, CString::new(data)?);
    // SAFETY: all four pointers are C strings that outlive the call.
    check(unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), kind.as_ptr(), flags, data.as_ptr().cast())
    })
    .map(drop)
}

pub fn detach(target: &Path) -> io::Result<()> {
    let target = c_path(target)?;
    // SAFETY: the pointer is a C string.
    check(unsafe { libc::umount2(target.as_ptr(), libc::MNT_DETACH) }).map(drop)
}

pub fn mknod(path: &Path, mode: u32, device: u64) -> io::Result<()> {
    let path = c_path(path)?;
    // SAFETY: the pointer is a C string.
    check(unsafe { libc::mknod(path.as_ptr(), mode, device) }).map(drop)
}

pub fn effective_uid() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::geteuid() }
}

pub fn effective_gid() -> u32 {
    // SAFETY: it takes nothing and cannot fail.
    unsafe { libc::getegid() }
}

/// Raises the limit on descriptors as far as it goes: over the socket, each open file takes one.
pub fn allow_many_descriptors() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls get a valid `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

/// The pid and the uid at the other end of a unix socket.
pub fn peer(socket: BorrowedFd) -> io::Result<(u32, u32)> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (fd, mut length) = (socket.as_raw_fd(), saturate(size_of_val(&peer)));
    // SAFETY: `length` is the size of `peer`.
    check(unsafe {
        libc::getsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &raw mut length,
        )
    })?;
    Ok((peer.pid.cast_unsigned(), peer.uid))
}

fn span(address: u64, length: usize) -> libc::iovec {
    libc::iovec { iov_base: ptr::without_provenance_mut(index(address)), iov_len: length }
}

fn whole(moved: isize, length: usize) -> io::Result<()> {
    (check(moved)? as usize == length)
        .then_some(())
        .ok_or(io::Error::from_raw_os_error(libc::EFAULT))
}

pub fn read_memory(thread: u32, address: u64, length: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0u8; length];
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: length };
    let remote = span(address, length);
    // SAFETY: `local` is the vector's own memory, and the kernel checks `remote`.
    let moved = unsafe {
        libc::process_vm_readv(thread.cast_signed(), &raw const local, 1, &raw const remote, 1, 0)
    };
    whole(moved, length).map(|()| bytes)
}

/// Writes into another process.
pub fn write_memory(thread: u32, address: u64, bytes: &[u8]) -> io::Result<()> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let remote = span(address, bytes.len());
    // SAFETY: `local` is only read. The thread is a client's, so no memory of ours is written.
    let moved = unsafe {
        libc::process_vm_writev(thread.cast_signed(), &raw const local, 1, &raw const remote, 1, 0)
    };
    whole(moved, bytes.len())
}

/// A copy of a process's descriptor.
pub fn borrow_descriptor(pid: u32, fd: u32) -> io::Result<OwnedFd> {
    // SAFETY: neither call takes memory, and each gives a new descriptor that nothing else owns.
    unsafe {
        let process =
            OwnedFd::from_raw_fd(check(libc::syscall(libc::SYS_pidfd_open, pid, 0))?.cast_signed());
        let copy = check(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), fd, 0))?;
        Ok(OwnedFd::from_raw_fd(copy.cast_signed()))
    }
}

/// An ioctl without an argument.
pub fn bare_ioctl(fd: BorrowedFd, request: u32) -> io::Result<u32> {
    // SAFETY: the argument is null, so no memory of ours can be written.
    check(unsafe { libc::ioctl(fd.as_raw_fd(), request.into(), 0usize) })
}

/// Tells which of many sockets have lost their peer.
pub struct Hangups(OwnedFd);

impl Hangups {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call gives a new descriptor that nothing else owns.
        Ok(Self(unsafe {
            OwnedFd::from_raw_fd(check(libc::epoll_create1(libc::EPOLL_CLOEXEC))?.cast_signed())
        }))
    }

    pub fn watch(&self, socket: BorrowedFd, id: u32) -> io::Result<()> {
        let events = (libc::EPOLLHUP | libc::EPOLLONESHOT).cast_unsigned();
        let mut event = libc::epoll_event { events, u64: id.into() };
        // SAFETY: `event` is valid for the call.
        check(unsafe {
            libc::epoll_ctl(
                self.0.as_raw_fd(),
                libc::EPOLL_CTL_ADD,
                socket.as_raw_fd(),
                &raw mut event,
            )
        })
        .map(drop)
    }

    /// The id of a socket that has hung up, once for each. It does not wait.
    pub fn next(&self) -> Option<u32> {
        let mut event = libc::epoll_event { events: 0, u64: 0 };
        // SAFETY: there is room for the one event asked for.
        let ready = unsafe { libc::epoll_wait(self.0.as_raw_fd(), &raw mut event, 1, 0) };
        (ready == 1).then(|| saturate(event.u64))
    }
}
