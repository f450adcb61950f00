//! Puts together the document that every view shows, a few tenants at a time.

use super::{CardState, Monitor, Node};
use crate::ledger::{Gpu, TenantId};
use crate::views::document::{self, Document};

/// Who is looking.
#[derive(Clone, Copy)]
pub enum Sight {
    All,
    /// One tenant and those within it.
    Within(TenantId),
    /// As `Within`, with the processes that have ended.
    Report(TenantId),
}

impl Monitor {
    /// Reads every witness afresh.
    pub(super) async fn document(&self, sight: Sight) -> Document {
        let shown: Vec<_> = self.with(|node| {
            let is_shown = |id: &TenantId| match sight {
                Sight::All => true,
                Sight::Within(top) | Sight::Report(top) => node.ledger.is_within(*id, top),
            };
            node.ledger.outside_in().into_iter().filter(is_shown).collect()
        });
        let sees_all = matches!(sight, Sight::All);
        let turn = if sees_all { None } else { self.host_turns.acquire().await.ok() };
        let (nvml_answered, ()) = tokio::join!(self.fresh_reading(), async {
            self.measure_hosts(&shown).await;
            drop(turn);
        });
        let mut document = self.with(Node::bare_document);
        if !nvml_answered {
            document.notes.push("NVML has not answered in time".into());
        }
        if sees_all {
            self.with(|node| document.notes.extend(node.notes_on_rules()));
        }
        self.in_turns(shown, |node, id| node.show(&mut document, id, sight, nvml_answered)).await;
        let gates = document.tenants.iter().flat_map(|tenant| &tenant.gpus).map(|gpu| gpu.gate);
        document.gate = gates.min().unwrap_or(document.gate);
        self.with(|node| {
            if sees_all && nvml_answered {
                node.show_cards(&mut document);
            }
            // Whatever has been shown survives a restart.
            node.save_counts();
        });
        document
    }
}

impl Node {
    /// The node without its tenants, and without what its cards hold.
    pub(super) fn bare_document(&mut self) -> Document {
        self.catch_up();
        let card = |(index, state): (Gpu, &CardState)| document::Card {
            index,
            uuid: state.card.uuid_text.clone(),
            name: state.card.name.clone(),
            total_bytes: state.card.total_bytes,
            used_bytes: None,
            unowned_bytes: None,
        };
        let kernel = self.gates.kernel.as_ref();
        Document {
            version: document::VERSION,
            gate: self.own_gate(),
            mode: self.mode.now,
            notes: self.notes(),
            driver_version: self.driver.clone().ok(),
            gaps: kernel.map(|kernel| kernel.gaps().map(|(cause, n)| (cause.into(), n)).collect()),
            cards: self.cards.iter().enumerate().map(card).collect(),
            others: Vec::new(),
            tenants: Vec::new(),
        }
    }

    fn show(&mut self, document: &mut Document, id: TenantId, sight: Sight, nvml_answered: bool) {
        for gpu in self.gpus_of(id) {
            // A reading has just done this for the GPUs.
            if !nvml_answered || gpu == self.host() {
                self.sync(id, gpu, false);
            }
        }
        let Some((mut tenant, home)) =
            self.describe_tenant(id, nvml_answered).zip(self.homes.get(&id))
        else {
            return;
        };
        let remarks = home.papers.weakness.iter().chain(&home.papers.notes);
        document.notes.extend(remarks.map(|note| format!("tenant {:?}: {note}", tenant.name)));
        document.notes.extend(self.members_in(id).filter_map(|one| one.watch.trouble.clone()));
        if matches!(sight, Sight::Report(_)) {
            tenant.processes.extend(home.departed.iter().cloned());
        }
        // The enclosing tenant is not this one's to know.
        tenant.parent = tenant.parent.filter(|_| !document.tenants.is_empty());
        document.tenants.push(tenant);
    }

    /// Adds what is held outside the document's tenants.
    fn show_cards(&self, Document { cards, tenants, others, .. }: &mut Document) {
        for (card, state) in cards.iter_mut().zip(&self.cards) {
            let mut tops = tenants.iter().filter(|tenant| tenant.parent.is_none());
            card.used_bytes = state.used_bytes;
            card.unowned_bytes = state.used_bytes.and_then(|used| {
                tops.try_fold(used, |left, tenant| {
                    Some(left.saturating_sub(tenant.gpus.get(card.index)?.driver_bytes?))
                })
            });
            others.extend(state.others.iter().filter(|_| state.trouble.is_none()).cloned());
        }
    }

    /// Adds the tenants that have ended since the last scrape, unless their names are in use again.
    pub(super) fn add_ended(&mut self, document: &mut Document) {
        let ended = self.ended.drain(..).map(|(_, tenant)| tenant);
        document.tenants.extend(ended.filter(|tenant| self.ledger.named(&tenant.name).is_none()));
    }
}
