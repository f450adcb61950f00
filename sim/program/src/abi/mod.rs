//! The driver's ioctls: turns their bytes into calls on the model, and the results into bytes.
//!
//! All I/O goes through [`Caller`], and never while the model is locked: a caller whose memory is
//! slow to read holds up no one else.

#![forbid(unsafe_code)]

mod allocate;
mod controls;
#[cfg(test)]
mod tests;
mod unified;

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use libc::{EFAULT, EINVAL};
use memwarden_sim_wire::{
    Node, Object,
    abi::{Branch, Fields, class, escape, pci_bus},
};

use crate::model::{Actor, Card, Driver, FileId, Placement, Status};

pub type Errno = i32;

const MAX_IOCTL_BYTES: u32 = 16384;
const CARD_INFO_BYTES: usize = 72;

/// The process behind an ioctl.
pub trait Caller {
    /// Its thread group.
    fn pid(&self) -> u32;
    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>>;
    fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()>;
    /// The open control file behind one of its descriptors.
    fn control_file(&self, fd: u32) -> Option<FileId>;
    /// The ids of its cgroup and that cgroup's ancestors.
    fn cgroups(&self) -> Vec<u64>;
    fn pause(&self, time: Duration);
}

/// What the command line chose.
pub struct Settings {
    pub cards: Vec<Card>,
    pub version: String,
    pub context_bytes: u64,
    /// Added to each allocation of video memory.
    pub delay: Duration,
    /// Whether the driver has cgroup limits of its own.
    pub has_limits: bool,
}

/// The simulated kernel module.
pub struct Module {
    pub settings: Settings,
    branch: Branch,
    driver: Mutex<Driver>,
}

/// One ioctl in progress.
struct Call<'a> {
    module: &'a Module,
    caller: &'a mut dyn Caller,
    actor: Actor,
}

impl Module {
    pub fn new(settings: Settings) -> Self {
        let driver = Mutex::new(Driver::new(&settings.cards));
        Self { branch: Branch::of(&settings.version), settings, driver }
    }

    pub fn driver(&self) -> MutexGuard<'_, Driver> {
        self.driver.lock().expect("the driver model panicked")
    }

    pub fn ioctl(
        &self,
        caller: &mut dyn Caller,
        file: FileId,
        request: u32,
        mut argument: u64,
    ) -> Result<(), Errno> {
        let node = self.driver().node(file).ok_or(libc::EBADF)?;
        let mut call = Call { module: self, actor: Actor { file, pid: caller.pid() }, caller };
        if node == (Node::Uvm {}) {
            return call.unified(request, argument);
        }
        // The direction and the type of the request are ignored, as in NVIDIA's driver.
        let (mut number, mut size) = (request & 0xff, (request >> 16) & 0x3fff);
        if number == escape::XFER_CMD {
            if size != 16 {
                return Err(EINVAL);
            }
            let wrapper = call.caller.read(argument, 16).ok_or(EFAULT)?;
            (number, size, argument) = (wrapper.u32(0), wrapper.u32(4), wrapper.u64(8));
            if size > MAX_IOCTL_BYTES {
                return Err(EINVAL);
            }
        }
        let mut data = call.caller.read(argument, size as usize).ok_or(EFAULT)?;
        call.escape(node, number, &mut data)?;
        call.caller.write(argument, &data).ok_or(EFAULT)
    }
}

/// The client, parent and new handle that most parameter structs begin with.
fn placement(data: &[u8]) -> Placement {
    Placement { client: data.u32(0), parent: data.u32(4), handle: data.u32(8) }
}

/// The object whose handle is at `at`, in the client that the struct begins with.
fn object_at(data: &[u8], at: usize) -> Object {
    Object { client: data.u32(0), handle: data.u32(at) }
}

impl Call<'_> {
    fn driver(&self) -> MutexGuard<'_, Driver> {
        self.module.driver()
    }

    fn escape(&mut self, node: Node, number: u32, data: &mut [u8]) -> Result<(), Errno> {
        let control = node == Node::Control {};
        let is_event = |data: &[u8]| matches!(data.u32(12), 0x5 | 0x78 | class::EVENT | 0x7e);
        let (status_at, result) = match (number, data.len()) {
            (escape::ALLOC, 32) if control || is_event(data) => (28, self.alloc(data)),
            (escape::ALLOC, 48) if control || is_event(data) => (40, self.alloc(data)),
            (escape::ALLOC_OBJECT, 20) if control => (16, self.alloc_object(data)),
            (escape::ALLOC_MEMORY, 56) if !control => (40, self.alloc_memory(data)),
            (escape::VID_HEAP_CONTROL, 184) if control => (20, self.heap(data)),
            (escape::CONTROL, 32) if control => (28, self.control(data)),
            (escape::FREE, 16) if control => {
                (12, self.driver().free(self.actor, object_at(data, 8)))
            }
            (escape::SHARE, 24) if control => {
                (20, self.driver().share(self.actor, object_at(data, 4)))
            }
            (escape::DUP_OBJECT, 28) if control => (24, self.duplicate(data)),
            (escape::CARD_INFO, _) if control => return self.card_info(data),
            (escape::CHECK_VERSION_STR, 72) if control => {
                let version = self.module.settings.version.as_bytes();
                data.put32(4, 1).put(8, &[0; 64]).put(8, &version[..version.len().min(63)]);
                return Ok(());
            }
            (escape::REGISTER_FD, 4) => {
                let target = self.caller.control_file(data.u32(0)).ok_or(EINVAL)?;
                return self.driver().register(self.actor.file, target).map_err(|_| EINVAL);
            }
            _ => return Err(EINVAL),
        };
        data.put32(status_at, result.err().unwrap_or(0));
        Ok(())
    }

    fn duplicate(&self, data: &mut [u8]) -> Result<(), Status> {
        let source = Object { client: data.u32(12), handle: data.u32(16) };
        let handle = self.driver().duplicate(self.actor, placement(data), source)?;
        data.put32(8, handle);
        Ok(())
    }

    fn card_info(&self, data: &mut [u8]) -> Result<(), Errno> {
        let cards = &self.module.settings.cards;
        if data.len() < cards.len() * CARD_INFO_BYTES {
            return Err(EINVAL);
        }
        data.fill(0);
        for ((minor, card), entry) in (0..).zip(cards).zip(data.chunks_exact_mut(CARD_INFO_BYTES)) {
            entry.put32(0, 1).put32(8, pci_bus(minor)).put32(12, 0x10de).put32(16, card.gpu_id);
            entry.put64(48, card.total_bytes).put32(56, minor);
        }
        Ok(())
    }

    fn gpu_by_uuid(&self, uuid: [u8; 16]) -> Option<usize> {
        self.module.settings.cards.iter().position(|card| card.uuid == uuid)
    }
}
