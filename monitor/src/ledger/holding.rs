//! One process on one GPU, by its three witnesses.
//!
//! The preload's count is always current, and the others lag or miss things. So each of those is
//! kept as an overhead on top of the preload's count. When nothing is on the move, the result is
//! the largest of the three.

use memwarden_protocol::BLOCK_BYTES;
use memwarden_protocol::overhead::{Mark, Overhead};
use memwarden_protocol::page::Balance;

/// How much the kernel lets a process grow while it makes a context, whose size nobody knows yet.
pub const CONTEXT_ALLOWANCE_BYTES: u64 = 4 << 30;

/// A reading of a slot of the process's page. See [`memwarden_protocol::page::Slot`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    pub balance: Balance,
    pub held: u64,
    pub managed: u64,
    pub pooled: u64,
    pub handed: u64,
    pub high: u64,
    pub contexts: u64,
    pub making: u64,
}

#[derive(Debug, Default)]
struct Witness {
    figure: Option<u64>,
    overhead: Overhead,
    /// The part of the overhead that stays until the process says otherwise: not its pools.
    steady: u64,
}

/// Contexts in the making.
#[derive(Clone, Copy, Debug)]
pub(super) struct Creating {
    pub count: u64,
    /// The overhead before them.
    pub base: u64,
    pub reserved: u64,
}

#[derive(Debug, Default)]
pub struct Holding {
    /// `None` for a process with no preload.
    report: Option<Report>,
    observed: Witness,
    driver: Witness,
    pub(super) creating: Option<Creating>,
    /// What NVML saw beyond eBPF, at its last reading.
    inner: u64,
    pub(super) has_context: bool,
    /// Its process has died or replaced its program since NVML was last asked.
    awaits_reading: bool,
    pub(super) admitted: u64,
    /// The most that was admitted at any time since NVML was last asked.
    pub(super) admitted_high: u64,
    /// NVML's figure when it was last looked at for a breach.
    pub(super) judged: u64,
    /// The least and the most that it surely held since the ledger last settled.
    pub(super) trough: u64,
    pub(super) crest: u64,
    /// The crest of a page's first reading, which can date from any time.
    pub(super) first_crest: u64,
}

impl Holding {
    pub fn take_report(&mut self, report: Report) {
        let handed = self.report.map_or(0, |before| report.handed.saturating_sub(before.handed));
        self.observed.overhead.hand_over(handed);
        self.driver.overhead.hand_over(handed);
        let is_first = self.report.replace(report).is_none();
        self.has_context |= report.contexts > 0;
        self.limit_creating(report.making);
        let high = report.high.saturating_add(self.steady());
        let crest = if is_first { &mut self.first_crest } else { &mut self.crest };
        *crest = high.max(*crest);
        self.trough = self.trough.min(self.sure());
    }

    /// A request that the process has given up on may be granted late, and nothing would end it.
    pub(super) fn limit_creating(&mut self, most: u64) {
        self.creating = self.creating.filter(|_| most > 0).map(|creating| {
            if creating.count <= most {
                return creating;
            }
            Creating {
                count: most,
                reserved: creating.reserved / creating.count * most,
                ..creating
            }
        });
    }

    /// Takes in eBPF's figure, read between `mark` and the moment when the page showed `begun`.
    pub fn take_observed(&mut self, mark: Mark, figure: u64, begun: u64) {
        self.observed.take(mark, figure, begun, self.report);
    }

    /// As [`Holding::take_observed`], from NVML.
    pub fn take_driver(&mut self, mark: Mark, figure: u64, begun: u64) {
        self.driver.take(mark, figure, begun, self.report);
        self.inner = self.driver.overhead.0.saturating_sub(self.observed.overhead.0);
    }

    /// Call it just before NVML is asked.
    pub fn start_reading(&mut self) {
        (self.admitted_high, self.awaits_reading) = (self.admitted(), false);
    }

    pub const fn awaits_reading(&self) -> bool {
        self.awaits_reading
    }

    /// NVML has not answered, so whatever may have been freed since its last answer is left out.
    pub fn leave_out_driver(&mut self) {
        let pooled = self.report.map(|report| report.pooled);
        let kept = pooled.map_or(0, |pooled| self.driver.steady.saturating_add(pooled));
        self.driver.overhead = Overhead(self.driver.overhead.0.min(kept));
        self.driver.figure = None;
    }

    /// The process says that a context or a module has come or gone.
    pub fn recount_contexts(&mut self) {
        self.has_context = self.report.is_some_and(|report| report.contexts > 0);
    }

