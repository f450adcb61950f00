//! A value for each of some address ranges, which never overlap.

use std::collections::BTreeMap;
use std::ops::Range;

/// By their starts, with their ends.
#[derive(Clone)]
pub struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Copy> Ranges<T> {
    pub fn get(&self, address: u64) -> Option<&T> {
        let (_, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some(value)
    }

    fn split_at(&mut self, address: u64) {
        if let Some((_, entry)) = self.0.range_mut(..address).next_back()
            && entry.0 > address
        {
            let tail = *entry;
            entry.0 = address;
            self.0.insert(address, tail);
        }
    }

    /// Removes and returns all that lies in a range, in order.
    pub fn take(&mut self, range: Range<u64>) -> Vec<(Range<u64>, T)> {
        if range.is_empty() {
            return Vec::new();
        }
        self.split_at(range.start);
        self.split_at(range.end);
        let taken = self.0.extract_if(range, |_, _| true);
        taken.map(|(start, (end, value))| (start..end, value)).collect()
    }

    /// Returns what was there before.
    pub fn replace(&mut self, range: Range<u64>, value: T) -> Vec<(Range<u64>, T)> {
        let old = self.take(range.clone());
        if !range.is_empty() {
            self.0.insert(range.start, (range.end, value));
        }
        old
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
        fn it_agrees_with_a_value_for_each_address(
            steps in vec((0..40_u64, 0..40_u64, any::<Option<u8>>()), 0..30),
        ) {
            let (mut ranges, mut model) = (Ranges::default(), BTreeMap::new());
            for (start, end, value) in steps {
                let expected: Vec<_> =
                    (start..end).filter_map(|at| Some((at, model.remove(&at)?))).collect();
                let old = match value {
                    Some(value) => ranges.replace(start..end, value),
                    None => ranges.take(start..end),
                };
                model.extend((start..end).filter_map(|at| Some((at, value?))));
                let old = old.into_iter().flat_map(|(range, it)| range.map(move |at| (at, it)));
                prop_assert_eq!(old.collect::<Vec<_>>(), expected);
                prop_assert!((0..41).all(|at| ranges.get(at) == model.get(&at)));
            }
        }
    }
}
