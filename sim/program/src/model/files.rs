//! Open files. A file owns the clients made through it, and what was exported to it or mapped in
//! it.

use std::collections::BTreeMap;

use memwarden_sim_wire::{Node, Object, abi::status};

use super::{Actor, Driver, Placement, Status, mappings::Range, memory::MemoryId};

pub type FileId = u32;

pub(super) struct File {
    pub node: Node,
    pub opener: u32,
    /// The control file that this one was registered to act for.
    pub acts_for: Option<FileId>,
    /// One while it is open, and one for each file registered to it.
    references: u32,
    export: Option<Export>,
    pub ranges: BTreeMap<u64, Range>,
}

struct Export {
    gpu: usize,
    capacity: u16,
    /// Each slot holds a class and a reference to memory.
    slots: BTreeMap<usize, (u32, MemoryId)>,
}

impl Driver {
    pub fn open(&mut self, node: Node, opener: u32) -> FileId {
        self.files_opened += 1;
        let ranges = BTreeMap::new();
        let file = File { node, opener, acts_for: None, references: 1, export: None, ranges };
        self.files.insert(self.files_opened, file);
        self.files_opened
    }

    pub fn node(&self, file: FileId) -> Option<Node> {
        Some(self.files.get(&file)?.node)
    }

    /// Drops a reference to a file. The last one takes with it all that the file owns.
    pub fn release(&mut self, id: FileId) {
        let Some(file) = self.files.get_mut(&id) else { return };
        file.references -= 1;
        if file.references > 0 {
            return;
        }
        let Some(file) = self.files.remove(&id) else { return };
        let owned = self.clients.iter().filter(|(_, client)| client.file == id);
        for client in owned.map(|(&handle, _)| handle).collect::<Vec<_>>() {
            self.remove_client(client);
        }
        for (_, memory) in file.export.into_iter().flat_map(|export| export.slots.into_values()) {
            self.let_go(memory);
        }
        for range in file.ranges.into_values() {
            self.drop_range(range);
        }
        if let Some(control) = file.acts_for {
            self.release(control);
        }
    }

    /// Makes `file` act for `control`, and keep it alive.
    pub fn register(&mut self, file: FileId, control: FileId) -> Result<(), Status> {
        if file == control {
            return Err(status::INVALID_ARGUMENT);
        }
        match self.files.get_disjoint_mut([&file, &control]) {
            [Some(file), Some(target)]
                if file.acts_for.is_none()
                    && target.acts_for.is_none()
                    && target.node == (Node::Control {}) =>
            {
                file.acts_for = Some(control);
                target.references += 1;
                Ok(())
            }
            _ => Err(status::INVALID_ARGUMENT),
        }
    }

    /// Ties memory objects to `target`, in the slots from `first` on. A handle of 0 empties a slot.
    pub fn export(
        &mut self,
        actor: Actor,
        device: Object,
        target: FileId,
        capacity: u16,
        first: usize,
        handles: &[u32],
    ) -> Result<(), Status> {
        let gpu = self.gpu_of(actor, device)?;
        let mut found = Vec::new();
        for &handle in handles {
            let object = Object { handle, ..device };
            found.push(if handle == 0 { None } else { Some(self.memory_of(object)?) });
        }
        let file = self.files.get_mut(&target).ok_or(status::INVALID_ARGUMENT)?;
        let capacity = file.export.as_ref().map_or(capacity, |export| export.capacity);
        if first + handles.len() > usize::from(capacity) {
            return Err(status::INVALID_ARGUMENT);
        }
        let export = file.export.get_or_insert(Export { gpu, capacity, slots: BTreeMap::new() });
        let mut replaced = Vec::new();
        for (slot, &entry) in (first..).zip(&found) {
            replaced.extend(export.slots.remove(&slot));
            export.slots.extend(entry.map(|entry| (slot, entry)));
        }
        for (_, memory) in found.into_iter().flatten() {
            self.hold(memory);
        }
        for (_, memory) in replaced {
            self.let_go(memory);
        }
        Ok(())
    }

    /// The GPU and the number of slots of a file that objects were exported to.
    pub fn export_info(&self, file: FileId) -> Option<(usize, u16)> {
        let export = self.files.get(&file)?.export.as_ref()?;
        Some((export.gpu, export.capacity))
    }

    /// Duplicates the object in a slot. Gives its handle and class, or `None` for an empty slot.
    pub fn import(
        &mut self,
        actor: Actor,
        place: Placement,
        source: FileId,
        slot: usize,
    ) -> Result<Option<(u32, u32)>, Status> {
        let export = self.files.get(&source).and_then(|file| file.export.as_ref());
        let export = export.filter(|export| slot < usize::from(export.capacity));
        let Some(&(class, memory)) = export.ok_or(status::INVALID_ARGUMENT)?.slots.get(&slot)
        else {
            return Ok(None);
        };
        Ok(Some((self.add_reference(actor, place, class, memory)?, class)))
    }
}
