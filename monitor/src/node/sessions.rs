//! Serves one connection: a preload's, or a command's. Everything that a peer sends is untrusted.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use memwarden_protocol::message::{self, Kind, Reply, Verdict};
use zerocopy::{FromBytes, IntoBytes};

use super::Monitor;
use super::documents::Sight;
use super::grants::Pass;
use super::socket::{Peer, Socket};
use crate::api::{Answer, PACKET_BYTES, Request};
use crate::ledger::TenantId;

/// How long a new limit may take to reach the driver.
const DRIVER_PATIENCE: Duration = Duration::from_secs(5);

impl Monitor {
    /// `on_control` says that the peer came by the control socket.
    pub(super) async fn serve(&self, socket: Socket, peer: Peer, on_control: bool) {
        let mut packet = vec![0; PACKET_BYTES];
        let Ok((length @ 1.., file)) = socket.receive(&mut packet).await else { return };
        if packet[0] == b'{' {
            let answer = self.serve_command(&socket, peer, on_control, &packet[..length]).await;
            let _ = socket
                .answer(&answer.unwrap_or_else(|cause| Answer::Error(format!("{cause:#}"))))
                .await;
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
            let _ = self.serve_preload(&socket, peer).await;
            self.with(|node| node.check_for_exec(peer.pid));
        }
    }

    async fn serve_preload(&self, socket: &Socket, peer: Peer) -> std::io::Result<()> {
        let mut packet = [0; 256];
        loop {
            let (length, _) = socket.receive(&mut packet).await?;
            let Ok((request, _)) = message::Request::read_from_prefix(&packet[..length]) else {
                return Ok(());
            };
            if request.sequence == 0 {
                self.with(|node| node.take_record(peer.pid, &request));
                continue;
            }
            let mut reply = self.with(|node| node.answer(peer.pid, &request, Pass::First));
            if reply.is_none() {
                let pass = if self.fresh_reading().await { Pass::Fresh } else { Pass::Stale };
                reply = self.with(|node| node.answer(peer.pid, &request, pass));
            }
            if request.kind == Kind::CONTEXT_BEGIN {
                self.reach_driver().await;
            }
            let reply = Reply {
                sequence: request.sequence,
                ..reply.unwrap_or(Reply::bare(Verdict::REFUSED))
            };
            socket.send(reply.as_bytes()).await?;
        }
    }

    async fn reach_driver(&self) {
        if self.with(|node| !node.pending_driver_limits().is_empty()) {
            self.reading_within(DRIVER_PATIENCE).await;
        }
    }

    async fn serve_command(
        &self,
        socket: &Socket,
        peer: Peer,
        on_control: bool,
        packet: &[u8],
    ) -> Result<Answer> {
        let request =
            serde_json::from_slice(packet).context("the monitor does not know this request")?;
        // The control socket's mode lets in only its owner. A tenant may run as that same user.
        let (inside, owned) = self.with(|node| (node.tenant_of(peer.pid), node.owned_by(peer)));
        let is_operator = on_control && inside.is_none();
        ensure!(
            is_operator || peer.pid != 0,
            "this process is in a pid namespace that the monitor cannot see"
        );
        match request {
            Request::Enrol(enrolment) => {
                let id = self.with(|node| {
                    node.retire_tenants();
                    node.enrol(peer, &enrolment)
                })?;
                self.reach_driver().await;
                self.with(|node| node.confirm_gate(id, enrolment.gate)).map(Answer::Done)
            }
            Request::Follow => {
                self.follow(socket, owned.context("this process has no tenant")?).await
            }
            Request::End => {
                self.end(owned.context("the monitor no longer knows this tenant")?).await
            }
            Request::Status => {
                let sight = if is_operator {
                    Some(Sight::All)
                } else {
                    owned.or(inside).map(Sight::Within)
                };
                let sight = sight.context(
                    "this process is in no tenant, and only the monitor's owner sees them all",
                )?;
                let answered = self.fresh_reading().await;
                Ok(Answer::Document(self.with(|node| node.document(sight, answered))))
            }
            Request::Limit { name, limits } => {
                self.fresh_reading().await;
                self.with(|node| {
                    let in_sight = |id: &TenantId| {
                        is_operator
                            || node.ledger.chain(*id).any(|(outer, _)| Some(outer) == inside)
                    };
                    let id = node.ledger.named(&name).filter(in_sight);
                    let id = id.with_context(|| {
                        format!("there is no tenant named {name:?}; `memwarden status` lists them")
                    })?;
                    node.set_limits(id, &limits, is_operator)
                })?;
                self.reach_driver().await;
                Ok(Answer::Done(Vec::new()))
            }
            Request::Bind(_) | Request::Events { .. } | Request::Node => {
                bail!("this build does not know that request")
            }
            Request::Stop if is_operator => {
                socket.answer(&Answer::Done(Vec::new())).await?;
                self.stop();
                std::future::pending().await
            }
            Request::Stop => {
                bail!("only the monitor's owner can stop it, and not from inside a tenant")
            }
        }
    }

    async fn follow(&self, socket: &Socket, tenant: TenantId) -> Result<Answer> {
        let lines = self.with(|node| node.homes.get_mut(&tenant).map(|home| home.notices.follow()));
        let mut lines = lines.context("the tenant has ended")?;
        socket.answer(&Answer::Done(Vec::new())).await?;
        while let Some(line) = lines.recv().await {
            socket.answer(&Answer::Notice(line)).await?;
        }
        Ok(Answer::Done(Vec::new()))
    }

    /// The tenant lives on while anything that the command left behind does.
    async fn end(&self, tenant: TenantId) -> Result<Answer> {
        let answered = self.fresh_reading().await;
        Ok(Answer::Document(self.with(|node| {
            let report = node.document(Sight::Report(tenant), answered);
            if let Some(home) = node.homes.get_mut(&tenant) {
                home.owner = None;
                home.notices.close();
            }
            node.retire_tenants();
            report
        })))
    }
}
