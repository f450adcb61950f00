//! Audit and enforcement, and the switch between them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Node;
use crate::ledger::{Gpu, TenantId};
use crate::views::document::Mode;
use crate::views::event::Kind;
use crate::views::text::bytes;

/// `memwarden mode` holds across restarts, until the config file's own value changes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Modes {
    pub now: Mode,
    pub configured: Mode,
}

impl Node {
    pub(super) fn configure_mode(&mut self, mode: Mode) -> Result<()> {
        if std::mem::replace(&mut self.mode.configured, mode) == mode {
            return Ok(());
        }
        self.set_mode(mode).map(drop)
    }

    /// Audit frees every tenant at once. Enforcement starts as after a lowered limit, so it kills
    /// no one for what they hold. Returns what the operator should be told.
    pub(super) fn set_mode(&mut self, mode: Mode) -> Result<Vec<String>> {
        tracing::info!(?mode, "switching");
        self.mode.now = mode;
        let (mut left_out, mut outcome) = (0, Ok(()));
        for id in self.ledger.tenants().map(|(id, _)| id).collect::<Vec<_>>() {
            let only_observed = self.homes[&id].papers.only_observed;
            left_out += usize::from(only_observed && mode == Mode::Enforce);
            outcome = outcome.and(self.set_audited(id, only_observed || mode == Mode::Audit));
        }
        self.save();
        let warning = format!(
            "{left_out} container(s) started in audit mode, and stay audited until they start again"
        );
        outcome.map(|()| (left_out > 0).then_some(warning).into_iter().collect())
    }

    fn set_audited(&mut self, id: TenantId, audited: bool) -> Result<()> {
        let Some(tenant) = self.ledger.tenant_mut(id).filter(|tenant| tenant.audited != audited)
        else {
            return Ok(());
        };
        tenant.audited = audited;
        let limits = tenant.budgets.iter().map(|budget| budget.limit).enumerate();
        let (limits, thaws): (Vec<_>, _) = (limits.collect(), tenant.frozen);
        self.change_limits(id, &limits, true)?;
        if thaws { self.set_frozen(id, false) } else { Ok(()) }
    }

    /// Tells when an audited tenant passes its limit.
    pub(super) fn audit(&mut self, id: TenantId, gpu: Gpu) {
        let Some((used, limit)) = self.ledger.audit(id, gpu) else { return };
        let name = self.ledger.tenant(id).map_or("", |tenant| &tenant.name);
        let (used, limit, place) = (bytes(used), bytes(limit), self.place(gpu));
        let line = format!(
            "audit: tenant {name:?} holds {used} {place}, and would have been refused at its limit of {limit}"
        );
        self.tell(id, Kind::WouldRefuse, (None, gpu), line);
    }
}
