//! Learns of new cgroups as they are made.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::cgroup;

pub struct Watch {
    inotify: OwnedFd,
    folders: HashMap<i32, PathBuf>,
    /// Why some cgroups are not watched.
    pub trouble: Option<Errno>,
}

impl Watch {
    pub fn new() -> std::io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        Ok(Self { inotify, folders: HashMap::new(), trouble: None })
    }

    /// Readable when [`Watch::fresh`] has news.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    /// Watches a cgroup and all below it, and returns them, parents first. A folder is watched
    /// before it is listed, so that none is missed.
    pub fn add(&mut self, top: &Path) -> Vec<PathBuf> {
        let flags = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::ONLYDIR;
        cgroup::walk_with(top, |folder| match inotify::add_watch(&self.inotify, folder, flags) {
            Ok(id) => _ = self.folders.insert(id, folder.to_owned()),
            Err(Errno::NOENT) => {}
            Err(cause) => self.trouble = Some(cause),
        })
    }

    /// The cgroups that were made since the last call, parents first.
    pub fn fresh(&mut self) -> Vec<PathBuf> {
        let (mut buffer, mut made) = ([MaybeUninit::uninit(); 4096], Vec::new());
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                made.extend(cgroup::top().map(Path::to_owned));
            }
            let Some((parent, name)) = self.folders.get(&event.wd()).zip(event.file_name()) else {
                continue;
            };
            let folder = parent.join(OsStr::from_bytes(name.to_bytes()));
            if event.events().contains(ReadFlags::CREATE) {
                made.push(folder);
            } else {
                // A watch outlives its cgroup, and would keep that one's memory.
                let gone = self.folders.extract_if(|_, watched| *watched == folder);
                gone.for_each(|(id, _)| _ = inotify::remove_watch(&self.inotify, id));
            }
        }
        made.iter().flat_map(|folder| self.add(folder)).collect()
    }
}
