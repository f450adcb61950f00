//! The client's end of the driver's socket, which lies beside the libraries.

use std::{
    env,
    ffi::{CStr, OsStr},
    io,
    mem::MaybeUninit,
    os::{
        fd::{AsRawFd, OwnedFd, RawFd},
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    path::{Path, PathBuf},
};

use crate::{Node, Request, Snapshot, Wire, receive, send};

/// The socket's file name.
pub const SOCKET_NAME: &str = "memwarden-sim.sock";

/// The way to a running simulator. Each call has its own connection, so threads and fork children
/// need no lock.
pub struct Link(PathBuf);

impl Link {
    /// Looks beside the calling library, then along `LD_LIBRARY_PATH`.
    pub fn find() -> Option<Self> {
        let search = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        own_folder()
            .into_iter()
            .chain(env::split_paths(&search))
            .map(|folder| folder.join(SOCKET_NAME))
            .find(|socket| socket.exists())
            .map(Self)
    }

    fn start(&self, request: &Request) -> io::Result<UnixStream> {
        let stream = loop {
            match UnixStream::connect(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => break result?,
            }
        };
        send(&stream, request)?;
        Ok(stream)
    }

    /// Asks one question. [`Request`] says which type answers it.
    pub fn call<T: Wire>(&self, request: &Request) -> io::Result<T> {
        receive(self.start(request)?)
    }

    /// Asks a question whose answer must not count files that are already closed.
    pub fn call_settled<T: Wire>(&self, request: &Request) -> io::Result<T> {
        // FUSE queues a release without waiting for it. A statfs travels through the same queue, so
        // its answer proves that earlier releases are done. Without FUSE it means nothing.
        let mut ignored = MaybeUninit::uninit();
        // SAFETY: the path is a C string and the buffer has the size of the result.
        unsafe { libc::statfs(c"/dev/nvidiactl".as_ptr(), ignored.as_mut_ptr()) };
        self.call(request)
    }

    /// The driver's settings and its count, with dead clients reaped.
    pub fn snapshot(&self) -> io::Result<Snapshot> {
        self.call_settled(&Request::Snapshot {})
    }

    /// Opens a node over the socket. The file lives until the descriptor's last copy is closed.
    pub fn open(&self, node: Node) -> io::Result<OwnedFd> {
        let stream = self.start(&Request::Open { node })?;
        peek_id(stream.as_raw_fd(), 0)?;
        Ok(stream.into())
    }

    /// The id of the file behind a descriptor that came from [`Self::open`], in any process.
    pub fn file_id(fd: RawFd) -> io::Result<u32> {
        peek_id(fd, libc::MSG_DONTWAIT)
    }
}

fn peek_id(fd: RawFd, flags: i32) -> io::Result<u32> {
    let mut id = [0; 4];
    loop {
        // SAFETY: the buffer has the length given.
        match unsafe { libc::recv(fd, id.as_mut_ptr().cast(), 4, libc::MSG_PEEK | flags) } {
            4 => return Ok(u32::from_le_bytes(id)),
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            -1 => return Err(io::Error::last_os_error()),
            _ => return Err(io::Error::other("not a file of the simulated driver")),
        }
    }
}

fn own_folder() -> Option<PathBuf> {
    let mut info = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: on success dladdr fills `info`, and the name lives as long as this code is loaded.
    let name = unsafe {
        if libc::dladdr(own_folder as *const libc::c_void, info.as_mut_ptr()) == 0 {
            return None;
        }
        CStr::from_ptr(info.assume_init().dli_fname)
    };
    Some(Path::new(OsStr::from_bytes(name.to_bytes())).parent()?.to_owned())
}
