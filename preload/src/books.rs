//! What each thing costs. The driver hands out 2 MiB blocks, and small buffers share one, so a
//! block is charged with its first buffer and refunded with its last. Addresses tell which is which.

use memwarden_protocol::BLOCK_BYTES;
use memwarden_protocol::page::{MAX_SLOTS, UNIT_BYTES};

use crate::api::round_up;
use crate::driver::Handle;
use crate::table::{Class, Entry, Kind, Table};

impl Entry {
    /// Where a range of addresses ends.
    pub const fn end(&self) -> u64 {
        self.key.saturating_add(self.bytes)
    }

    /// A small array shares a block, and with no address to go by there is no telling which.
    pub const fn hides_in_a_block(&self) -> bool {
        matches!(self.kind, Kind::Array | Kind::Mipmap) && self.bytes <= BLOCK_BYTES / 2
    }

    /// The charge for anything but a buffer.
    pub const fn rounded(&self) -> u64 {
        match self.kind {
            Kind::Array | Kind::Mipmap if !self.hides_in_a_block() => {
                round_up(self.bytes, BLOCK_BYTES)
            }
            Kind::Registered => {
                round_up(self.bytes.saturating_add(self.key % UNIT_BYTES), UNIT_BYTES)
            }
            _ => round_up(self.bytes, UNIT_BYTES),
        }
    }
}

/// Valid when zeroed.
#[repr(C)]
pub struct Books {
    pub table: Table,
    /// Unused bytes in charged blocks, by slot and class.
    spare: [[u64; 3]; MAX_SLOTS],
}

impl Books {
    /// Whether a new buffer could fit in the blocks that are charged already.
    pub fn may_fit(&self, gpu: u8, class: Class, bytes: u64) -> bool {
        self.spare.get(usize::from(gpu)).is_some_and(|spare| spare[class as usize] >= bytes)
    }

    /// Records something, and returns its charge. `None` if the host is out of memory.
    pub fn add(&mut self, entry: &Entry) -> Option<u64> {
        self.table.make_room().then(|| {
            self.table.put(entry);
            self.cost(entry, true)
        })
    }

    /// Forgets one, and returns it with its refund.
    pub fn take(&mut self, kind: Kind, key: u64) -> Option<(Entry, u64)> {
        let entry = self.table.remove(kind, key)?;
        Some((entry, self.cost(&entry, false)))
    }

    /// Records a plain buffer, if it lies within a block that is charged already.
    pub fn join(&mut self, address: u64, bytes: u64) -> Option<()> {
        let place = self.table.vacancy(Kind::Buffer, address)?;
        let block = self.table.get(Kind::Block, address / BLOCK_BYTES)?;
        if block.class != Class::Plain || address % BLOCK_BYTES + bytes > BLOCK_BYTES {
            return None;
        }
        let spare = &mut self.spare.get_mut(usize::from(block.gpu))?[Class::Plain as usize];
        (block.references, *spare) = (block.references + 1, spare.wrapping_sub(bytes));
        let entry = Entry { kind: Kind::Buffer, key: address, bytes, references: 0, ..*block };
        self.table.fill(place, &entry);
        Some(())
    }

    /// Forgets a small plain buffer, if others keep its block.
    pub fn leave(&mut self, address: u64) -> Option<Entry> {
        let (place, entry) = self.table.find(Kind::Buffer, address)?;
        let is_within = entry.bytes < BLOCK_BYTES - address % BLOCK_BYTES;
        let block = self.table.get(Kind::Block, address / BLOCK_BYTES)?;
        if entry.class != Class::Plain || !is_within || block.references == 1 {
            return None;
        }
        let spare = &mut self.spare.get_mut(usize::from(entry.gpu))?[Class::Plain as usize];
        (block.references, *spare) = (block.references - 1, spare.wrapping_add(entry.bytes));
        self.table.vacate(place);
        Some(entry)
    }

