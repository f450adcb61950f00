//! Who decides a request: the monitor if it answers, or else the process itself.

use core::sync::atomic::Ordering::Relaxed;

use memwarden_protocol::hami::{self, Card};
use memwarden_protocol::message::{Kind, NO_LIMIT, Reply, Request, Verdict};
use memwarden_protocol::{REFUSING_GATE_MARK, UNINSTALLED_MARK};

use crate::alone::Alone;
use crate::gpu::Gpu;
use crate::process::{Process, Session};
use crate::{environment, link, pools, watch};

/// What is known of one GPU's limit. Valid when zeroed, and guarded by the session's lock.
pub struct Standing {
    /// The environment's limit, once the GPU's number is known.
    own_limit: Option<core::num::NonZeroU64>,
    /// The monitor's last limit, or zero if it has never answered.
    last_limit: u64,
    /// What the monitor last counted beyond the preload's own count.
    last_others: u64,
    /// The last query: the card's free memory and the preload's count then, and the answer.
    queried_at: [u64; 2],
    answer: [u64; 2],
    alone: Alone,
}

/// The limit, and how much of it is used.
pub fn query(gpu: &Gpu, card_free: u64) -> [u64; 2] {
    let now = [card_free, gpu.counted()];
    let stands = gpu.slot.answer_stands.load(Relaxed) != 0;
    let kept = gpu.standing.with(|last| (stands && last.queried_at == now).then_some(last.answer));
    kept.unwrap_or_else(|| {
        pools::publish(gpu);
        let Reply { limit, used, .. } = ask(gpu, Kind::QUERY, 0);
        gpu.standing.with(|last| (last.queried_at, last.answer) = (now, [limit, used]));
        [limit, used]
    })
}

/// Decides a request. It never fails: with nobody to ask, the answer is a refusal.
pub fn ask(gpu: &Gpu, kind: Kind, bytes: u64) -> Reply {
    gpu.process.link.with(|session| {
        let reply = gpu.standing.with(|standing| {
            if gpu.is_host() {
                standing.learn_host_limit(session);
            }
            let heard = if gpu.process.has_monitor() {
                standing.ask_monitor(session, gpu, kind, bytes)
            } else {
                None
            };
            heard.unwrap_or_else(|| standing.decide(session, gpu, kind, bytes))
        });
        watch::introduce(&gpu.process, session);
        reply
    })
}

/// Asks the monitor whose pid this is. `None` if it is away.
pub fn identify(process: &Process, pid: u64) -> Option<Reply> {
    process
        .link
        .with(|session| session.ask(process, Request::new(Kind::IDENTIFY, 0, pid), false, None))
}

/// Reports to the monitor without waiting.
pub fn tell(gpu: &Gpu, kind: Kind, bytes: u64) {
    if gpu.managed_by_monitor.load(Relaxed) {
        link::tell(&request(gpu, kind, bytes, NO_LIMIT));
    }
}

fn request(gpu: &Gpu, kind: Kind, bytes: u64, own_limit: u64) -> Request {
    Request { own_limit, ..Request::new(kind, gpu.number().into(), bytes) }
}

fn wants_memory(kind: Kind) -> bool {
    matches!(kind, Kind::ASK | Kind::TRY | Kind::CONTEXT_BEGIN)
}

impl Standing {
    fn learn_own_limit(&mut self, session: &Session, card: Card) {
        let limit = session.limits.on(card, environment::variable(hami::DEVICE_LIST));
        self.own_limit = core::num::NonZeroU64::new(limit.unwrap_or(NO_LIMIT));
    }

    /// HAMi's variables are not about the host. Every reply says whether the monitor limits it, so
    /// a process need not wait for an absent one only to learn that it does not.
    fn learn_host_limit(&mut self, session: &Session) {
        self.own_limit = Some(core::num::NonZeroU64::MAX);
        if session.flags & Reply::LIMITS_PINNED == 0 && session.has_heard {
            self.last_limit = NO_LIMIT;
        } else if self.last_limit == NO_LIMIT {
            self.last_limit = 0;
        }
    }

    /// `None` where the process is to decide for itself.
    fn ask_monitor(
        &mut self,
        session: &mut Session,
        gpu: &Gpu,
        kind: Kind,
        bytes: u64,
    ) -> Option<Reply> {
        let patient = wants_memory(kind) && self.last_limit != NO_LIMIT;
        let send = |session: &mut Session, kind, own_limit| {
            session.ask(&gpu.process, request(gpu, kind, bytes, own_limit), patient, None)
        };
        // Which of HAMi's variables applies depends on the GPU's number, which the monitor knows.
        if self.own_limit.is_none() && session.limits.any() {
            let Some(reply) = send(session, Kind::QUERY, NO_LIMIT) else {
                return self.while_away(session, gpu, kind);
            };
            if reply.gpu_count != 0 {
                let (index, count) = (reply.gpu_index.into(), reply.gpu_count.into());
                self.learn_own_limit(session, Card { uuid: gpu.slot.uuid(), index, count });
            }
        }
        let Some(reply) = send(session, kind, self.own_limit.map_or(NO_LIMIT, Into::into)) else {
            return self.while_away(session, gpu, kind);
        };
        let is_managed = reply.verdict != Verdict::UNMANAGED;
        gpu.managed_by_monitor.store(is_managed, Relaxed);
        self.last_limit = reply.limit;
        self.last_others = reply.used.saturating_sub(gpu.counted());
        is_managed.then_some(reply)
    }

    fn while_away(&mut self, session: &Session, gpu: &Gpu, kind: Kind) -> Option<Reply> {
        if session.run_dir.look_for(UNINSTALLED_MARK).is_ok() {
            self.last_limit = NO_LIMIT;
        }
        if self.last_limit == NO_LIMIT {
            return None;
        }
        // A gate sees only video memory.
        let is_unseen = gpu.uses_managed.load(Relaxed) || (gpu.is_host() && session.has_heard);
        let gate_refuses = session.run_dir.look_for(REFUSING_GATE_MARK).is_ok();
        if gate_refuses && (kind == Kind::EXPLAIN || (wants_memory(kind) && !is_unseen)) {
            return None;
        }
        Some(Reply {
            limit: if self.last_limit == 0 { NO_LIMIT } else { self.last_limit },
            used: self.last_others.saturating_add(gpu.counted()),
            ..Reply::bare(if wants_memory(kind) { Verdict::REFUSED } else { Verdict::GRANTED })
        })
    }

    fn decide(&mut self, session: &mut Session, gpu: &Gpu, kind: Kind, bytes: u64) -> Reply {
        if self.own_limit.is_none() && session.limits.any() {
            let card = self.alone.card(gpu);
            self.learn_own_limit(session, card);
        }
        let own_limit = self.own_limit.map_or(NO_LIMIT, Into::into);
        let behind_gate = gpu.process.has_monitor() && self.last_limit != NO_LIMIT;
        if own_limit != NO_LIMIT
            && !behind_gate
            && !core::mem::replace(&mut session.said_alone, true)
        {
            Alone::announce();
        }
        if kind == Kind::EXPLAIN {
            // The driver could not reach the kernel, and the gate is the likely reason.
            const OPERATING_SYSTEM: u64 = 304;
            let refused = behind_gate && bytes == OPERATING_SYSTEM;
            return Reply::bare(if refused { Verdict::REFUSED } else { Verdict::GRANTED });
        }
        let limit = if self.last_limit == 0 { own_limit } else { own_limit.min(self.last_limit) };
        self.alone.decide(gpu, kind, bytes, limit, own_limit != NO_LIMIT)
    }
}
