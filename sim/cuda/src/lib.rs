//! The simulator's `libcuda.so.1`: the CUDA driver API, on top of the simulated kernel driver.
//!
//! Work is done at the call, so every stream is always idle. Handles are numbers that are never
//! used twice. All state is behind one lock, and the library starts no thread.

mod arena;
mod arrays;
mod blocks;
mod contexts;
mod data;
mod devices;
mod error;
mod graphs;
mod host;
mod lookup;
mod memory;
mod modules;
mod peers;
mod pointers;
mod pools;
mod port;
mod rm;
mod streams;
mod table;
mod vmm;

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::{
        Mutex, Once, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use memwarden_sim_wire::Out;

use crate::{
    arena::Arena,
    error::{Error, Result},
    rm::Rm,
};

/// The unit in which video memory is taken.
const PAGE: u64 = 2 << 20;
/// Every buffer starts at a multiple of this.
const ALIGNMENT: u64 = 512;
/// Device addresses lie between a sanitizer's shadow and the places where Linux maps things.
const WIDE_ADDRESSES: Range<u64> = 0x2000_0000_0000..0x5000_0000_0000;

static STATE: Mutex<Option<Cuda>> = Mutex::new(None);
/// Set in the fork child of a process that called `cuInit`, where the lock may be held for ever.
static FORKED: AtomicBool = AtomicBool::new(false);

/// Everything that exists after `cuInit`.
struct Cuda {
    rm: &'static Rm,
    devices: Vec<devices::Device>,
    contexts: HashMap<u64, contexts::Context>,
    /// The device of each green context.
    greens: HashMap<u64, u32>,
    /// Device addresses, and those below 4 GiB for the 32-bit calls.
    addresses: [Arena; 2],
    regions: BTreeMap<u64, memory::Region>,
    streams: streams::Streams,
    pools: pools::Pools,
    vmm: vmm::Vmm,
    graphs: graphs::Graphs,
    arrays: HashMap<u64, arrays::Array>,
    modules: HashMap<u64, modules::Module>,
    libraries: HashMap<u64, modules::Library>,
    last_handle: u64,
}

impl Cuda {
    fn new(rm: &'static Rm) -> Result<Self> {
        let mut cuda = Self {
            rm,
            devices: Vec::new(),
            contexts: HashMap::new(),
            greens: HashMap::new(),
            addresses: [Arena::new(WIDE_ADDRESSES), Arena::new(1 << 28..1 << 32)],
            regions: BTreeMap::new(),
            streams: streams::Streams::default(),
            pools: pools::Pools::default(),
            vmm: vmm::Vmm::default(),
            graphs: graphs::Graphs::default(),
            arrays: HashMap::new(),
            modules: HashMap::new(),
            libraries: HashMap::new(),
            last_handle: 0x1f00_0000_0000,
        };
        for device in 0..rm.gpus.len() {
            cuda.add_device(device)?;
        }
        Ok(cuda)
    }

    fn new_handle(&mut self) -> u64 {
        self.last_handle += 0x100;
        self.last_handle
    }
}

fn init(flags: u32) -> Result {
    static WATCH_FORKS: Once = Once::new();
    extern "C" fn in_child() {
        FORKED.store(true, Relaxed);
    }
    if FORKED.load(Relaxed) {
        return Err(Error::NotInitialized);
    }
    Error::InvalidValue.unless(flags == 0)?;
    // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
    WATCH_FORKS.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
    let mut state = STATE.lock().unwrap_or_else(PoisonError::into_inner);
    if state.is_none() {
        *state = Some(Cuda::new(Box::leak(Box::new(Rm::open()?)))?);
    }
    Ok(())
}

/// Runs `call` with the state locked.
fn with<T>(call: impl FnOnce(&mut Cuda) -> Result<T>) -> Result<T> {
    if FORKED.load(Relaxed) {
        return Err(Error::NotInitialized);
    }
    call(
        STATE
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .as_mut()
            .ok_or(Error::NotInitialized)?,
    )
}

/// Runs `call` with the state locked, if there is somewhere to put its result.
fn answer<T: Copy>(out: &Out<T>, call: impl FnOnce(&mut Cuda) -> Result<T>) -> Result {
    with(|cuda| {
        Error::InvalidValue.unless(!out.is_null())?;
        out.put(call(cuda)?).ok_or(Error::InvalidValue)
    })
}

/// As [`answer`], for two results that the caller may each do without.
fn answer_both<A: Copy, B: Copy>(
    (first, second): (&Out<A>, &Out<B>),
    call: impl FnOnce(&mut Cuda) -> Result<(A, B)>,
) -> Result {
    let results = with(call)?;
    first.put(results.0);
    second.put(results.1);
    Ok(())
}

/// As [`answer`], for a call that takes the lock itself so as not to hold it while the driver
/// works.
fn answer_unlocked<T: Copy>(out: &Out<T>, call: impl FnOnce() -> Result<T>) -> Result {
    with(|_| Error::InvalidValue.unless(!out.is_null()))?;
    out.put(call()?).ok_or(Error::InvalidValue)
}

/// Rounds a caller's size up. One that overflows could not have been granted.
fn round_up(bytes: u64, unit: u64) -> Result<u64> {
    bytes.checked_next_multiple_of(unit).ok_or(Error::OutOfMemory)
}
