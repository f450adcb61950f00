//! What a witness sees of a process beyond the preload's own count: contexts, modules, pools.
//!
//! A witness is read while the process runs, so its figure cannot simply be compared with the
//! page. The page says how many bytes were on the move during the reading, which bounds the
//! truth. The estimate moves only as far as those bounds force it.

/// The page's figures just before a witness is read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    pub ended: u64,
    pub held: u64,
}

/// The running estimate, for one process, GPU and witness.
#[derive(Clone, Copy, Debug, Default)]
pub struct Overhead(pub u64);

impl Overhead {
    /// Takes in a figure read between `mark` and the moment when the page showed `begun`.
    pub fn witness(&mut self, mark: Mark, figure: u64, begun: u64) {
        let moving = begun.wrapping_sub(mark.ended);
        let least = figure.saturating_sub(mark.held).saturating_sub(moving);
        let most = figure.saturating_add(moving).saturating_sub(mark.held);
        self.0 = self.0.max(least).min(most);
    }

    /// Takes in memory that the preload has stopped counting and left to the witnesses.
    pub fn hand_over(&mut self, bytes: u64) {
        self.0 = self.0.saturating_add(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_reading_is_exact() {
        for before in [0, 1000] {
            let mut overhead = Overhead(before);
            overhead.witness(Mark { ended: 7, held: 100 }, 262, 7);
            assert_eq!(overhead.0, 162);
        }
    }

    #[test]
    fn memory_on_the_move_is_not_taken_for_overhead() {
        // 50 bytes are being allocated or freed, and the driver may or may not have done it yet.
        for figure in [212, 262, 312] {
            let mut overhead = Overhead(162);
            overhead.witness(Mark { ended: 7, held: 100 }, figure, 57);
            assert_eq!(overhead.0, 162);
        }
    }
}
