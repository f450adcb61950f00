//! Answers a preload's requests.

use std::sync::atomic::Ordering::Release;
use std::time::Duration;

use memwarden_protocol::message::{Kind, NO_LIMIT, Reply, Request, Verdict};

use super::Node;
use crate::gate::Gate;
use crate::ledger::{Gpu, Holding, Pid, Shortfall, TenantId};
use crate::views::{event, text};

/// How long after a refusal by the kernel an odd error from libcuda is put down to it.
const EXPLAINS_FOR: Duration = Duration::from_secs(5);

/// What is known of NVML when a request is decided.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// It has not been asked. A grant is final, and anything else has to wait for it.
    First,
    Fresh,
    /// It has not answered in time.
    Stale,
}

/// A request, placed.
#[derive(Clone, Copy)]
struct Asker {
    pid: Pid,
    tenant: TenantId,
    gpu: Gpu,
    own_limit: Option<u64>,
}

impl Node {
    /// `None` means: ask NVML, and call again.
    pub(super) fn answer(&mut self, pid: Pid, request: &Request, pass: Pass) -> Option<Reply> {
        self.catch_up();
        if request.kind == Kind::IDENTIFY {
            return Some(self.identify(pid, request.bytes));
        }
        let Some((gpu, tenant)) = self.locate(pid, request) else {
            return Some(Reply::bare(Verdict::UNMANAGED));
        };
        if request.kind == Kind::CONTEXT_CREATED && pass == Pass::First {
            return None;
        }
        let own_limit = Some(request.own_limit).filter(|limit| *limit != NO_LIMIT);
        let asker = Asker { pid, tenant, gpu, own_limit };
        if pass != Pass::First && request.kind != Kind::QUERY {
            self.drop_stale_figures(tenant, gpu, pass == Pass::Fresh);
        }
        self.sync(tenant, gpu, false);
        // Without eBPF, only NVML sees contexts and modules come and go.
        let must_wait = pass == Pass::First && !self.observes(pid) && gpu != self.host();
        let granted = match request.kind {
            Kind::ASK | Kind::TRY => self.lease(asker, request, pass)?,
            Kind::CONTEXT_BEGIN if gpu != self.host() => self.begin_context(asker, pass)?,
            Kind::CONTEXT_CREATED => self.keep_context(asker),
            Kind::CONTEXT_ABANDONED | Kind::MEASURE | Kind::QUERY if must_wait => return None,
            Kind::QUERY if pass == Pass::First && self.has_lagging_figures(asker) => return None,
            Kind::QUERY => true,
            Kind::CONTEXT_ABANDONED | Kind::MEASURE => {
                if request.kind == Kind::CONTEXT_ABANDONED {
                    self.ledger.end_context(pid, gpu);
                }
                self.ledger.holding_mut(pid, gpu).map(Holding::recount_contexts);
                self.wants_reading = true;
                true
            }
            Kind::EXPLAIN => !self.was_refused_by_gate(asker, request.bytes),
            _ => return Some(Reply::bare(Verdict::UNMANAGED)),
        };
        // The kernel learns what is admitted before the process does.
        self.settle(tenant, gpu);
        if request.kind == Kind::QUERY {
            self.let_answer_stand(asker);
        }
        let view = self.ledger.view(pid, gpu, own_limit);
        Some(Reply {
            gpu_index: u16::try_from(gpu).unwrap_or(0),
            gpu_count: u16::try_from(self.cards.len()).unwrap_or(0),
            limit: view.limit.unwrap_or(NO_LIMIT),
            used: view.used,
            ..Reply::bare(if granted { Verdict::GRANTED } else { Verdict::REFUSED })
        })
    }

    /// The GPU that a request is about, and the tenant of its sender.
    pub(super) fn locate(&self, pid: Pid, request: &Request) -> Option<(Gpu, TenantId)> {
        let slot = self.members.get(&pid)?.page.as_ref()?.slots().get(request.slot as usize)?;
        Some((self.gpu_in(slot)?, self.ledger.process(pid)?.tenant))
    }

    /// The driver has refused what the limit allowed. Call it after a fresh reading.
    pub(super) fn note_full_card(&mut self, pid: Pid, record: &Request) {
        let Some((gpu, tenant)) = self.locate(pid, record) else { return };
        let Some(state) = self.cards.get(gpu) else { return };
        let what = if record.bytes == 0 {
            "a context or a module".into()
        } else {
            text::bytes(record.bytes)
        };
        let (who, total) = (self.who(pid, tenant), text::bytes(state.card.total_bytes));
        let used = state.used_bytes.map_or("an unknown part".into(), text::bytes);
        let line = format!(
            "card full: {who} asked for {what} on GPU {gpu}, within its limit, but {used} of the card's {total} is in use"
        );
        self.tell(tenant, event::Kind::CardFull, (Some(pid), gpu), line);
    }

