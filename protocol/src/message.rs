//! Packets between a preload and the monitor, on a `SOCK_SEQPACKET` socket.
//!
//! A reader takes the prefix that it knows, so a later version may append fields. A request of an
//! unknown kind is answered [`Verdict::UNMANAGED`].

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The version that this preload speaks.
pub const VERSION: u32 = 1;

/// Stands for "none" in a limit field.
pub const NO_LIMIT: u64 = u64::MAX;

/// While it answers requests, the monitor sets the modification time of the clients' socket this
/// often. A preload that has waited long learns from that whether to go on waiting.
pub const PULSE_MS: u32 = 1000;

/// What a [`Request`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Kind(pub u32);

impl Kind {
    /// First on a connection, with the page's descriptor. `slot` is the version, and `bytes` the
    /// page's address.
    pub const HELLO: Self = Self(1);
    /// Asks for the limit and the use.
    pub const QUERY: Self = Self(2);
    /// Asks that the debt in the slot's lease be covered, or be refused for good.
    pub const ASK: Self = Self(3);
    /// Like `ASK`, but the process has more to try, so a "no" is not a refusal.
    pub const TRY: Self = Self(4);
    /// Asks leave to create a context.
    pub const CONTEXT_BEGIN: Self = Self(5);
    /// The context exists. If the answer is a refusal, the process destroys it.
    pub const CONTEXT_CREATED: Self = Self(6);
    /// Ends a `CONTEXT_BEGIN` that left no context behind.
    pub const CONTEXT_ABANDONED: Self = Self(7);
    /// Memory that only the other witnesses see has come or gone.
    pub const MEASURE: Self = Self(8);
    /// A record of one large allocation.
    pub const ALLOCATED: Self = Self(9);
    /// A record of one large free, with the `bytes` of its `ALLOCATED`.
    pub const FREED: Self = Self(10);
    /// The driver failed in an odd way. The answer is a refusal if the gate caused that.
    pub const EXPLAIN: Self = Self(11);
    /// Asks whose pid `bytes` is, as the process's NVML gave it. For a process of the same tenant
    /// the answer is a grant, and `used` is its pid as the asker knows it.
    pub const IDENTIFY: Self = Self(12);
    /// Comes once on each connection, with the process's userfaultfd if it could make one. A
    /// `REGISTERED` follows for each range that is registered already.
    pub const WATCHING: Self = Self(13);
    /// The `bytes` at `address` are pinned by `cuMemHostRegister`. It may be said twice.
    pub const REGISTERED: Self = Self(14);
    /// The range that starts at `address` is pinned no more.
    pub const UNREGISTERED: Self = Self(15);
    /// The range at `address` is registered but cannot be watched. `bytes` is the `errno`.
    pub const UNWATCHED: Self = Self(16);
    /// The `bytes` at `address` were unmapped, moved or discarded, and the standby reader took that
    /// event in the monitor's stead. They need not be registered ones.
    pub const UNMAPPED: Self = Self(17);
    /// A record that the driver itself had no memory for `bytes`, which were admitted. Zero stands
    /// for a context or a module.
    pub const CARD_FULL: Self = Self(18);
}

/// From the preload.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Request {
    pub kind: Kind,
    /// Which slot of the page, and so which GPU.
    pub slot: u32,
    /// Repeated in the reply. Zero asks for no reply.
    pub sequence: u64,
    /// What the program asked for, where that applies.
    pub bytes: u64,
    /// The limit in the process's own environment. It can only narrow.
    pub own_limit: u64,
    /// Where a range of host memory starts, where that applies.
    pub address: u64,
}

impl Request {
    /// One that asks for no reply and narrows no limit.
    pub const fn new(kind: Kind, slot: u32, bytes: u64) -> Self {
        Self { kind, slot, sequence: 0, bytes, own_limit: NO_LIMIT, address: 0 }
    }
}

/// The monitor's decision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub struct Verdict(pub u32);

impl Verdict {
    pub const GRANTED: Self = Self(1);
    pub const REFUSED: Self = Self(2);
    /// The process is in no tenant, or the monitor does not know that GPU.
    pub const UNMANAGED: Self = Self(3);
}

/// From the monitor.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Reply {
    pub sequence: u64,
    pub verdict: Verdict,
    /// The GPU's index in the monitor's NVML.
    pub gpu_index: u16,
    /// How many GPUs the monitor's NVML sees.
    pub gpu_count: u16,
    /// The lowest limit that applies, or [`NO_LIMIT`].
    pub limit: u64,
    /// The limit less what the process could still get.
    pub used: u64,
    /// What holds for the process, whichever slot it asked about: the `Reply::*_PINNED` bits.
    pub flags: u64,
}

impl Reply {
    /// The process is to hand over a userfaultfd, and report what it registers.
    pub const WATCHES_PINNED: u64 = 1;
    /// A limit on pinned memory applies, so none is to be had on trust while the monitor is away.
    pub const LIMITS_PINNED: u64 = 2;

    /// A verdict that says nothing of limits.
    pub const fn bare(verdict: Verdict) -> Self {
        Self {
            sequence: 0,
            verdict,
            gpu_index: 0,
            gpu_count: 0,
            limit: NO_LIMIT,
            used: 0,
            flags: 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_bytes() {
        let request =
            Request { sequence: 5, own_limit: 7, address: 8, ..Request::new(Kind::ASK, 2, 6) };
        assert_eq!(request.as_bytes(), [2_u64 << 32 | 3, 5, 6, 7, 8].as_bytes());
        let reply = Reply {
            sequence: 5,
            gpu_index: 1,
            gpu_count: 8,
            limit: 6,
            used: 7,
            flags: 3,
            ..Reply::bare(Verdict::REFUSED)
        };
        assert_eq!(reply.as_bytes(), [5_u64, 8 << 48 | 1 << 32 | 2, 6, 7, 3].as_bytes());
    }
}
