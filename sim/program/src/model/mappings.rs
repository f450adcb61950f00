//! UVM's external ranges. A mapping keeps its memory alive after the object has been freed.

use memwarden_sim_wire::{Object, abi::status};

use super::{Driver, FileId, Status, memory::MemoryId};

pub(super) struct Range {
    end: u64,
    mappings: Vec<Mapping>,
}

#[derive(Clone, Copy)]
struct Mapping {
    start: u64,
    end: u64,
    gpu: usize,
    memory: MemoryId,
}

fn end_of(base: u64, length: u64) -> Result<u64, Status> {
    let valid = length > 0 && (base | length).is_multiple_of(4096);
    base.checked_add(length).filter(|_| valid).ok_or(status::INVALID_ADDRESS)
}

impl Driver {
    pub fn add_range(&mut self, file: FileId, base: u64, length: u64) -> Result<(), Status> {
        let end = end_of(base, length)?;
        let ranges = &mut self.files.get_mut(&file).ok_or(status::INVALID_ARGUMENT)?.ranges;
        if ranges.range(..end).next_back().is_some_and(|(_, range)| range.end > base) {
            return Err(status::INVALID_ADDRESS);
        }
        ranges.insert(base, Range { end, mappings: Vec::new() });
        Ok(())
    }

    pub fn free_range(&mut self, file: FileId, base: u64) -> Result<(), Status> {
        let range = self.files.get_mut(&file).and_then(|file| file.ranges.remove(&base));
        self.drop_range(range.ok_or(status::INVALID_ADDRESS)?);
        Ok(())
    }

    pub(super) fn drop_range(&mut self, range: Range) {
        for mapping in range.mappings {
            self.let_go(mapping.memory);
        }
    }

    /// The mappings of the one range that holds the span.
    fn mappings(&mut self, file: FileId, base: u64, end: u64) -> Result<&mut Vec<Mapping>, Status> {
        let ranges = &mut self.files.get_mut(&file).ok_or(status::INVALID_ARGUMENT)?.ranges;
        let range = ranges.range_mut(..=base).next_back().filter(|(_, range)| end <= range.end);
        Ok(&mut range.ok_or(status::INVALID_ADDRESS)?.1.mappings)
    }

    /// Maps part of an object for each of `gpus`, or with none named for its own GPU. What was
    /// mapped there is replaced.
    pub fn map(
        &mut self,
        file: FileId,
        (start, length): (u64, u64),
        (object, offset): (Object, u64),
        gpus: &[usize],
    ) -> Result<(), Status> {
        let end = end_of(start, length)?;
        let (_, memory) = self.memory_of(object)?;
        if offset.saturating_add(length) > self.memory[&memory].backing.bytes {
            return Err(status::INVALID_ARGUMENT);
        }
        let own = [self.memory[&memory].gpu.unwrap_or(0)];
        for &gpu in if gpus.is_empty() { &own } else { gpus } {
            self.unmap(file, (start, length), gpu)?;
            self.mappings(file, start, end)?.push(Mapping { start, end, gpu, memory });
            self.hold(memory);
        }
        Ok(())
    }

    /// Unmaps a span for one GPU. The parts of a mapping outside the span stay.
    pub fn unmap(
        &mut self,
        file: FileId,
        (start, length): (u64, u64),
        gpu: usize,
    ) -> Result<(), Status> {
        let end = end_of(start, length)?;
        let mappings = self.mappings(file, start, end)?;
        let hit = |old: &mut Mapping| old.gpu == gpu && old.start < end && start < old.end;
        let removed: Vec<_> = mappings.extract_if(.., hit).collect();
        let ends = |&old| [Mapping { end: start, ..old }, Mapping { start: end, ..old }];
        let kept: Vec<_> =
            removed.iter().flat_map(ends).filter(|part| part.start < part.end).collect();
        mappings.extend(&kept);
        for part in kept {
            self.hold(part.memory);
        }
        for old in removed {
            self.let_go(old.memory);
        }
        Ok(())
    }
}
