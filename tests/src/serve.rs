//! A running `memwarden serve`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::Signal;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::memwarden;

/// Dropping it kills it and leaves its gate pinned. The simulator's end clears that away.
pub struct Serve {
    pub process: Child,
    pub address: String,
    log: NamedTempFile,
}

impl Serve {
    pub fn start(options: &str) -> Self {
        Self::start_from(memwarden(&format!("serve {options}")))
    }

    /// With this text as the file `config.toml`, in the current folder.
    pub fn configured(options: &str, config: &str) -> Self {
        fs::write("config.toml", config).unwrap();
        Self::start(&format!("--config config.toml {options}"))
    }

    /// Has it read a new `config.toml`, and returns what it has logged of that.
    pub fn reload(&self, config: &str) -> String {
        let before = self.log().len();
        fs::write("config.toml", config).unwrap();
        self.signal(Signal::HUP);
        let has_read = |log: &str| log.contains("reloaded") || log.contains("keeping the running");
        crate::wait_until("it has read its config", || has_read(&self.log()[before..]));
        self.log()[before..].into()
    }

    pub fn start_from(command: Command) -> Self {
        let mut serve = Self::spawn(command);
        crate::wait_until("the monitor serves", || {
            assert!(
                serve.process.try_wait().unwrap().is_none(),
                "serve has ended:\n{}",
                serve.log()
            );
            let log = serve.log();
            let address = log.split_once("listen=").and_then(|(_, rest)| rest.split_once(' '));
            address.map(|(address, _)| serve.address = address.into()).is_some()
        });
        serve
    }

    /// Does not wait until it serves.
    pub fn spawn(mut command: Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let stderr = File::options().append(true).open(log.path()).unwrap();
        let process = command.args(["--listen", "127.0.0.1:0"]).stderr(stderr).spawn().unwrap();
        Self { process, address: String::new(), log }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        crate::signal(self.process.id(), signal);
    }

    /// Returns when it has died.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    pub fn status(&self) -> Value {
        crate::json(&mut memwarden("status --json"))
    }

    pub fn tenant(&self, name: &str) -> Value {
        let status = self.status();
        let found =
            status["tenants"].as_array().unwrap().iter().find(|tenant| tenant["name"] == name);
        found.unwrap_or_else(|| panic!("no tenant {name} in {status}")).clone()
    }

    pub fn scrape(&self) -> String {
        get(&self.address, "/metrics")
    }
}

impl Drop for Serve {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("log of memwarden serve:\n{}", crate::tail(&self.log()));
        }
    }
}

/// Sends a request of `monitor/src/api.rs` to a socket in the run folder, and returns the answer.
pub fn request(socket: &str, request: &Value) -> Value {
    let mut connection = connect(socket).unwrap();
    connection.write_all(request.to_string().as_bytes()).unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1 << 16, connection).read_line(&mut line).unwrap();
    serde_json::from_str(&line).unwrap()
}

pub fn connect(socket: &str) -> std::io::Result<UnixStream> {
    let end =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    net::connect(&end, &SocketAddrUnix::new(crate::run_dir().join(socket))?)?;
    Ok(end.into())
}

/// The body of a page that must be there.
pub fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
    stream.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.0 200"), "{response}");
    response.split_once("\r\n\r\n").unwrap().1.into()
}
