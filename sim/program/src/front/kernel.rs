//! Device nodes, served over the kernel's FUSE protocol (`linux/fuse.h`): as the files of a small
//! file system, or through CUSE as character devices.
//!
//! The protocol is spoken directly because the driver needs each ioctl's raw argument: UVM's
//! requests, and requests without direction bits, come with no data.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{fd::AsFd, unix::fs::MetadataExt},
    sync::Arc,
    thread,
    time::Duration,
};

use libc::{ENOENT, ENOSYS};
use memwarden_sim_wire::{
    Node,
    abi::{Fields, index, saturate},
};

use super::{aside::Aside, process, workers::Workers};
use crate::{
    abi::{Caller, Errno, Module},
    model::FileId,
    sys,
};

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const OPEN: u32 = 14;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const INIT: u32 = 26;
const IOCTL: u32 = 39;
const BATCH_FORGET: u32 = 42;
const CUSE_INIT: u32 = 4096;

const HEADER_BYTES: usize = 40;
const PROTOCOL: (u32, u32) = (7, 31);
const MAX_WRITE_BYTES: u32 = 32 << 10;
const ROOT_INODE: u64 = 1;
const CACHE_SECONDS: u64 = 1 << 30;

/// The ioctl by which the server asks a descriptor of its own nodes which open file it is.
const IDENTIFY: u32 = 0xe5f0;

/// One connection to the kernel.
pub struct Channel {
    pub device: File,
    /// A file system's files, in the order of their inodes. Under CUSE, the one device.
    pub nodes: Vec<Node>,
    pub module: Arc<Module>,
    pub aside: Arc<Aside>,
}

