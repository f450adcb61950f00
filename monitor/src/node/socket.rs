//! The monitor's ends of its packet sockets.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags,
    SocketAddrUnix, SocketFlags, SocketType,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::api::{Answer, PACKET_BYTES};
use crate::ledger::Pid;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// How long a peer may take to say what it wants, or to make room for a command's answer.
pub const PEER_PATIENCE: Duration = Duration::from_secs(30);

/// Who the kernel says is at the other end. The pid is zero if it is outside our namespace.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub pid: Pid,
    pub uid: u32,
}

impl Peer {
    /// Whether it runs as the monitor's own user.
    pub fn is_owner(self) -> bool {
        self.uid == rustix::process::geteuid().as_raw()
    }
}

/// Lets tasks wait for a descriptor.
pub fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and the same file for as long as it lives.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

pub struct Listener(AsyncFd<OwnedFd>);

impl Listener {
    /// The new socket replaces an old one in one step. A preload that found no socket would take
    /// the node for one that has never had a monitor.
    pub fn bind(path: &Path, mode: u32) -> Result<Self> {
        let fresh = path.with_extension("new~");
        let _ = std::fs::remove_file(&fresh);
        let bind = || -> io::Result<Self> {
            let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
            net::bind(&socket, &SocketAddrUnix::new(&fresh)?)?;
            std::fs::set_permissions(&fresh, std::fs::Permissions::from_mode(mode))?;
            net::listen(&socket, 4096)?;
            std::fs::rename(&fresh, path)?;
            Ok(Self(register(socket)?))
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    pub async fn accept(&self) -> io::Result<(Socket, Peer)> {
        let socket = self
            .0
            .async_io(Interest::READABLE, |listener| Ok(net::accept_with(listener, FLAGS)?))
            .await?;
        let mut found = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let mut length = libc::socklen_t::try_from(size_of_val(&found)).unwrap_or(0);
        // rustix has no value for a pid of zero.
        // SAFETY: `found` is writable, and `length` is its size.
        let failed = unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut found).cast(),
                &raw mut length,
            )
        };
        if failed != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok((Socket(register(socket)?), Peer { pid: found.pid.cast_unsigned(), uid: found.uid }))
    }
}

pub struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    /// The next packet's length, which is zero at the end, and a descriptor if one came with it.
    pub async fn receive(&self, packet: &mut [u8]) -> io::Result<(usize, Option<OwnedFd>)> {
        // A client that never stops sending must not starve the others.
        tokio::task::coop::consume_budget().await;
        let receive = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let message = net::recvmsg(
                socket,
                &mut [IoSliceMut::new(packet)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )?;
            let file = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut files) => files.next(),
                _ => None,
            });
            Ok((message.bytes, file))
        };
        self.0.async_io(Interest::READABLE, receive).await
    }

    /// Fails unless there are as many as it takes to place a peer.
    pub fn check_for_spare_descriptors(&self) -> io::Result<()> {
        (0..6).map(|_| self.0.get_ref().try_clone()).collect::<io::Result<Vec<_>>>().map(drop)
    }

    /// Returns when a packet or the end has come.
    pub async fn readable(&self) {
        let _ = self.0.readable().await;
    }

    /// Returns when a peer that should be silent has hung up or spoken.
    pub async fn closed(&self) {
        let _ = self.receive(&mut [0]).await;
    }

    pub async fn send(&self, bytes: &[u8]) -> io::Result<()> {
        for packet in bytes.chunks(PACKET_BYTES) {
            self.0
                .async_io(Interest::WRITABLE, |socket| {
                    Ok(net::send(socket, packet, SendFlags::NOSIGNAL)?)
                })
                .await?;
        }
        Ok(())
    }

    /// Tells a command why. A preload takes the closing for a monitor that is away.
    pub fn turn_away(self, cause: &str) {
        let mut first = *b"{";
        let _ = net::recv(&self.0, &mut first, RecvFlags::empty());
        if let Some(Ok(line)) =
            (first == *b"{").then(|| serde_json::to_string(&Answer::Error(cause.into())))
        {
            let _ = net::send(&self.0, (line + "\n").as_bytes(), SendFlags::NOSIGNAL);
        }
    }

    pub async fn answer(&self, answer: Answer) -> io::Result<()> {
        let is_long = matches!(&answer, Answer::Document(document) if document.tenants.len() > 32);
        let write = move || serde_json::to_string(&answer);
        let line =
            if is_long { tokio::task::spawn_blocking(write).await? } else { write() }? + "\n";
        tokio::time::timeout(PEER_PATIENCE, self.send(line.as_bytes())).await?
    }
}