    /// Its open file may live on in a child, so its memory counts until NVML says that it is gone.
    pub(super) fn end_lease(&mut self) {
        let footprint = self.video();
        let figure = self.driver.figure;
        let driver =
            Witness { figure, overhead: Overhead(figure.map_or(0, |_| footprint)), steady: 0 };
        *self = Self {
            driver,
            awaits_reading: true,
            judged: self.judged.max(footprint),
            ..Self::default()
        };
    }

    pub(super) fn start_swing(&mut self) {
        (self.trough, self.crest, self.first_crest) = (self.sure(), self.sure(), 0);
    }

    pub const fn is_making_context(&self) -> bool {
        self.creating.is_some()
    }

    pub fn is_preloaded(&self) -> bool {
        self.report.is_some()
    }

    pub(super) fn page(&self) -> Report {
        self.report.unwrap_or_default()
    }

    pub(super) fn overhead(&self) -> u64 {
        let known =
            [&self.observed, &self.driver].map(|w| w.figure.is_some().then_some(w.overhead.0));
        // With no witness at all, the pools' last word is all that there is.
        let blind =
            self.driver.overhead.0.min(self.driver.steady.saturating_add(self.page().pooled));
        known[0].unwrap_or(0).max(known[1].unwrap_or(blind))
    }

    fn steady(&self) -> u64 {
        self.observed.steady.max(self.driver.steady)
    }

    fn video(&self) -> u64 {
        self.page().held.saturating_add(self.overhead()).max(self.observed().unwrap_or(0))
    }

    /// Its true footprint. A lease is never part of it.
    pub fn used(&self) -> u64 {
        self.video().saturating_add(self.managed())
    }

    /// The part of [`Holding::used`] that cannot be stale, for peaks.
    pub(super) fn sure(&self) -> u64 {
        let page = self.page();
        page.held.saturating_add(page.managed).saturating_add(self.steady())
    }

    /// What it uses, is allocating and may still spend, were it granted `more`.
    pub(super) fn commitment(&self, more: u64) -> u64 {
        let reserved = self.creating.map_or(0, |c| c.base.saturating_add(c.reserved));
        // A process in debt may be trying a block, which it gives back unless it is granted.
        let kept = self.used().saturating_sub(self.debt().min(BLOCK_BYTES));
        self.commitment_over(self.overhead().max(reserved), more).max(kept)
    }

    /// As [`Holding::commitment`], with contexts in the making at no more than their reservation.
    pub(super) fn settled_commitment(&self) -> u64 {
        match self.creating {
            Some(creating) => {
                self.commitment_over(creating.base.saturating_add(creating.reserved), 0)
            }
            None => self.commitment(0),
        }
    }

    fn commitment_over(&self, overhead: u64, more: u64) -> u64 {
        self.page().balance.allowed.saturating_add(more).saturating_add(overhead)
    }

    /// What the preload is asking for.
    pub fn debt(&self) -> u64 {
        self.page().balance.debt()
    }

    /// How far it may grow with no breach, whatever its siblings do. The extra block is for a small
    /// buffer that the preload tries and takes back.
    pub fn admitted(&self) -> u64 {
        let context = if self.creating.is_some() { CONTEXT_ALLOWANCE_BYTES } else { 0 };
        self.report.map_or(0, |_| self.admitted.saturating_add(BLOCK_BYTES + context))
    }

    pub(super) fn admit(&mut self, bytes: u64) {
        self.admitted = bytes;
        self.admitted_high = self.admitted_high.max(self.admitted());
    }

    pub fn managed(&self) -> u64 {
        self.page().managed
    }

    /// The preload's own figure. Pools may have shrunk since it asked them.
    pub fn reported(&self) -> u64 {
        let page = self.page();
        let pooled = page.pooled.min(self.overhead());
        page.held.saturating_add(page.managed).saturating_add(pooled)
    }

    pub fn observed(&self) -> Option<u64> {
        self.observed.figure
    }

    pub fn driver(&self) -> Option<u64> {
        self.driver.figure
    }

    /// Whether NVML's last figure may count memory that eBPF has seen freed since.
    pub fn may_lag(&self) -> bool {
        let (observed, driver) = (self.observed.overhead.0, self.driver.overhead.0);
        driver > observed.saturating_add(self.inner)
    }

    /// Whether a witness sees less than the preload claims, as after an `exec`.
    pub fn claims_too_much(&self) -> bool {
        let page = self.page();
        let seen = self.observed().max(self.driver());
        seen.is_some_and(|seen| seen < page.held || (seen == 0 && page.balance.allowed > 0))
    }
}

impl Witness {
    fn take(&mut self, mark: Mark, figure: u64, begun: u64, report: Option<Report>) {
        self.figure = Some(figure);
        self.overhead.witness(mark, figure, begun);
        let steady = report.map_or(0, |report| self.overhead.0.saturating_sub(report.pooled));
        self.steady = if begun == mark.ended { steady } else { self.steady.min(steady) };
    }
}
