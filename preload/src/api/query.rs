//! Shows the tenant a card of its own: as large as its limit, and never larger than the real one.

use super::{Out, Word};
use crate::authority;
use crate::call::{Call, Outcome};
use crate::driver::{self, Device, Handle};
use crate::gpu::Gpu;
use crate::process::Process;

#[derive(Debug, PartialEq, Eq)]
struct View {
    total: u64,
    free: u64,
    used: u64,
}

impl View {
    /// `None` where the limit is not below the card, which is then shown as it is.
    fn new(limit: u64, used: u64, card_total: u64, card_free: u64) -> Option<Self> {
        let used = used.min(limit);
        (limit < card_total).then(|| Self { total: limit, free: card_free.min(limit - used), used })
    }

    fn of(gpu: &Gpu, card_total: u64, card_free: u64) -> Option<Self> {
        let [limit, used] = authority::query(gpu, card_free);
        Self::new(limit, used, card_total, card_free)
    }

    fn of_nvml(device: Handle, card_total: u64, card_free: u64) -> Option<Self> {
        Self::of(
            Process::begin().ok()?.gpu_of_uuid(driver::nvml_uuid(device)?)?,
            card_total,
            card_free,
        )
    }
}

/// Calls the driver, and amends its answer if it gave one.
fn amended(call: &Call, amend: impl FnOnce() -> Option<()>) -> Outcome {
    call.run()?;
    amend();
    Ok(())
}

pub fn memory_info(call: &Call, free: Word, total: Word) -> Outcome {
    amended(call, || {
        let figure = |word: Word| word.get().unwrap_or(u64::MAX);
        let view = View::of(Gpu::current().ok()?, figure(total), figure(free))?;
        free.set(view.free);
        total.set(view.total);
        Some(())
    })
}

pub fn total_memory(call: &Call, total: Word, device: Device) -> Outcome {
    amended(call, || {
        View::of(Process::gpu_of_device(device).ok()?, total.get()?, 0)
            .map(|view| total.set(view.total))
    })
}

/// `nvmlMemory_t`.
pub fn nvml_memory(call: &Call, device: Handle, out: Out<[u64; 3]>) -> Outcome {
    amended(call, || {
        let [total, free, _] = out.get()?;
        View::of_nvml(device, total, free).map(|view| out.set([view.total, view.free, view.used]))
    })
}

/// `nvmlMemory_v2_t`. What the driver reserves of the card is no part of the tenant's.
pub fn nvml_memory_v2(call: &Call, device: Handle, out: Out<[u64; 5]>) -> Outcome {
    amended(call, || {
        let [version, total, _, free, _] = out.get()?;
        View::of_nvml(device, total, free)
            .map(|view| out.set([version, view.total, 0, view.free, view.used]))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_view_never_shows_more_than_the_card_or_wraps_round() {
        assert_eq!(View::new(10, 4, 80, 50), Some(View { total: 10, free: 6, used: 4 }));
        assert_eq!(View::new(10, 4, 80, 1), Some(View { total: 10, free: 1, used: 4 }));
        assert_eq!(View::new(10, 99, 80, 50), Some(View { total: 10, free: 0, used: 10 }));
        assert_eq!(View::new(100, 4, 80, 50), None);
    }
}
