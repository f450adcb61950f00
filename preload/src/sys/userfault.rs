//! The kernel's userfaultfd, used only to hear of changes to mappings.
//!
//! Ranges are registered for write protection and no page is ever protected, so events come and
//! page faults do not.

use core::ffi::CStr;

use super::{Errno, Fd, at, at_mut, int, syscall};

const IOC_NEW: usize = 0xaa00;
const IOC_API: usize = 0xc018_aa3f;
const IOC_REGISTER: usize = 0xc020_aa00;
const IOC_UNREGISTER: usize = 0x8010_aa01;

/// `UFFD_FEATURE_EVENT_REMAP`, `_REMOVE` and `_UNMAP`.
const EVENTS: u64 = 1 << 2 | 1 << 3 | 1 << 6;
/// From Linux 6.7. It lets file mappings be watched too.
const WP_ASYNC: u64 = 1 << 15;

/// Memory that was unmapped, moved away or discarded.
pub struct Event {
    pub address: u64,
    pub bytes: u64,
}

fn open_file(path: &CStr) -> Result<Fd, Errno> {
    let arguments = [int(libc::AT_FDCWD), at(path), int(libc::O_RDONLY | libc::O_CLOEXEC)];
    // SAFETY: the path is terminated.
    Fd::made(unsafe { syscall(libc::SYS_openat, arguments) })
}

fn read(file: Fd, bytes: &mut [u8]) -> Result<usize, Errno> {
    // SAFETY: the buffer is passed with its size.
    unsafe { syscall(libc::SYS_read, [int(file.0), at_mut(bytes), bytes.len()]) }
}

fn control(file: Fd, request: usize, mut words: [u64; 4]) -> Result<(), Errno> {
    // SAFETY: none of these requests takes more than four words.
    unsafe { syscall(libc::SYS_ioctl, [int(file.0), request, at_mut(&mut words)]) }.map(drop)
}

/// Where a seccomp filter forbids the call, the operator may have offered the device instead.
pub fn open() -> Result<Fd, Errno> {
    const USER_MODE_ONLY: usize = 1;
    const API: u64 = 0xaa;
    let flags = int(libc::O_CLOEXEC | libc::O_NONBLOCK) | USER_MODE_ONLY;
    // SAFETY: it takes a number.
    let made = unsafe { syscall(libc::SYS_userfaultfd, [flags]) }.or_else(|errno| {
        let device = open_file(c"/dev/userfaultfd").or(Err(errno))?;
        // SAFETY: it takes numbers.
        let made = unsafe { syscall(libc::SYS_ioctl, [int(device.0), IOC_NEW, flags]) };
        device.close();
        made
    });
    let file = Fd::made(made)?.moved(None)?;
    let agree = |features| control(file, IOC_API, [API, features, 0, 0]);
    file.kept_if(agree(EVENTS | WP_ASYNC).or_else(|_| agree(EVENTS)))
}

pub fn watch(file: Fd, start: u64, end: u64) -> Result<(), Errno> {
    const MODE_WP: u64 = 2;
    control(file, IOC_REGISTER, [start, end.wrapping_sub(start), MODE_WP, 0])
}

pub fn unwatch(file: Fd, start: u64, end: u64) {
    let _ = control(file, IOC_UNREGISTER, [start, end.wrapping_sub(start), 0, 0]);
}

/// Reading an event is what wakes the thread that caused it.
pub fn next_event(file: Fd) -> Option<Event> {
    const REMAP: u64 = 0x14;
    let mut message = [0_u64; 4];
    read(file, zerocopy::IntoBytes::as_mut_bytes(&mut message)).ok()?;
    let [sort, address, end, length] = message;
    Some(Event {
        address,
        bytes: if sort & 0xff == REMAP { length } else { end.wrapping_sub(address) },
    })
}

/// From the start of the first mapping that a range touches to the end of the last.
pub fn mappings_around(start: u64, end: u64) -> Result<(u64, u64), Errno> {
    let maps = open_file(c"/proc/self/maps")?;
    let (mut text, mut line, mut field) = ([0; 2048], [0_u64; 2], 0);
    let mut found = Err(libc::EFAULT);
    while let Ok(length @ 1..) = read(maps, &mut text) {
        // Each line starts `from-to `, in hexadecimal.
        for byte in text.iter().take(length) {
            match (char::from(*byte).to_digit(16), line.get_mut(field)) {
                (Some(digit), Some(number)) => *number = *number << 4 | u64::from(digit),
                _ if *byte != b'\n' => field += 1,
                _ => {
                    let [from, to] = core::mem::take(&mut line);
                    if from < end && start < to {
                        found = Ok((found.map_or(from, |(first, _)| first), to));
                    }
                    field = 0;
                }
            }
        }
    }
    maps.close();
    found
}
