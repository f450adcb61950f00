//! What the commands say to a monitor, and their end of the connection.
//!
//! A request is one packet of JSON. Its first byte tells it from a preload's. Each answer is a line
//! of JSON, in as many packets as it takes.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::{Deserialize, Serialize};

use crate::gate::Gate;
use crate::ledger::Policy;
use crate::limits::{Environment, Limit};
use crate::views::document::{Document, Mode, Pod};
use crate::views::event::{Event, Filter};

/// The largest packet, either way.
pub const PACKET_BYTES: usize = 16 << 10;

pub fn check_length(request: &[u8]) -> Result<()> {
    ensure!(request.len() <= PACKET_BYTES, "the request is longer than {PACKET_BYTES} bytes");
    Ok(())
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "kebab-case")]
pub enum Request {
    /// Makes a tenant that the caller owns.
    Enrol(Enrolment),
    /// Asks for the notices of the tenant that the caller owns, until it ends.
    Follow,
    /// The owner's command has ended. The answer is the report.
    End,
    Status,
    /// As `Status`, with the tenants that have ended since the last of these.
    Scrape,
    Mode {
        mode: Mode,
    },
    Limit {
        name: String,
        limits: Vec<Limit>,
    },
    /// Makes a tenant of a container's cgroup. One that is a tenant already stays as it is.
    Bind(Binding),
    /// Is answered with each event that the filter lets through, and then `Done` unless it follows.
    Events {
        filter: Filter,
        follow: bool,
    },
    /// Is answered with a document that lists no tenants, at once.
    Node,
    /// Asks the monitor to exit.
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub name: String,
    /// Whether a name that is taken is an error. Otherwise it gets a number.
    pub name_is_chosen: bool,
    pub limits: Vec<Limit>,
    pub pinned_limit: Option<u64>,
    pub watches_pinned: bool,
    pub environment: Environment,
    pub grace: u64,
    pub policy: Policy,
    pub gate: Option<Gate>,
    /// The name of an empty cgroup directly below the caller's, or why there is none.
    pub cgroup: Result<String, String>,
}

/// The tenant lasts until its cgroup is empty.
#[derive(Debug, Serialize, Deserialize)]
pub struct Binding {
    /// A name that is taken gets a number.
    pub name: String,
    pub pod: Option<Pod>,
    /// Its cgroup, as `/proc/PID/cgroup` spells it for the monitor.
    pub cgroup: String,
    /// One for each of the document's cards.
    pub limits: Vec<Option<u64>>,
    pub pinned_limit: Option<u64>,
    pub mode: Mode,
    pub wants_compute_limit: bool,
    /// What status should say of it, such as why it has no preload.
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Answer {
    /// Carries what the owner should be warned of.
    Done(Vec<String>),
    Notice(String),
    Document(Document),
    Event(Event),
    Error(String),
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(socket: &Path) -> io::Result<Self> {
        let end = rustix::net::socket_with(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC,
            None,
        )?;
        // Reads and writes on a packet socket are the same system calls as on a stream.
        let end = UnixStream::from(end);
        end.set_write_timeout(Some(Duration::from_secs(15)))?;
        end.set_read_timeout(Some(Duration::from_secs(15)))?;
        rustix::net::connect(&end, &SocketAddrUnix::new(socket)?)?;
        Ok(Self(BufReader::with_capacity(PACKET_BYTES, end)))
    }

    /// The next answer, however long it takes.
    pub fn wait(&mut self) -> Result<Answer> {
        self.0.get_ref().set_read_timeout(None)?;
        self.receive()
    }

    fn receive(&mut self) -> Result<Answer> {
        let mut line = String::new();
        self.0.read_line(&mut line).context("the monitor does not answer")?;
        ensure!(line.ends_with('\n'), "the monitor has hung up");
        match serde_json::from_str(&line).context("the monitor's answer makes no sense")? {
            Answer::Error(cause) => Err(Denied(cause).into()),
            answer => Ok(answer),
        }
    }

    pub fn ask(&mut self, request: &Request) -> Result<Answer> {
        self.send(request)?;
        self.receive()
    }

    /// [`Connection::wait`] gives the answers.
    pub fn send(&mut self, request: &Request) -> Result<()> {
        let packet = serde_json::to_vec(request)?;
        check_length(&packet)?;
        self.0.get_mut().write_all(&packet).context("the monitor has hung up")
    }

    /// Returns the warnings.
    pub fn order(&mut self, request: &Request) -> Result<Vec<String>> {
        let Answer::Done(warnings) = self.ask(request)? else {
            bail!("the monitor answered something else")
        };
        Ok(warnings)
    }

    pub fn document(&mut self, request: &Request) -> Result<Document> {
        let Answer::Document(document) = self.ask(request)? else {
            bail!("the monitor answered something else")
        };
        Ok(document)
    }
}

/// The monitor understood, and said no.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Denied(String);