    fn cost(&mut self, entry: &Entry, adding: bool) -> u64 {
        if entry.kind != Kind::Buffer {
            return entry.rounded();
        }
        if entry.class == Class::Pooled {
            let (pool, change) =
                (self.table.get(Kind::Pool, entry.link), if adding { 1 } else { -1 });
            pool.map(|pool| pool.references = pool.references.saturating_add_signed(change));
            return 0;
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
                self.table.put(&Entry { kind: Kind::Block, key, references: 1, ..*entry });
                BLOCK_BYTES
            }
            None => 0,
        };
        if let Some(spare) = self.spare.get_mut(usize::from(entry.gpu)) {
            let (spare, change) = (&mut spare[entry.class as usize], cost.wrapping_sub(bytes));
            *spare = if adding { spare.wrapping_add(change) } else { spare.wrapping_sub(change) };
        }
        cost
    }

    /// Takes one more thing that a context held, going round the table from `position`. Zero stands
    /// for the GPU's primary context, which owns whatever no other known context does.
    pub fn take_from_context(
        &mut self,
        gpu: u8,
        context: Handle,
        position: &mut usize,
    ) -> Option<(Entry, u64)> {
        let length = self.table.entries().len();
        for _ in 0..length {
            let entry = *self.table.entries().get(*position & (length - 1))?;
            if !matches!(entry.kind, Kind::Vacant | Kind::Block)
                && entry.home == gpu + 1
                && context == self.table.get(Kind::Context, entry.link).map_or(0, |known| known.key)
            {
                return self.take(entry.kind, entry.key);
            }
            *position += 1;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use memwarden_protocol::MIB;

    use super::*;

    fn books() -> Books {
        Books { table: Table::default(), spare: [[0; 3]; MAX_SLOTS] }
    }

    fn refunds(books: &mut Books, gpu: u8, context: Handle) -> u64 {
        let mut position = 0;
        let taken = core::iter::from_fn(|| books.take_from_context(gpu, context, &mut position));
        taken.map(|(_, refund)| refund).sum()
    }

    fn buffer(address: u64, bytes: u64, context: u64) -> Entry {
        Entry { link: context, home: 1, ..Entry::new(Kind::Buffer, address, bytes) }
    }

    #[test]
    fn a_block_is_charged_with_its_first_buffer_and_refunded_with_its_last() {
        let mut books = books();
        assert_eq!(books.add(&buffer(2 * MIB, 1024, 0)), Some(2 * MIB));
        assert_eq!(books.add(&buffer(3 * MIB, MIB, 0)), Some(0));
        assert!(books.may_fit(0, Class::Plain, MIB - 1024) && !books.may_fit(0, Class::Plain, MIB));
        assert_eq!(books.take(Kind::Buffer, 2 * MIB).unwrap().1, 0);
        assert_eq!(books.take(Kind::Buffer, 3 * MIB).unwrap().1, 2 * MIB);
        assert!(!books.may_fit(0, Class::Plain, 1));
    }

    #[test]
    fn the_short_way_keeps_the_same_books() {
        let mut books = books();
        books.table.insert(&Entry::new(Kind::Context, 7, 0));
        assert_eq!(books.join(2 * MIB, 1024), None, "its block is new");
        books.add(&buffer(2 * MIB, 1024, 7));
        assert!(books.leave(2 * MIB).is_none(), "it is its block's last");
        assert_eq!(books.join(2 * MIB, 1024), None, "its address has a record");
        assert_eq!(books.join(3 * MIB + 512, MIB), None, "it reaches past the block");
        assert_eq!([3 * MIB, 3 * MIB + 512].map(|at| books.join(at, 512)), [Some(()); 2]);
        assert_eq!(books.leave(2 * MIB).map(|entry| entry.bytes), Some(1024));
        let fits = |bytes| books.may_fit(0, Class::Plain, bytes);
        assert!(fits(2 * MIB - 1024) && !fits(2 * MIB - 1023));
        assert_eq!([0, 7].map(|context| refunds(&mut books, 0, context)), [0, 2 * MIB]);
    }

    #[test]
    fn a_small_buffer_keeps_the_tail_of_a_large_one() {
        let mut books = books();
        assert_eq!(books.add(&buffer(2 * MIB, 5 * MIB, 0)), Some(6 * MIB));
        assert_eq!(books.add(&buffer(7 * MIB, 512, 0)), Some(0));
        assert_eq!(books.take(Kind::Buffer, 2 * MIB).unwrap().1, 4 * MIB);
    }

    #[test]
    fn a_context_takes_only_its_own_buffers_with_it() {
        let mut books = books();
        books.table.insert(&Entry::new(Kind::Context, 7, 0));
        for n in 1..=1000 {
            books.add(&buffer(n * 2 * MIB, 1024, if n % 4 == 0 { 7 } else { 9 }));
        }
        assert_eq!(refunds(&mut books, 0, 7), 500 * MIB);
        assert_eq!(refunds(&mut books, 1, 0), 0);
        assert_eq!(refunds(&mut books, 0, 0), 1500 * MIB);
    }
}
