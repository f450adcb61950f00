//! The node, a tenant and a process, as the views show them.

use super::{CardState, Node};
use crate::ledger::{Budget, Gpu, Holding, Pid, TenantId};
use crate::views::document::{self, Mode};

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

    pub(super) fn describe_tenant(
        &self,
        id: TenantId,
        nvml_answered: bool,
    ) -> Option<document::Tenant> {
        let (tenant, home) = (self.ledger.tenant(id)?, self.homes.get(&id)?);
        let (papers, pinned) = (&home.papers, tenant.budgets.get(self.host())?);
        let is_observed = self.is_observed(id);
        let budget = |(gpu, (budget, card)): (Gpu, (&Budget, &CardState))| {
            let holdings: Vec<_> = self.ledger.holdings(id, gpu).collect();
            let sum = |figure: fn(&Holding) -> u64| {
                holdings.iter().fold(0_u64, |sum, (_, holding)| sum.saturating_add(figure(holding)))
            };
            let is_read = nvml_answered
                && card.trouble.is_none()
                && holdings.iter().all(|(_, holding)| holding.driver().is_some());
            let driver = is_read.then(|| sum(|holding| holding.driver().unwrap_or(0)));
            let is_observed = is_observed && holdings.iter().all(|(pid, _)| self.observes(*pid));
            let observed = is_observed.then(|| sum(|holding| holding.observed().unwrap_or(0)));
            let is_reported = holdings.iter().any(|(_, holding)| holding.is_preloaded());
            document::Budget {
                index: gpu,
                uuid: card.card.uuid_text.clone(),
                gate: self.gate(id, gpu),
                limit_bytes: budget.limit,
                ceiling_bytes: tenant.ceiling(gpu),
                used_bytes: (is_reported || is_read || is_observed).then(|| sum(Holding::used)),
                peak_bytes: budget.peak,
                reported_bytes: sum(Holding::reported),
                observed_bytes: observed,
                driver_bytes: driver,
                managed_bytes: sum(Holding::managed),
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

    pub(super) fn describe_process(&self, pid: Pid) -> Option<document::Process> {
        let (member, process) = (self.members.get(&pid)?, self.ledger.process(pid)?);
        Some(document::Process {
            pid,
            command: member.command.clone(),
            preloaded: if process.alive { member.page.is_some() } else { member.had_preload },
            used_bytes: process
                .holdings
                .range(self.gpus())
                .map(|(_, holding)| holding.used())
                .fold(0, u64::saturating_add),
            large_allocations: member.records.allocations,
            large_frees: member.records.frees,
        })
    }
}
