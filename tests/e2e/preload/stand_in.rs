//! A stand-in for the monitor, which writes down what it is told and answers as a test likes.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use memwarden_tests::puppet::Puppet;
use memwarden_tests::{preload, run_dir};
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, SocketAddrUnix};

/// A request of version 1.
#[derive(Debug)]
pub struct Request {
    pub kind: u64,
    pub sequence: u64,
    pub bytes: u64,
    pub address: u64,
    pub file: Option<OwnedFd>,
}

#[derive(Clone, Default)]
pub struct StandIn(Arc<Mutex<Vec<Request>>>);

/// The reply that grants, and knows no limit.
pub fn granted(request: &Request, flags: u64) -> Vec<u8> {
    [request.sequence, 1, u64::MAX, 0, flags].map(u64::to_le_bytes).concat()
}

fn receive(socket: &OwnedFd) -> Option<Request> {
    let (mut packet, mut space) =
        ([0; 40], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut packet)];
    net::recvmsg(socket, parts, &mut control, net::RecvFlags::CMSG_CLOEXEC)
        .ok()
        .filter(|got| got.bytes > 0)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let word = |index: usize| u64::from_le_bytes(packet.as_chunks().0[index]);
    Some(Request {
        kind: word(0) & 0xffff_ffff,
        sequence: word(1),
        bytes: word(2),
        address: word(4),
        file,
    })
}

impl StandIn {
    /// It serves one connection at a time. An empty answer makes it hang up.
    pub fn start(mut answer: impl FnMut(&Request) -> Vec<u8> + Send + 'static) -> Self {
        let folder = run_dir().join("clients");
        std::fs::create_dir_all(&folder).unwrap();
        let listener = net::socket(AddressFamily::UNIX, net::SocketType::SEQPACKET, None).unwrap();
        net::bind(&listener, &SocketAddrUnix::new(folder.join("socket")).unwrap()).unwrap();
        net::listen(&listener, 16).unwrap();
        let stand_in = Self::default();
        let heard = stand_in.clone();
        std::thread::spawn(move || {
            while let Ok(socket) = net::accept_with(&listener, net::SocketFlags::CLOEXEC) {
                while let Some(request) = receive(&socket) {
                    let (reply, is_awaited) = (answer(&request), request.sequence != 0);
                    heard.0.lock().unwrap().push(request);
                    if is_awaited
                        && net::send(&socket, &reply, net::SendFlags::NOSIGNAL).unwrap_or(0) == 0
                    {
                        break;
                    }
                }
            }
        });
        stand_in
    }

    pub fn client() -> Puppet {
        Puppet::spawn(|command| command.env("LD_PRELOAD", preload()))
    }

    /// Takes the requests of these kinds that have come so far.
    pub fn take(&self, kinds: &[u64]) -> Vec<Request> {
        self.0.lock().unwrap().extract_if(.., |request| kinds.contains(&request.kind)).collect()
    }
}
