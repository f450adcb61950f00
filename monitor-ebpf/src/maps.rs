//! The maps, and the few operations on them that need `unsafe`.

use core::intrinsics::{AtomicOrdering, atomic_cxchg, atomic_xadd, atomic_xchg};

use aya_ebpf::bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_RB_AVAIL_DATA};
use aya_ebpf::helpers::bpf_ktime_get_ns;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, HashMap, RingBuf};
use memwarden_protocol::kernel::{
    Bound, Config, Event, Memory, Object, ObjectKey, Payers, Scope, SelfTest, Usage, counter,
};

const RING_BYTES: u32 = 256 << 10;

#[map]
pub static CONFIG: Array<Config> = Array::with_max_entries(1, 0);

#[map]
pub static COUNTERS: Array<u64> = Array::with_max_entries(counter::COUNT, 0);

#[map]
pub static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// The cgroup ids that are tenants.
#[map]
pub static TENANTS: HashMap<u64, u64> = HashMap::with_max_entries(4096, BPF_F_NO_PREALLOC);

#[map]
pub static BOUNDS: HashMap<Scope, Bound> = HashMap::with_max_entries(65536, BPF_F_NO_PREALLOC);

#[map]
pub static USAGE: HashMap<Scope, Usage> = HashMap::with_max_entries(65536, BPF_F_NO_PREALLOC);

#[map]
pub static PAYERS: HashMap<u32, Payers> = HashMap::with_max_entries(16384, BPF_F_NO_PREALLOC);

#[map]
pub static OBJECTS: HashMap<ObjectKey, Object> =
    HashMap::with_max_entries(262_144, BPF_F_NO_PREALLOC);

#[map]
pub static MEMORY: HashMap<u64, Memory> = HashMap::with_max_entries(131_072, BPF_F_NO_PREALLOC);

/// What a refusing gate has reserved, by the thread whose call is in flight. For a call that may give
/// memory back, that is nothing. Here `firm_references` is a serial, which tells one call from the next.
#[map]
pub static RESERVED: HashMap<u64, Memory> = HashMap::with_max_entries(8192, BPF_F_NO_PREALLOC);

/// Each copy of the program has its own, so that no other copy can pass its self-test.
#[map]
pub static SELF_TEST: Array<SelfTest> = Array::with_max_entries(1, 0);

/// The self-test, if `handle` is the one that it frees.
#[inline(always)]
pub fn self_test(handle: u32) -> Option<&'static mut SelfTest> {
    // SAFETY: an array's entries live as long as the map.
    let test = unsafe { &mut *SELF_TEST.get_ptr_mut(0)? };
    (handle != 0 && test.handle == handle).then_some(test)
}

/// An entry, in place. Fields that other CPUs change go through [`add`] and [`swap`].
#[inline(always)]
pub fn entry<K, V>(map: &HashMap<K, V>, key: &K) -> Option<&'static mut V> {
    // SAFETY: the kernel keeps an entry's memory mapped, and of this type, while a program runs.
    map.get_ptr_mut(key).map(|value| unsafe { &mut *value })
}

/// By value, since older kernels take a key only from the stack or from a map.
#[inline(always)]
pub fn payers(client: u32) -> Option<&'static mut Payers> {
    entry(&PAYERS, &client)
}

/// Adds an entry unless there is one, and returns it. A full map is counted.
#[inline(always)]
pub fn entry_or<K, V>(map: &HashMap<K, V>, key: &K, value: &V) -> Option<&'static mut V> {
    // Losing a race to another CPU is fine, and the lookup tells that from a full map.
    let _ = map.insert(key, value, BPF_NOEXIST.into());
    let found = entry(map, key);
    if found.is_none() {
        bump(counter::MAP_FULL);
    }
    found
}

/// Adds atomically, wrapping, and returns the value before.
#[inline(always)]
pub fn add(target: &mut u64, amount: u64) -> u64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u64, u64, { AtomicOrdering::SeqCst }>(target, amount) }
}

#[inline(always)]
pub fn swap(target: &mut u64, value: u64) -> u64 {
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xchg::<u64, { AtomicOrdering::SeqCst }>(target, value) }
}

/// Stores `value` if the target holds `expected`, and says whether it did.
#[inline(always)]
pub fn replace(target: &mut u64, expected: u64, value: u64) -> bool {
    const ORDER: AtomicOrdering = AtomicOrdering::SeqCst;
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_cxchg::<u64, ORDER, ORDER>(target, expected, value).1 }
}

/// Raises a counter and returns its new value.
#[inline(always)]
pub fn bump(index: u32) -> u64 {
    // SAFETY: an array's entries live as long as the map.
    COUNTERS.get_ptr_mut(index).map_or(0, |count| add(unsafe { &mut *count }, 1) + 1)
}

#[inline(always)]
pub fn note_pulse() {
    // SAFETY: an array's entries live as long as the map, and the helper has no precondition.
    COUNTERS.get_ptr_mut(counter::PULSE).map(|last| unsafe { *last = bpf_ktime_get_ns() });
}

/// True before a preload, which waits 5 s, leaves its decisions to the gate.
#[inline(always)]
pub fn monitor_is_away() -> bool {
    const SILENCE_NS: i64 = 3_000_000_000;
    // SAFETY: the helper has no precondition.
    let now = unsafe { bpf_ktime_get_ns() };
    COUNTERS
        .get(counter::PULSE)
        .is_some_and(|last| now.wrapping_sub(*last).cast_signed() > SILENCE_NS)
}

#[inline(always)]
pub fn emit(event: &Event) {
    // While the monitor is away, mere news leaves half of the ring to refusals and breaches.
    if matches!(event.kind, Event::OPENED | Event::GREW)
        && EVENTS.query(BPF_RB_AVAIL_DATA.into()) > u64::from(RING_BYTES / 2)
    {
        return;
    }
    if EVENTS.output::<Event>(event, 0).is_err() {
        bump(counter::RING_FULL);
    }
}
