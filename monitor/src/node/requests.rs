//! Answers the commands. What a peer may see and change follows from who the kernel says it is.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::mpsc;

use super::documents::Sight;
use super::home::Origin;
use super::socket::{Peer, Socket};
use super::{Ending, Monitor, Node};
use crate::api::{self, Answer, Request};
use crate::ledger::TenantId;
use crate::views::document::Budget;
use crate::views::event::{Event, Filter};

impl Node {
    /// A rule's tenant may be a user's whole session, in which `sudo` must still work.
    fn confines(&self, tenant: TenantId) -> bool {
        self.ledger.chain(tenant).any(|(id, _)| self.homes[&id].papers.origin != Origin::Rule)
    }

    /// A tenant and those within it, each with its start, since an earlier one may have had its name.
    fn names_within(&self, top: TenantId) -> HashMap<String, jiff::Timestamp> {
        let within = self.ledger.tenants().filter(|(id, _)| self.ledger.is_within(*id, top));
        within.map(|(id, tenant)| (tenant.name.clone(), self.homes[&id].papers.since)).collect()
    }
}

impl Monitor {
    pub(super) async fn serve_command(
        &self,
        socket: &Socket,
        peer: Peer,
        on_control: bool,
        packet: &[u8],
    ) -> Result<Answer> {
        api::check_length(packet)?;
        let request =
            serde_json::from_slice(packet).context("the monitor does not know this request")?;
        // The control socket's mode lets in only its owner. A tenant may run as that same user.
        let (inside, owned) = self.with(|node| (node.tenant_of(peer.pid), node.owned_by(peer)));
        let is_operator =
            on_control && !inside.is_some_and(|id| self.with(|node| node.confines(id)));
        ensure!(
            is_operator || peer.pid != 0,
            "this process is in a pid namespace that the monitor cannot see"
        );
        let operator_only = |deed| {
            ensure!(
                is_operator,
                "only the monitor's owner can {deed}, and not from inside a tenant"
            );
            Ok(())
        };
        let own_tenant = || {
            let own = owned.or(inside).context(
                "this process is in no tenant, and only the monitor's owner sees them all",
            );
            (!is_operator).then_some(own).transpose()
        };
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
            Request::Status | Request::Scrape => {
                let sight = own_tenant()?.map_or(Sight::All, Sight::Within);
                let mut document = self.document(sight).await;
                let is_scrape = matches!(request, Request::Scrape);
                if is_operator && is_scrape {
                    self.with(|node| node.add_ended(&mut document));
                }
                for tenant in document.tenants.iter_mut().filter(|_| is_scrape) {
                    tenant.gpus.retain(Budget::is_of_note);
                }
                Ok(Answer::Document(document))
            }
            Request::Node => Ok(Answer::Document(self.with(Node::bare_document))),
            Request::Events { filter, follow } => {
                self.show_events(socket, own_tenant()?, filter, follow).await
            }
            Request::Bind(binding) => {
                operator_only("bind a container")?;
                self.with(|node| node.bind(binding))?;
                // The runtime waits two seconds at most.
                self.reading_within(Duration::from_secs(1)).await;
                Ok(Answer::Done(Vec::new()))
            }
            Request::Mode { mode } => {
                operator_only("change its mode")?;
                self.fresh_reading().await;
                let warnings = self.with(|node| node.set_mode(mode))?;
                self.fresh_reading().await;
                self.reach_driver().await;
                Ok(Answer::Done(warnings))
            }
            Request::Limit { name, limits } => {
                self.fresh_reading().await;
                self.with(|node| {
                    let in_sight = |id: &TenantId| {
                        is_operator || inside.is_some_and(|top| node.ledger.is_within(*id, top))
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
            Request::Stop => {
                operator_only("stop it")?;
                socket.answer(Answer::Done(Vec::new())).await?;
                self.end_with(Ending::Stopped);
                std::future::pending().await
            }
        }
    }

    /// A tenant is shown only its own events, and in them only its own processes.
    async fn show_events(
        &self,
        socket: &Socket,
        top: Option<TenantId>,
        filter: Filter,
        follow: bool,
    ) -> Result<Answer> {
        let show = async |mut event: Event| {
            if let Some(names) = top.map(|top| self.with(|node| node.names_within(top))) {
                if names.get(&event.tenant).is_none_or(|since| event.time < *since) {
                    return Ok(());
                }
                event.holders.retain(|holder| {
                    holder.tenant.as_ref().is_some_and(|name| names.contains_key(name))
                });
            }
            socket.answer(Answer::Event(event)).await
        };
        let turn = if top.is_some() { Some(self.history_turns.acquire().await?) } else { None };
        let (history, mut live) = self.with(|node| node.journal.read());
        let history =
            history.await.context("the events' disk is busy")?.context("cannot read the events")?;
        let ((found, mut past), wanted) = (mpsc::channel(64), filter.clone());
        tokio::task::spawn_blocking(move || {
            history
                .events()
                .filter(|event| wanted.admits(event))
                .try_for_each(|event| found.blocking_send(event).ok())
        });
        while let Some(event) = past.recv().await {
            show(event).await?;
        }
        drop(turn);
        if follow {
            loop {
                let event = tokio::select! {
                    event = live.recv() => event,
                    () = socket.closed() => break,
                };
                match event {
                    Ok(event) if filter.admits(&event) => show(Event::clone(&event)).await?,
                    Ok(_) => {}
                    // It asks again from where it was, and gets the rest from the disk.
                    Err(RecvError::Lagged(_) | RecvError::Closed) => {
                        return Err(io::Error::other("it is behind").into());
                    }
                }
            }
        }
        Ok(Answer::Done(Vec::new()))
    }

    async fn follow(&self, socket: &Socket, tenant: TenantId) -> Result<Answer> {
        let lines = self.with(|node| node.homes.get_mut(&tenant).map(|home| home.notices.follow()));
        let mut lines = lines.context("the tenant has ended")?;
        socket.answer(Answer::Done(Vec::new())).await?;
        while let Some(line) = lines.recv().await {
            socket.answer(Answer::Notice(line)).await?;
        }
        Ok(Answer::Done(Vec::new()))
    }

    /// The tenant lives on while anything that the command left behind does.
    async fn end(&self, tenant: TenantId) -> Result<Answer> {
        let report = self.document(Sight::Report(tenant)).await;
        self.with(|node| {
            if let Some(home) = node.homes.get_mut(&tenant) {
                home.papers.owner = None;
                home.notices.close();
            }
            node.retire_tenants();
        });
        Ok(Answer::Document(report))
    }
}
