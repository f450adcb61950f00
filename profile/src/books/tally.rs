//! The bytes that each stack holds of one measure: now, at the peak of the total, and at the end.

#[derive(Clone, Copy, Default)]
struct Account {
    live: u64,
    /// What it held at the peak numbered `peak_number`. If there has been a later peak, it has not
    /// changed since that one. So a new peak costs nothing, however many stacks there are.
    at_peak: u64,
    peak_number: u64,
    /// What processes still held when they ended.
    left: u64,
}

#[derive(Default)]
pub struct Tally {
    accounts: Vec<Account>,
    total: u64,
    peak: u64,
    peak_number: u64,
}

impl Tally {
    fn account(&mut self, stack: usize) -> &mut Account {
        if self.accounts.len() <= stack {
            self.accounts.resize(stack + 1, Account::default());
        }
        let account = &mut self.accounts[stack];
        if account.peak_number != self.peak_number {
            (account.at_peak, account.peak_number) = (account.live, self.peak_number);
        }
        account
    }

    /// Sums wrap, so that a wild size from a process is undone exactly by its free.
    pub fn add(&mut self, stack: usize, bytes: u64) {
        let account = self.account(stack);
        account.live = account.live.wrapping_add(bytes);
        self.total = self.total.wrapping_add(bytes);
        if self.total > self.peak {
            (self.peak, self.peak_number) = (self.total, self.peak_number + 1);
        }
    }

    pub fn remove(&mut self, stack: usize, bytes: u64, is_left_at_exit: bool) {
        let account = self.account(stack);
        account.live = account.live.wrapping_sub(bytes);
        account.left = account.left.saturating_add(if is_left_at_exit { bytes } else { 0 });
        self.total = self.total.wrapping_sub(bytes);
    }

    pub fn at_peak_and_end(&self, stack: usize) -> (u64, u64) {
        let account = self.accounts.get(stack).copied().unwrap_or_default();
        let has_changed = account.peak_number == self.peak_number;
        let at_peak = if has_changed { account.at_peak } else { account.live };
        (at_peak, account.live.saturating_add(account.left))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_copy_at_each_peak(steps in vec((0..4_usize, 0..50_u64, 0..4), 0..60)) {
            let mut tally = Tally::default();
            let (mut live, mut at_peak, mut left) = ([0_u64; 4], [0; 4], [0; 4]);
            for (stack, bytes, kind) in steps {
                if kind < 2 {
                    let bytes = bytes.min(live[stack]);
                    tally.remove(stack, bytes, kind == 1);
                    live[stack] -= bytes;
                    left[stack] += bytes * u64::from(kind == 1);
                } else {
                    tally.add(stack, bytes);
                    live[stack] += bytes;
                }
                if live.iter().sum::<u64>() > at_peak.iter().sum() {
                    at_peak = live;
                }
            }
            for it in 0..4 {
                prop_assert_eq!(tally.at_peak_and_end(it), (at_peak[it], live[it] + left[it]));
            }
        }
    }
}