    /// Spares a process its next queries, until the ledger next settles. It must be its tenant's
    /// only one, since it cannot tell when a sibling takes managed memory.
    fn let_answer_stand(&self, asker: Asker) {
        let Asker { pid, tenant, gpu, .. } = asker;
        let mut holdings = self.ledger.holdings(self.ledger.outermost(tenant), gpu);
        if holdings.all(|(other, _)| other == pid) && !self.has_lagging_figures(asker) {
            self.slot(pid, gpu).map(|slot| slot.answer_stands.store(1, Release));
        }
    }

    /// Whether NVML's last word may count memory that has been freed since.
    fn has_lagging_figures(&self, Asker { tenant, gpu, .. }: Asker) -> bool {
        self.ledger
            .holdings(self.ledger.outermost(tenant), gpu)
            .any(|(_, holding)| holding.may_lag())
    }

    /// Tries as things stand, and then with every unspent lease taken back.
    fn attempt<T, E>(
        &mut self,
        asker: Asker,
        decide: impl Fn(&mut Self) -> Result<T, E>,
    ) -> Result<T, E> {
        decide(self).or_else(|_| {
            self.sync(asker.tenant, asker.gpu, true);
            decide(self)
        })
    }

    fn lease(&mut self, asker: Asker, request: &Request, pass: Pass) -> Option<bool> {
        let Asker { pid, gpu, own_limit, .. } = asker;
        match self.attempt(asker, |node| node.ledger.lease(pid, gpu, own_limit)) {
            Ok(bytes) => {
                let granted = self.slot(pid, gpu).is_some_and(|slot| slot.lease.grant(bytes));
                self.read_page(pid, gpu);
                Some(granted)
            }
            Err(_) if pass == Pass::First => None,
            Err(_) if request.kind == Kind::TRY => Some(false),
            Err(shortfall) => Some(self.refuse(asker, &text::bytes(request.bytes), shortfall)),
        }
    }

    fn begin_context(&mut self, asker: Asker, pass: Pass) -> Option<bool> {
        let Asker { pid, gpu, own_limit, .. } = asker;
        match self.attempt(asker, |node| node.ledger.begin_context(pid, gpu, own_limit)) {
            Ok(()) => Some(true),
            Err(_) if pass == Pass::First => None,
            Err(shortfall) => Some(self.refuse(asker, "a context", shortfall)),
        }
    }

    fn keep_context(&mut self, asker: Asker) -> bool {
        let Asker { pid, tenant, gpu, own_limit } = asker;
        let is_measured = |node: &mut Self| {
            node.ledger.budget_mut(tenant, gpu).is_some_and(|budget| budget.context_bytes != 0)
        };
        let was_measured = is_measured(self);
        let outcome = self.attempt(asker, |node| node.ledger.keep_context(pid, gpu, own_limit));
        // A new monitor without this size would let the next context pass the limit, to measure it.
        if !was_measured && is_measured(self) {
            self.save();
        }
        match outcome {
            Ok(()) => true,
            Err((shortfall, bytes)) => {
                self.refuse(asker, &format!("a context of {}", text::bytes(bytes)), shortfall)
            }
        }
    }

    /// Always false, which is the answer.
    fn refuse(
        &mut self,
        Asker { pid, tenant, gpu, .. }: Asker,
        what: &str,
        shortfall: Shortfall,
    ) -> bool {
        self.count_refusal(tenant, pid, gpu, what, shortfall, "limit");
        false
    }

    fn was_refused_by_gate(&mut self, Asker { pid, tenant, gpu, .. }: Asker, status: u64) -> bool {
        // libcuda 580 is reported to turn the driver's refusal, status 0x8D, into this.
        const CUDA_ERROR_UNKNOWN: u64 = 999;
        let refused_at = self.members.get_mut(&pid).and_then(|member| member.refused_at.take());
        let by_kernel = refused_at.is_some_and(|at| at.elapsed() < EXPLAINS_FOR);
        let by_driver = self.ledger.chain(tenant).any(|(id, _)| self.gate(id, gpu) == Gate::Driver);
        by_kernel || (by_driver && status == CUDA_ERROR_UNKNOWN)
    }
}
