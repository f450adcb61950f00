//! Tells a free that eBPF has missed from one that has not returned yet.
//!
//! Both look the same: NVML gives less for the process than eBPF.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::ledger::{Gpu, Pid};

/// Longer than a call takes to return, once the driver has freed its memory.
const LONGEST_RETURN: Duration = Duration::from_secs(1);

/// Whether a process was allocating or freeing during a reading, as its page tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Quiet,
    Moving,
    /// It has no preload.
    Unknown,
}

/// eBPF's and NVML's figures where eBPF's is the larger, and since when they have stood.
#[derive(Default)]
pub(super) struct Suspects(HashMap<(Pid, Gpu), ((u64, u64), Instant)>);

impl Suspects {
    /// Takes each reading. A figure may lag, so one reading is never proof.
    pub(super) fn has_missed_a_free(
        &mut self,
        place: (Pid, Gpu),
        figures @ (observed, driver): (u64, u64),
        activity: Activity,
        now: Instant,
    ) -> bool {
        let since = self.0.remove(&place).filter(|(before, _)| *before == figures).map(|(_, t)| t);
        if observed <= driver || activity == Activity::Moving {
            return false;
        }
        let is_proof =
            since.is_some_and(|since| activity == Activity::Quiet || now - since >= LONGEST_RETURN);
        if !is_proof {
            self.0.insert(place, (figures, since.unwrap_or(now)));
        }
        is_proof
    }

    pub(super) fn forget(&mut self, place: (Pid, Gpu)) {
        self.0.remove(&place);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The verdicts on readings of eBPF's figure against NVML's 100, each at its millisecond.
    fn verdicts<const N: usize>(activity: Activity, readings: [(u64, u64); N]) -> [bool; N] {
        let (mut suspects, start) = (Suspects::default(), Instant::now());
        readings.map(|(observed, at)| {
            let now = start + Duration::from_millis(at);
            suspects.has_missed_a_free((1, 0), (observed, 100), activity, now)
        })
    }

    #[test]
    fn a_free_in_flight_is_not_a_missed_one() {
        assert_eq!(verdicts(Activity::Moving, [(150, 0), (150, 1), (150, 5000)]), [false; 3]);
        assert_eq!(verdicts(Activity::Unknown, [(150, 0), (150, 1), (100, 5000)]), [false; 3]);
    }

    #[test]
    fn figures_that_stand_are_proof() {
        assert_eq!(verdicts(Activity::Quiet, [(150, 0), (160, 1), (160, 2)]), [false, false, true]);
        let slow = verdicts(Activity::Unknown, [(150, 0), (150, 600), (150, 1200)]);
        assert_eq!(slow, [false, false, true]);
    }
}