impl Channel {
    fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        loop {
            match (&self.device).read(buffer) {
                Ok(length) => return Ok(&buffer[..length]),
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | ENOENT)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn reply(&self, unique: u64, answer: Result<Vec<u8>, Errno>) {
        let errno = answer.as_ref().err().map_or(0, |errno| -errno);
        let mut message = [vec![0; 16], answer.unwrap_or_default()].concat();
        let length = saturate(message.len());
        message.put32(0, length).put32(4, errno.cast_unsigned()).put64(8, unique);
        // This fails only if the kernel has given up on the request.
        drop((&self.device).write(&message));
    }

    /// Answers CUSE's greeting, upon which the kernel makes the device. Major 0 asks for a free
    /// one.
    pub fn create_device(&self, major: u32, minor: u32) -> io::Result<()> {
        let mut buffer = vec![0; 2 * MAX_WRITE_BYTES as usize];
        let request = self.read(&mut buffer)?;
        if request.u32(4) != CUSE_INIT {
            return Err(io::Error::other("/dev/cuse sent no greeting"));
        }
        let mut answer = vec![0; 72];
        let unrestricted_ioctls = 1;
        answer.put32(0, PROTOCOL.0).put32(4, PROTOCOL.1).put32(12, unrestricted_ioctls);
        answer
            .put32(16, MAX_WRITE_BYTES)
            .put32(20, MAX_WRITE_BYTES)
            .put32(24, major)
            .put32(28, minor);
        answer.extend(format!("DEVNAME={}\0", self.nodes[0].name()).bytes());
        self.reply(request.u64(8), Ok(answer));
        Ok(())
    }

    /// Serves on a new thread until the kernel ends the connection.
    pub fn serve(self) {
        let channel = Arc::new(self);
        thread::spawn(move || {
            let (workers, mut buffer) = (Workers::default(), vec![0; 2 * MAX_WRITE_BYTES as usize]);
            while let Ok(request) = channel.read(&mut buffer) {
                let (opcode, unique) = (request.u32(4), request.u64(8));
                if opcode == IOCTL && request.u32(HEADER_BYTES + 12) != IDENTIFY {
                    let (channel, request) = (Arc::clone(&channel), request.to_vec());
                    workers.run(move || channel.reply(unique, channel.ioctl(&request)));
                } else if !matches!(opcode, FORGET | BATCH_FORGET) {
                    // Releases are done here, in order, so that whatever follows one sees it.
                    channel.reply(unique, channel.answer(request));
                }
            }
        });
    }

    fn answer(&self, request: &[u8]) -> Result<Vec<u8>, Errno> {
        let (inode, body) = (request.u64(16), &request[HEADER_BYTES..]);
        let mut out = [0; 128];
        let length = match request.u32(4) {
            INIT => {
                // A release is a background request, and must never be held back.
                out.put32(0, PROTOCOL.0)
                    .put32(4, PROTOCOL.1)
                    .put32(16, u32::MAX)
                    .put32(20, MAX_WRITE_BYTES);
                64
            }
            LOOKUP => {
                let named = |node: &Node| body.strip_suffix(&[0]) == Some(node.name().as_bytes());
                let inode =
                    ROOT_INODE + 1 + self.nodes.iter().position(named).ok_or(ENOENT)? as u64;
                out.put64(0, inode).put64(16, CACHE_SECONDS).put64(24, CACHE_SECONDS);
                put_attributes(&mut out[40..], inode);
                128
            }
            GETATTR => {
                put_attributes(&mut out.put64(0, CACHE_SECONDS)[16..], inode);
                104
            }
            STATFS => {
                out.put32(40, 4096).put32(44, 255);
                80
            }
            OPEN => {
                // CUSE names no inode, and so gets the first node.
                let node =
                    self.nodes.get(index(inode.saturating_sub(ROOT_INODE + 1))).ok_or(ENOENT)?;
                let opener = process::thread_group(request.u32(32));
                out.put32(0, self.module.driver().open(*node, opener));
                16
            }
            RELEASE => {
                self.module.driver().release(body.u32(0));
                0
            }
            IOCTL => {
                out.put32(0, body.u32(0));
                16
            }
            _ => return Err(ENOSYS),
        };
        Ok(out[..length].to_vec())
    }

    fn ioctl(&self, request: &[u8]) -> Result<Vec<u8>, Errno> {
        let (thread, body) = (request.u32(32), &request[HEADER_BYTES..]);
        let mut caller =
            Thread { id: thread, pid: process::thread_group(thread), aside: &self.aside };
        self.module.ioctl(&mut caller, body.u32(0), body.u32(12), body.u64(16))?;
        // The results are already in the caller's memory, so the kernel has nothing to copy.
        Ok(vec![0; 16])
    }
}

/// Fills a `fuse_attr`.
fn put_attributes(out: &mut [u8], inode: u64) {
    let mode = if inode == ROOT_INODE { libc::S_IFDIR | 0o755 } else { libc::S_IFREG | 0o666 };
    out.put64(0, inode).put32(60, mode).put32(64, 1);
}

/// A thread that waits in an ioctl.
struct Thread<'a> {
    id: u32,
    pid: u32,
    aside: &'a Aside,
}

impl Caller for Thread<'_> {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        sys::read_memory(self.id, address, length).ok()
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        sys::write_memory(self.id, address, bytes).ok()
    }

    fn control_file(&self, fd: u32) -> Option<FileId> {
        let pid = self.pid;
        self.aside.run(move || {
            let file = File::from(sys::borrow_descriptor(pid, fd).ok()?);
            let (theirs, ours) = (file.metadata().ok()?, fs::metadata("/dev/nvidiactl").ok()?);
            let same = match ours.rdev() {
                0 => (theirs.dev(), theirs.ino()) == (ours.dev(), ours.ino()),
                number => theirs.rdev() == number,
            };
            same.then(|| sys::bare_ioctl(file.as_fd(), IDENTIFY).ok())?
        })
    }

    fn cgroups(&self) -> Vec<u64> {
        process::cgroups(self.pid)
    }

    fn pause(&self, time: Duration) {
        thread::sleep(time);
    }
}
