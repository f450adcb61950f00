//! Serves one connection: a preload's, or a command's. Everything that a peer sends is untrusted.

use std::rc::Rc;
use std::time::Duration;

use memwarden_protocol::message::{self, Kind, Reply, Verdict};
use tokio::time::timeout;
use zerocopy::{FromBytes, IntoBytes};

use super::Monitor;
use super::crowd::{Crowd, Party, Seat};
use super::grants::Pass;
use super::socket::{PEER_PATIENCE, Peer, Socket};
use crate::api::{Answer, PACKET_BYTES};

/// How long a new limit may take to reach the driver.
const DRIVER_PATIENCE: Duration = Duration::from_secs(5);

impl Monitor {
    /// Serves a peer, unless it has too many connections. `on_control` says that it came by the
    /// control socket.
    pub(super) async fn admit(
        self: Rc<Self>,
        crowd: Crowd,
        socket: Socket,
        peer: Peer,
        on_control: bool,
    ) {
        let seat = || {
            let own = crowd.seat(Party::Process(peer.pid))?;
            let tenant = self.with(|node| Some(node.ledger.outermost(node.tenant_of(peer.pid)?)));
            Ok((own, crowd.seat(tenant.map_or(Party::User(peer.uid), Party::Tenant))?))
        };
        let seats: Result<_, usize> = seat();
        match seats {
            Ok((_own, party)) => self.serve(socket, peer, &party, on_control).await,
            Err(most) => socket.turn_away(&format!(
                "this process, tenant or user has {most} connections to the monitor already"
            )),
        }
    }

    async fn serve(&self, socket: Socket, peer: Peer, seat: &Seat, on_control: bool) {
        if timeout(PEER_PATIENCE, socket.readable()).await.is_err() {
            return;
        }
        seat.wait_turn().await;
        // With too few, its page would be lost on the way, and it would seem to be in no tenant.
        if let Err(cause) = socket.check_for_spare_descriptors() {
            return socket.turn_away(&format!("the monitor has no descriptors left: {cause}"));
        }
        let mut packet = vec![0; PACKET_BYTES + 1];
        let Ok((length @ 1.., file)) = socket.receive(&mut packet).await else { return };
        if packet[0] == b'{' {
            let answer = self.serve_command(&socket, peer, on_control, &packet[..length]).await;
            let answer = match answer {
                Ok(answer) => answer,
                // The connection itself has failed, and the peer is to try again.
                Err(cause) if cause.chain().count() == 1 && cause.is::<std::io::Error>() => return,
                Err(cause) => Answer::Error(format!("{cause:#}")),
            };
            let _ = socket.answer(answer).await;
            return;
        }
        let hello =
            message::Request::read_from_prefix(&packet[..length]).map(|(hello, _)| hello.kind);
        if hello.ok() != Some(Kind::HELLO) || peer.pid == 0 {
            return;
        }
        drop(packet);
        let attached = self.with(|node| {
            node.catch_up();
            node.track(peer.pid, None).map(|tenant| {
                node.wants_reading |= !node.holds_nvml;
                let outcome = node.attach_page(peer.pid, file);
                outcome.map_err(|cause| {
                    node.notice(
                        tenant,
                        &format!("{} gets no lease: {cause:#}", node.who(peer.pid, tenant)),
                        false,
                    );
                })
            })
        });
        if attached != Some(Err(())) {
            let _ = self.serve_preload(&socket, peer, seat).await;
            self.with(|node| node.check_for_exec(peer.pid));
        }
    }

    async fn serve_preload(&self, socket: &Socket, peer: Peer, seat: &Seat) -> std::io::Result<()> {
        let mut packet = [0; 256];
        loop {
            let (length, file) = socket.receive(&mut packet).await?;
            seat.wait_turn().await;
            let Ok((request, _)) = message::Request::read_from_prefix(&packet[..length]) else {
                return Ok(());
            };
            self.with(|node| node.pulse.beat(&node.run_dir));
            let is_watch = self.with(|node| node.take_watch_message(peer.pid, &request, file));
            if request.kind == Kind::CARD_FULL {
                self.fresh_reading().await;
                self.with(|node| node.note_full_card(peer.pid, &request));
            }
            if request.sequence == 0 {
                self.with(|node| node.take_record(peer.pid, &request));
                continue;
            }
            let mut reply = is_watch
                .then_some(Reply::bare(Verdict::GRANTED))
                .or_else(|| self.with(|node| node.answer(peer.pid, &request, Pass::First)));
            if reply.is_none() {
                let pass = if self.fresh_reading().await { Pass::Fresh } else { Pass::Stale };
                reply = self.with(|node| node.answer(peer.pid, &request, pass));
            }
            if request.kind == Kind::CONTEXT_BEGIN {
                self.reach_driver().await;
            }
            let reply = Reply {
                sequence: request.sequence,
                flags: self.with(|node| node.pinned_flags(peer.pid)),
                ..reply.unwrap_or(Reply::bare(Verdict::REFUSED))
            };
            socket.send(reply.as_bytes()).await?;
        }
    }

    pub(super) async fn reach_driver(&self) {
        if self.with(|node| !node.pending_driver_limits().is_empty()) {
            self.reading_within(DRIVER_PATIENCE).await;
        }
    }
}
