//! Fills in the document that every view shows.

use super::{CardState, Node};
use crate::ledger::{Budget, Gpu, Holding, TenantId};
use crate::views::document::{self, Document, Mode};

/// Who is looking.
#[derive(Clone, Copy)]
pub enum Sight {
    All,
    /// The node without its tenants.
    Node,
    /// One tenant and those within it.
    Within(TenantId),
    /// As `Within`, with the processes that have ended.
    Report(TenantId),
}

impl Node {
    /// Why the node's gate is not the strongest, and what else is amiss.
    pub(super) fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        notes.extend(
            self.driver.as_ref().err().map(|cause| format!("no NVIDIA driver was found: {cause}")),
        );
        for causes in self.gates.passed_over.chunk_by(|a, b| a.1 == b.1) {
            let gates: Vec<_> = causes.iter().map(|(gate, _)| gate.name()).collect();
            notes.push(format!("no {} gate: {}", gates.join(" or "), causes[0].1));
        }
        notes.extend(
            self.gates
                .unpinned
                .iter()
                .map(|cause| format!("the gate will not outlive the monitor: {cause}")),
        );
        notes.extend(self.store.iter().filter_map(|store| store.trouble.clone()));
        notes.extend(self.journal.trouble());
        notes.extend(crate::containers::notes());
        for (gpu, card) in self.cards.iter().enumerate() {
            notes.extend(card.trouble.clone());
            if card.card.is_lost {
                notes.push(format!("GPU {gpu}'s UUID is unknown, and its size is a guess"));
            }
            if card.only_reports() {
                let mode = if card.has_mps { "MPS" } else { "MIG" };
                notes.push(format!("GPU {gpu} is under {mode}, where breaches are only reported"));
            }
        }
        notes
    }

    pub(super) fn document(&mut self, sight: Sight, nvml_answered: bool) -> Document {
        self.catch_up();
        let is_shown = |id: &TenantId| match sight {
            Sight::All => true,
            Sight::Node => false,
            Sight::Within(top) | Sight::Report(top) => self.ledger.is_within(*id, top),
        };
        let shown: Vec<_> = self.ledger.outside_in().into_iter().filter(is_shown).collect();
        let sees_all = matches!(sight, Sight::All);
        // A reading has just done this.
        for id in shown.iter().filter(|_| !nvml_answered) {
            for gpu in self.gpus_of(*id) {
                self.sync(*id, gpu, false);
            }
        }
        let mut notes = self.notes();
        if !nvml_answered && !matches!(sight, Sight::Node) {
            notes.push("NVML has not answered in time".into());
        }
        notes.extend(sees_all.then(|| self.notes_on_rules()).into_iter().flatten());
        let mut tenants = Vec::new();
        for id in shown {
            self.measure_host(id);
            if self.gpus_of(id).contains(&self.host()) {
                self.sync(id, self.host(), false);
            }
            for gpu in self.gpus() {
                let used = self.ledger.sum(id, gpu, Holding::used);
                if let Some(budget) = self.ledger.budget_mut(id, gpu) {
                    budget.peak = budget.peak.max(used);
                }
            }
            let Some((mut described, home)) =
                self.describe_tenant(id, nvml_answered).zip(self.homes.get(&id))
            else {
                continue;
            };
            let remarks = home.papers.weakness.iter().chain(&home.papers.notes);
            notes.extend(remarks.map(|note| format!("tenant {:?}: {note}", described.name)));
            notes.extend(self.members_in(id).filter_map(|member| member.watch.trouble.clone()));
            if matches!(sight, Sight::Report(_)) {
                described.processes.extend(home.departed.iter().cloned());
            }
            // The enclosing tenant is not this one's to know.
            described.parent = described.parent.filter(|_| !tenants.is_empty());
            tenants.push(described);
        }
        // Whatever has been shown survives a restart.
        if !tenants.is_empty() {
            self.save();
        }

        let in_use = tenants.iter().flat_map(|tenant| &tenant.gpus).map(|gpu| gpu.gate).min();
        let card = |(index, state): (Gpu, &CardState)| {
            let used_bytes = state.used_bytes.filter(|_| nvml_answered && sees_all);
            let mut tops = tenants.iter().filter(|tenant| tenant.parent.is_none());
            let unowned = |used| {
                tops.try_fold(used, |left: u64, tenant| {
                    Some(left.saturating_sub(tenant.gpus.get(index)?.driver_bytes?))
                })
            };
            document::Card {
                index,
                uuid: state.card.uuid_text.clone(),
                name: state.card.name.clone(),
                total_bytes: state.card.total_bytes,
                used_bytes,
                unowned_bytes: used_bytes.and_then(unowned),
            }
        };
        let read_cards =
            self.cards.iter().filter(|card| sees_all && nvml_answered && card.trouble.is_none());
        Document {
            version: document::VERSION,
            gate: in_use.unwrap_or(self.own_gate()),
            mode: self.mode.now,
            notes,
            driver_version: self.driver.clone().ok(),
            gaps: self
                .gates
                .kernel
                .as_ref()
                .map(|kernel| kernel.gaps().map(|(cause, n)| (cause.into(), n)).collect()),
            cards: self.cards.iter().enumerate().map(card).collect(),
            others: read_cards.flat_map(|card| card.others.iter().cloned()).collect(),
            tenants,
        }
    }

    /// Adds the tenants that have ended since the last scrape, unless their names are in use again.
    pub(super) fn add_ended(&mut self, document: &mut Document) {
        let ended = self.ended.drain(..).map(|(_, tenant)| tenant);
        document.tenants.extend(ended.filter(|tenant| self.ledger.named(&tenant.name).is_none()));
    }

    pub(super) fn describe_tenant(
        &self,
        id: TenantId,
        nvml_answered: bool,
    ) -> Option<document::Tenant> {
        let (tenant, home) = (self.ledger.tenant(id)?, self.homes.get(&id)?);
        let (papers, pinned) = (&home.papers, tenant.budgets.get(self.host())?);
        let sum = |gpu, figure: fn(&Holding) -> u64| self.ledger.sum(id, gpu, figure);
        let budget = |(gpu, (budget, card)): (Gpu, (&Budget, &CardState))| {
            let mut holdings = self.ledger.holdings(id, gpu);
            let driver = holdings
                .try_fold(0_u64, |sum, (_, holding)| Some(sum.saturating_add(holding.driver()?)));
            let driver = driver.filter(|_| nvml_answered && card.trouble.is_none());
            let is_observed = self.is_observed(id)
                && self.ledger.holdings(id, gpu).all(|(pid, _)| self.observes(pid));
            let observed = is_observed.then(|| sum(gpu, |holding| holding.observed().unwrap_or(0)));
            let is_reported =
                self.ledger.holdings(id, gpu).any(|(_, holding)| holding.is_preloaded());
            document::Budget {
                index: gpu,
                uuid: card.card.uuid_text.clone(),
                gate: self.gate(id, gpu),
                limit_bytes: budget.limit,
                ceiling_bytes: tenant.ceiling(gpu),
                used_bytes: (is_reported || driver.or(observed).is_some())
                    .then(|| sum(gpu, Holding::used)),
                peak_bytes: budget.peak,
                reported_bytes: sum(gpu, Holding::reported),
                observed_bytes: observed,
                driver_bytes: driver,
                managed_bytes: sum(gpu, Holding::managed),
                refusals: budget.refusals,
                breaches: budget.breaches,
                would_refuse: budget.would_refuse,
            }
        };
        Some(document::Tenant {
            name: tenant.name.clone(),
            parent: tenant
                .parent
                .and_then(|parent| self.ledger.tenant(parent))
                .map(|parent| parent.name.clone()),
            on_breach: tenant.policy,
            frozen: tenant.frozen,
            breaches: tenant.budgets.iter().map(|budget| budget.breaches).sum(),
            pinned_bytes: self.pinned_bytes(id),
            pinned_observed_bytes: self.pinned_observed_bytes(id),
            pinned_peak_bytes: pinned.peak,
            pinned_refusals: pinned.refusals,
            pinned_limit_bytes: pinned.limit,
            pinned_unmapped_bytes: self.pinned_unmapped_bytes(id),
            host_bytes: home.host.map(|found| found.used),
            host_peak_bytes: home.host.map(|_| home.host_peak),
            host_limit_bytes: home.host.and_then(|found| found.limit),
            pod: papers.pod.clone(),
            mode: if tenant.audited { Mode::Audit } else { Mode::Enforce },
            ended: false,
            wants_compute_limit: papers.wants_compute_limit,
            gpus: tenant.budgets.iter().zip(&self.cards).enumerate().map(budget).collect(),
            processes: tenant.members().filter_map(|pid| self.describe_process(pid)).collect(),
        })
    }
}
