//! The connection to the monitor. Every wait on it is bounded.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU64};

use memwarden_protocol::message::{self, Kind, Reply, Request};
use memwarden_protocol::page::Page;
use memwarden_protocol::{CLIENT_SOCKET, UNINSTALLED_MARK};
use zerocopy::{FromZeros, IntoBytes};

use crate::environment::RunDir;
use crate::sys::{self, Fd};

/// How long a process waits for a monitor that has gone away. A restart takes less.
const PATIENCE_MS: i64 = 5000;

/// How long it waits for an answer once that patience is spent, and for one that is not needed.
const BRIEF_MS: i64 = 500;

/// A descriptor of ours. The program may close it and reuse the number, so each use checks it.
pub struct Kept {
    number: AtomicI32,
    identity: AtomicU64,
}

// These two are not in `Process`, so that a fork child can still close its copies.
static SOCKET: Kept = Kept::none();
pub static PAGE_FILE: Kept = Kept::none();

impl Kept {
    const fn none() -> Self {
        Self { number: AtomicI32::new(-1), identity: AtomicU64::new(0) }
    }

    pub fn keep(&self, file: Fd) {
        self.identity.store(file.identity().unwrap_or(0), SeqCst);
        self.number.store(file.0, SeqCst);
    }

    fn get(&self) -> Option<Fd> {
        let file = Fd(self.number.load(SeqCst));
        (file.0 >= 0 && file.identity() == Some(self.identity.load(SeqCst))).then_some(file)
    }
}

pub fn close_inherited() {
    for kept in [&SOCKET, &PAGE_FILE] {
        if let Some(file) = kept.get() {
            file.close();
        }
        kept.number.store(-1, SeqCst);
    }
}

/// Sends a request that needs no reply. It is dropped if the monitor is away or behind.
pub fn tell(request: &Request) {
    if let Some(socket) = SOCKET.get() {
        let _ = socket.send(request.as_bytes(), None);
    }
}

/// Valid when zeroed.
pub struct Link {
    sequence: u64,
    connected: bool,
    /// The last wait ran out, and no answer has come since.
    gave_up: bool,
}

impl Link {
    /// The monitor's reply, or `None` if it is away. Only a `patient` request waits for a restart.
    pub fn ask(
        &mut self,
        run_dir: &RunDir,
        page: &Page,
        mut request: Request,
        patient: bool,
    ) -> Option<Reply> {
        self.sequence += 1;
        request.sequence = self.sequence;
        let patient = patient && !self.gave_up;
        let deadline = sys::now_ms() + if self.gave_up { BRIEF_MS } else { PATIENCE_MS };
        loop {
            if let Some(socket) =
                SOCKET.get().filter(|_| self.connected).or_else(|| connect(run_dir, page))
            {
                let was_connected = core::mem::replace(&mut self.connected, true);
                match exchange(socket, &request, deadline) {
                    Ok(reply) => {
                        self.gave_up = reply.is_none();
                        return reply;
                    }
                    Err(Broken) => self.connected = false,
                }
                if was_connected {
                    continue;
                }
            }
            if !patient || run_dir.look_for(UNINSTALLED_MARK).is_ok() {
                return None;
            }
            self.gave_up = sys::now_ms() >= deadline;
            if self.gave_up {
                return None;
            }
            sys::sleep_ms(10);
        }
    }
}

/// A new connection takes the old one's number, so that [`tell`] needs no lock.
fn connect(run_dir: &RunDir, page: &Page) -> Option<Fd> {
    let socket = run_dir.with(CLIENT_SOCKET, Fd::connect)??;
    let address = core::ptr::from_ref(page).addr() as u64;
    let hello = Request::new(Kind::HELLO, message::VERSION, address);
    if socket.send(hello.as_bytes(), PAGE_FILE.get()).is_err() {
        socket.close();
        return None;
    }
    let socket = socket.moved(SOCKET.get())?;
    SOCKET.keep(socket);
    Some(socket)
}

struct Broken;

/// `None` if the deadline passes. Replies to requests that were given up are skipped.
fn exchange(socket: Fd, request: &Request, deadline: i64) -> Result<Option<Reply>, Broken> {
    let mut reply = Reply::new_zeroed();
    let mut sent = false;
    loop {
        sent = match if sent { Ok(()) } else { socket.send(request.as_bytes(), None) } {
            Ok(()) => true,
            Err(libc::EAGAIN) => false,
            Err(_) => return Err(Broken),
        };
        let left = deadline - sys::now_ms();
        socket.wait(if sent { libc::POLLIN } else { libc::POLLIN | libc::POLLOUT }, left);
        SOCKET.get().ok_or(Broken)?;
        match socket.receive(reply.as_mut_bytes()) {
            Ok(length) if length < size_of::<Reply>() => return Err(Broken),
            Ok(_) if reply.sequence == request.sequence => return Ok(Some(reply)),
            Ok(_) | Err(libc::EAGAIN) if left > 0 => {}
            Ok(_) | Err(libc::EAGAIN) => return Ok(None),
            Err(_) => return Err(Broken),
        }
    }
}
