//! The driver's socket. It always answers queries and moves data; without device nodes it also
//! carries the ioctls.

use std::{
    collections::HashMap,
    fs::{self, Permissions},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::PermissionsExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use memwarden_sim_wire::{
    Request, Snapshot, Span,
    abi::{index, status},
    receive, send,
};

use super::{process, workers::Workers};
use crate::{
    abi::{Caller, Module},
    model::FileId,
    sys::{self, Hangups},
};

struct Server {
    module: Arc<Module>,
    has_nodes: bool,
    /// The connections that stand for open files. Locked before the driver.
    files: Mutex<HashMap<FileId, UnixStream>>,
    hangups: Hangups,
}

/// A caller that has sent along the memory and the descriptors that its ioctl refers to.
pub struct Parcel {
    pub pid: u32,
    pub memory: Vec<Span>,
    pub descriptors: Vec<(u32, FileId)>,
}

impl Parcel {
    /// The index of the span that holds some bytes, and where in it they lie.
    fn locate(&self, address: u64, length: usize) -> Option<(usize, std::ops::Range<usize>)> {
        self.memory.iter().enumerate().find_map(|(at, span)| {
            let start = index(address.checked_sub(span.address)?);
            let end = start.checked_add(length).filter(|&end| end <= span.bytes.len())?;
            Some((at, start..end))
        })
    }
}

impl Caller for Parcel {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn read(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let (at, range) = self.locate(address, length)?;
        Some(self.memory[at].bytes[range].to_vec())
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Option<()> {
        let (at, range) = self.locate(address, bytes.len())?;
        self.memory[at].bytes[range].copy_from_slice(bytes);
        Some(())
    }

    fn control_file(&self, fd: u32) -> Option<FileId> {
        Some(self.descriptors.iter().find(|known| known.0 == fd)?.1)
    }

    fn cgroups(&self) -> Vec<u64> {
        process::cgroups(self.pid)
    }

    fn pause(&self, time: Duration) {
        thread::sleep(time);
    }
}

/// Starts to serve at `path`, to every user.
pub fn serve(module: Arc<Module>, path: &Path, has_nodes: bool) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    let files = Mutex::default();
    let server = Arc::new(Server { module, has_nodes, files, hangups: Hangups::new()? });
    thread::spawn(move || {
        let workers = Workers::default();
        for stream in listener.incoming() {
            let server = Arc::clone(&server);
            match stream {
                // A failed exchange concerns only that client, which sees its connection close.
                Ok(stream) => workers.run(move || drop(server.answer(stream))),
                Err(error) => {
                    eprintln!("memwarden-sim: cannot accept a connection: {error}");
                    server.reap();
                    thread::sleep(Duration::from_millis(100));
                }
            }
        }
    });
    Ok(())
}

impl Server {
    fn files(&self) -> MutexGuard<'_, HashMap<FileId, UnixStream>> {
        self.files.lock().expect("no one panics with the files locked")
    }

    /// Releases the files whose last descriptor has been closed. The driver can only be seen
    /// through requests, so it is enough to do this before each.
    fn reap(&self) {
        let mut files = self.files();
        while let Some(file) = self.hangups.next() {
            files.remove(&file);
            self.module.driver().release(file);
        }
    }

    fn answer(&self, stream: UnixStream) -> io::Result<()> {
        let request = receive(&stream)?;
        let (pid, uid) = sys::peer(stream.as_fd())?;
        self.reap();
        let (settings, driver) = (&self.module.settings, || self.module.driver());
        // Each answer is worked out first, so that the driver is unlocked while it is sent.
        macro_rules! reply {
            ($answer:expr) => {{
                let answer = $answer;
                send(&stream, &answer)
            }};
        }
        match request {
            Request::Snapshot {} => reply!({
                let driver = driver();
                Snapshot {
                    has_nodes: self.has_nodes,
                    version: settings.version.clone(),
                    context_bytes: settings.context_bytes,
                    gpus: driver.usage(),
                    pinned: driver.pinned(),
                }
            }),
            Request::Open { node } => {
                let mut files = self.files();
                let file = driver().open(node, pid);
                let watched = (&stream)
                    .write_all(&file.to_le_bytes())
                    .and_then(|()| self.hangups.watch(stream.as_fd(), file));
                match watched {
                    Ok(()) => drop(files.insert(file, stream)),
                    Err(_) => driver().release(file),
                }
                watched
            }
            Request::Ioctl { file, request, argument, memory, descriptors } => {
                let mut parcel = Parcel { pid, memory, descriptors };
                reply!(
                    self.module.ioctl(&mut parcel, file, request, argument).map(|()| parcel.memory)
                )
            }
            Request::Inspect { object } => reply!(driver().inspect(object)),
            Request::Read { object, offset, length } => {
                reply!(driver().read(object, offset, length))
            }
            Request::Write { object, offset, bytes } => {
                reply!(driver().write(object, offset, bytes))
            }
            Request::Fill { object, offset, length, pattern } => {
                reply!(driver().fill(object, offset, length, pattern))
            }
            Request::SetLimit { .. } | Request::GetLimit { .. } if !settings.has_limits => {
                reply!(Err::<(), _>(status::NOT_SUPPORTED))
            }
            Request::SetLimit { .. } if uid != 0 && uid != sys::effective_uid() => {
                reply!(Err::<(), _>(status::INSUFFICIENT_PERMISSIONS))
            }
            Request::SetLimit { gpu, cgroup, limit } => {
                reply!(driver().set_limit(gpu as usize, cgroup, limit))
            }
            Request::GetLimit { gpu, cgroup } => reply!(driver().limit(gpu as usize, cgroup)),
        }
    }
}
