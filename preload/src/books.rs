//! What each buffer costs. The driver hands out 2 MiB blocks, and small buffers share one, so a
//! block is charged with its first buffer and refunded with its last. Addresses tell which is which.

use memwarden_protocol::{BLOCK_BYTES, MAX_GPUS};

use crate::table::{Entry, Kind, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Video,
    Managed,
}

impl Entry {
    pub const fn class(&self) -> Class {
        if self.flag { Class::Managed } else { Class::Video }
    }
}

/// Valid when zeroed.
#[derive(Default)]
pub struct Books {
    pub table: Table,
    /// Unused bytes in charged blocks, by GPU and class.
    spare: [[u64; 2]; MAX_GPUS],
}

impl Books {
    /// Whether a new buffer could fit in the blocks that are charged already.
    pub fn may_fit(&self, gpu: u8, class: Class, bytes: u64) -> bool {
        self.spare.get(usize::from(gpu)).is_some_and(|spare| spare[class as usize] >= bytes)
    }

    /// Records a buffer, array or mipmap, and returns its charge. `None` if the host is out of
    /// memory.
    pub fn add(&mut self, entry: Entry) -> Option<u64> {
        self.table.make_room().then(|| {
            self.table.put(entry);
            self.cost(&entry, true)
        })
    }

    /// Forgets one, and returns it with its refund.
    pub fn take(&mut self, kind: Kind, key: u64) -> Option<(Entry, u64)> {
        let entry = self.table.remove(kind, key)?;
        Some((entry, self.cost(&entry, false)))
    }

    fn cost(&mut self, entry: &Entry, adding: bool) -> u64 {
        if entry.kind != Kind::Buffer {
            return entry.bytes;
        }
        let head = entry.bytes.min(entry.key.wrapping_neg() % BLOCK_BYTES);
        let tail = (entry.bytes - head) % BLOCK_BYTES;
        let mut cost = entry.bytes - head - tail;
        if head != 0 {
            cost += self.share_block(entry, entry.key, head, adding);
        }
        if tail != 0 {
            cost +=
                self.share_block(entry, entry.key.wrapping_add(entry.bytes - tail), tail, adding);
        }
        cost
    }

    fn share_block(&mut self, entry: &Entry, address: u64, bytes: u64, adding: bool) -> u64 {
        let key = address / BLOCK_BYTES;
        let cost = match self.table.get(Kind::Block, key) {
            Some(block) if adding || block.references > 1 => {
                block.references = if adding { block.references + 1 } else { block.references - 1 };
                0
            }
            Some(_) => self.table.remove(Kind::Block, key).map_or(0, |_| BLOCK_BYTES),
            None if adding => {
                self.table.put(Entry { kind: Kind::Block, key, references: 1, ..Entry::default() });
                BLOCK_BYTES
            }
            None => 0,
        };
        if let Some(spare) = self.spare.get_mut(usize::from(entry.gpu)) {
            let (spare, change) = (&mut spare[entry.class() as usize], cost.wrapping_sub(bytes));
            *spare = if adding { spare.wrapping_add(change) } else { spare.wrapping_sub(change) };
        }
        cost
    }

    /// Forgets what a context held on a GPU, and returns the refunds by class. `None` stands for
    /// the primary context, which owns whatever no other known context does.
    pub fn take_context(&mut self, gpu: u8, context: Option<u64>) -> [u64; 2] {
        let mut refunds = [0; 2];
        // A removal may move an entry to a place that the walk has passed, so walk until none is left.
        let mut again = true;
        while core::mem::take(&mut again) {
            let mut index = 0;
            while let Some(entry) = self.table.at(index) {
                let is_owned = matches!(entry.kind, Kind::Buffer | Kind::Array | Kind::Mipmap)
                    && entry.gpu == gpu
                    && context == self.table.get(Kind::Context, entry.link).map(|known| known.key);
                if let Some((_, refund)) =
                    is_owned.then(|| self.take(entry.kind, entry.key)).flatten()
                {
                    refunds[entry.class() as usize] += refund;
                    again = true;
                } else {
                    index += 1;
                }
            }
        }
        refunds
    }
}

#[cfg(test)]
mod tests {
    use memwarden_protocol::MIB;

    use super::*;

    fn buffer(address: u64, bytes: u64, context: u64) -> Entry {
        Entry { kind: Kind::Buffer, key: address, bytes, link: context, ..Entry::default() }
    }

    #[test]
    fn a_block_is_charged_with_its_first_buffer_and_refunded_with_its_last() {
        let mut books = Books::default();
        assert_eq!(books.add(buffer(2 * MIB, 1024, 0)), Some(2 * MIB));
        assert_eq!(books.add(buffer(3 * MIB, MIB, 0)), Some(0));
        assert!(books.may_fit(0, Class::Video, MIB - 1024) && !books.may_fit(0, Class::Video, MIB));
        assert_eq!(books.take(Kind::Buffer, 2 * MIB).unwrap().1, 0);
        assert_eq!(books.take(Kind::Buffer, 3 * MIB).unwrap().1, 2 * MIB);
        assert!(!books.may_fit(0, Class::Video, 1));
    }

    #[test]
    fn a_small_buffer_keeps_the_tail_of_a_large_one() {
        let mut books = Books::default();
        assert_eq!(books.add(buffer(2 * MIB, 5 * MIB, 0)), Some(6 * MIB));
        assert_eq!(books.add(buffer(7 * MIB, 512, 0)), Some(0));
        assert_eq!(books.take(Kind::Buffer, 2 * MIB).unwrap().1, 4 * MIB);
    }

    #[test]
    fn a_context_takes_only_its_own_buffers_with_it() {
        let mut books = Books::default();
        books.table.insert(Entry { kind: Kind::Context, key: 7, ..Entry::default() });
        for n in 1..=1000 {
            books.add(buffer(n * 2 * MIB, 1024, if n % 4 == 0 { 7 } else { 9 }));
        }
        assert_eq!(books.take_context(0, Some(7)), [500 * MIB, 0]);
        assert_eq!(books.take_context(1, None), [0, 0]);
        assert_eq!(books.take_context(0, None), [1500 * MIB, 0]);
    }
}
