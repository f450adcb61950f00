//! The connection to the monitor. Every wait on it is bounded.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicU64};

use memwarden_protocol::message::{self, Kind, PULSE_MS, Reply, Request};
use memwarden_protocol::page::Page;
use memwarden_protocol::{CLIENT_SOCKET, UNINSTALLED_MARK};
use zerocopy::{FromZeros, IntoBytes};

use crate::environment::RunDir;
use crate::sys::{self, Fd};

/// How long a process waits for a monitor that has gone away. A restart takes less.
const PATIENCE_MS: i64 = 5000;

/// How long it waits for an answer once that patience is spent, and for one that is not needed.
const BRIEF_MS: i64 = 500;

/// How long it waits at the very most, for a monitor that is at work on the requests of others.
const LONGEST_MS: i64 = 120_000;

/// A descriptor of ours. The program may close it and reuse the number, so each use checks it.
pub struct Kept {
    /// Zero for none: ours are moved above the standard streams.
    number: AtomicI32,
    identity: AtomicU64,
}

// These are not in `Process`, so that a fork child can still close its copies.
static SOCKET: Kept = Kept::none();
pub static PAGE_FILE: Kept = Kept::none();
pub static USERFAULTFD: Kept = Kept::none();

impl Kept {
    const fn none() -> Self {
        Self { number: AtomicI32::new(0), identity: AtomicU64::new(0) }
    }

    pub fn keep(&self, file: Fd) {
        self.identity.store(file.identity().unwrap_or(0), SeqCst);
        self.number.store(file.0, SeqCst);
    }

    pub fn get(&self) -> Option<Fd> {
        let file = Fd(self.number.load(SeqCst));
        (file.0 > 0 && file.identity() == Some(self.identity.load(SeqCst))).then_some(file)
    }

    pub fn close(&self) {
        self.get().map(Fd::close);
        self.number.store(0, SeqCst);
    }
}

pub fn close_inherited() {
    SOCKET.close();
    PAGE_FILE.close();
    USERFAULTFD.close();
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
    /// How many have been made.
    pub connections: u32,
    connected: bool,
    /// The last wait ran out, and no answer has come since.
    gave_up: bool,
}

impl Link {
    /// See [`crate::process::Session::ask`].
    pub fn ask(
        &mut self,
        run_dir: &RunDir,
        page: &Page,
        mut request: Request,
        patient: bool,
        passed: Option<Fd>,
    ) -> Option<Reply> {
        self.sequence += 1;
        request.sequence = self.sequence;
        let patient = patient && !self.gave_up;
        let at = if self.gave_up { BRIEF_MS } else { PATIENCE_MS };
        let mut deadline = Deadline { at, waited: 0, clock: sys::now_ms(), pulse: None, run_dir };
        loop {
            let old = SOCKET.get().filter(|_| self.connected);
            if let Some(socket) = old.or_else(|| connect(run_dir, page)) {
                self.connected = true;
                self.connections = self.connections.wrapping_add(old.is_none().into());
                match exchange(socket, &request, passed, &mut deadline) {
                    Ok(reply) => {
                        self.gave_up = reply.is_none();
                        return reply;
                    }
                    Err(Broken) => self.connected = false,
                }
                if old.is_some() {
                    continue;
                }
            }
            if !patient || run_dir.look_for(UNINSTALLED_MARK).is_ok() {
                return None;
            }
            self.gave_up = deadline.waited() >= deadline.at;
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
    let socket = socket.kept_if(socket.send(hello.as_bytes(), PAGE_FILE.get())).ok()?;
    let socket = socket.moved(SOCKET.get()).ok()?;
    SOCKET.keep(socket);
    Some(socket)
}

/// Counts only the time for which the process has waited, and not that for which it was stopped.
struct Deadline<'a> {
    at: i64,
    waited: i64,
    /// When `waited` was brought up to date.
    clock: i64,
    /// When the socket's file was last touched, at the last look.
    pulse: Option<i64>,
    run_dir: &'a RunDir,
}

impl Deadline<'_> {
    /// No single wait is longer than a pulse.
    fn waited(&mut self) -> i64 {
        let before = core::mem::replace(&mut self.clock, sys::now_ms());
        self.waited += (self.clock - before).min(PULSE_MS.into());
        self.waited
    }

    /// A monitor touches its socket's file as it works. One that is only busy is not away.
    fn extend_if_busy(&mut self) {
        let pulse = self.run_dir.with(CLIENT_SOCKET, sys::modified).flatten();
        if self.pulse.is_some() && pulse != self.pulse {
            self.at = LONGEST_MS.min(self.waited() + PATIENCE_MS);
        }
        self.pulse = pulse;
    }
}

struct Broken;

/// `None` if the deadline passes. Replies to requests that were given up are skipped.
fn exchange(
    socket: Fd,
    request: &Request,
    passed: Option<Fd>,
    deadline: &mut Deadline<'_>,
) -> Result<Option<Reply>, Broken> {
    let mut reply = Reply::new_zeroed();
    let mut sent = false;
    loop {
        sent = match if sent { Ok(()) } else { socket.send(request.as_bytes(), passed) } {
            Ok(()) => true,
            Err(libc::EAGAIN) => false,
            Err(_) => return Err(Broken),
        };
        let left = deadline.at - deadline.waited();
        socket.wait(
            if sent { libc::POLLIN } else { libc::POLLIN | libc::POLLOUT },
            left.min(PULSE_MS.into()),
        );
        SOCKET.get().ok_or(Broken)?;
        match socket.receive(reply.as_mut_bytes()) {
            Ok(length) if length < size_of::<Reply>() => return Err(Broken),
            Ok(_) if reply.sequence == request.sequence => return Ok(Some(reply)),
            Ok(_) | Err(libc::EAGAIN) if left > 0 => deadline.extend_if_busy(),
            Ok(_) | Err(libc::EAGAIN) => return Ok(None),
            Err(_) => return Err(Broken),
        }
    }
}
