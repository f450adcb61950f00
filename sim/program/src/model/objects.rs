//! Clients and their trees of objects.

use std::collections::{HashMap, HashSet};

use memwarden_sim_wire::{
    Node, Object,
    abi::{class, saturate, status},
};

use super::{Backing, Driver, FileId, Status, memory::MemoryId};

const FIRST_CLIENT: u32 = 0xc1d0_0000;
const FIRST_OBJECT: u32 = 0xcaf0_0000;
const GENERATED_HANDLES: u32 = 0x8_0000;

/// Who asks: a process, through an open file.
#[derive(Clone, Copy)]
pub struct Actor {
    pub file: FileId,
    pub pid: u32,
}

/// Where a new object goes. A handle of 0 asks the driver to make one up.
#[derive(Clone, Copy)]
pub struct Placement {
    pub client: u32,
    pub parent: u32,
    pub handle: u32,
}

pub(super) struct Client {
    pub file: FileId,
    creator: u32,
    /// The client itself is the root of the tree, under its own handle.
    objects: HashMap<u32, Entry>,
    handles_made: u32,
}

#[derive(Default)]
struct Entry {
    class: u32,
    parent: u32,
    children: HashSet<u32>,
    gpu: Option<usize>,
    memory: Option<MemoryId>,
    /// Other processes may duplicate it. On the root, that holds for the whole client.
    shared: bool,
}

/// The next free handle of a range that is used round and round.
fn generate(first: u32, made: &mut u32, taken: impl Fn(u32) -> bool) -> Result<u32, Status> {
    for _ in 0..GENERATED_HANDLES {
        let handle = first + *made;
        *made = (*made + 1) % GENERATED_HANDLES;
        if !taken(handle) {
            return Ok(handle);
        }
    }
    Err(status::INSUFFICIENT_RESOURCES)
}

impl Driver {
    pub fn add_client(&mut self, actor: Actor, wanted: u32) -> Result<u32, Status> {
        let file = self.files.get(&actor.file).ok_or(status::INVALID_CLIENT)?;
        let file = file.acts_for.unwrap_or(actor.file);
        let taken = |handle| self.clients.contains_key(&handle);
        let handle = match wanted {
            0 => generate(FIRST_CLIENT, &mut self.clients_made, taken)?,
            _ if taken(wanted) => return Err(status::DUPLICATE_NAME),
            _ => wanted,
        };
        let objects = HashMap::from([(handle, Entry { class: class::CLIENT, ..Entry::default() })]);
        self.clients.insert(handle, Client { file, creator: actor.pid, objects, handles_made: 0 });
        Ok(handle)
    }

    /// The client, if the actor's file may use it.
    fn client(&mut self, actor: Actor, handle: u32) -> Result<&mut Client, Status> {
        let client = self.clients.get_mut(&handle).ok_or(status::INVALID_OBJECT_HANDLE)?;
        let file = self.files.get(&actor.file).ok_or(status::INVALID_CLIENT)?;
        let allowed = match (file.acts_for, file.node) {
            (Some(control), _) => control == client.file,
            (None, Node::Gpu { .. }) => actor.pid == client.creator,
            (None, _) => actor.file == client.file,
        };
        allowed.then_some(client).ok_or(status::INVALID_CLIENT)
    }

    fn entry(&mut self, actor: Actor, object: Object) -> Result<&mut Entry, Status> {
        let client = self.client(actor, object.client)?;
        client.objects.get_mut(&object.handle).ok_or(status::OBJECT_NOT_FOUND)
    }

    pub fn class_of(&mut self, actor: Actor, object: Object) -> Result<u32, Status> {
        Ok(self.entry(actor, object)?.class)
    }

    pub fn gpu_of(&mut self, actor: Actor, object: Object) -> Result<usize, Status> {
        self.entry(actor, object)?.gpu.ok_or(status::INVALID_OBJECT_PARENT)
    }

    /// The class and the memory of an object of any client.
    pub(super) fn memory_of(&self, object: Object) -> Result<(u32, MemoryId), Status> {
        let client = self.clients.get(&object.client).ok_or(status::INVALID_OBJECT_HANDLE)?;
        let entry = client.objects.get(&object.handle).ok_or(status::OBJECT_NOT_FOUND)?;
        Ok((entry.class, entry.memory.ok_or(status::NOT_SUPPORTED)?))
    }

    /// Checks a placement, and gives it a handle. Also gives the parent's GPU.
    fn prepare(
        &mut self,
        actor: Actor,
        mut place: Placement,
        class: u32,
    ) -> Result<(Placement, Option<usize>), Status> {
        let client = self.client(actor, place.client)?;
        let parent = client.objects.get(&place.parent).ok_or(status::OBJECT_NOT_FOUND)?;
        let fits = match class {
            class::DEVICE => parent.class == class::CLIENT,
            class::SUBDEVICE => parent.class == class::DEVICE,
            class::VIDEO_MEMORY
            | class::SYSTEM_MEMORY
            | class::EXTENDED_MEMORY
            | class::PINNED_MEMORY
            | class::VIRTUAL_MEMORY => matches!(parent.class, class::DEVICE | class::SUBDEVICE),
            _ => true,
        };
        let taken = |handle| client.objects.contains_key(&handle);
        if !fits {
            return Err(status::INVALID_OBJECT_PARENT);
        } else if place.handle == 0 {
            place.handle = generate(FIRST_OBJECT, &mut client.handles_made, taken)?;
        } else if taken(place.handle) {
            return Err(status::DUPLICATE_NAME);
        }
        Ok((place, parent.gpu))
    }

    fn insert(&mut self, place: Placement, entry: Entry) -> u32 {
        if let Some(client) = self.clients.get_mut(&place.client) {
            client.objects.insert(place.handle, Entry { parent: place.parent, ..entry });
            client.objects.entry(place.parent).or_default().children.insert(place.handle);
        }
        place.handle
    }

    /// Makes an object that holds no memory.
    pub fn add_object(
        &mut self,
        actor: Actor,
        place: Placement,
        class: u32,
    ) -> Result<u32, Status> {
        let (place, gpu) = self.prepare(actor, place, class)?;
        Ok(self.insert(place, Entry { class, gpu, ..Entry::default() }))
    }

    pub fn add_device(
        &mut self,
        actor: Actor,
        place: Placement,
        instance: u32,
    ) -> Result<u32, Status> {
        let (place, _) = self.prepare(actor, place, class::DEVICE)?;
        let gpu = self.gpus.iter().position(|gpu| gpu.card.instance == instance);
        let node = Node::Gpu { minor: saturate(gpu.ok_or(status::INVALID_ARGUMENT)?) };
        // A fork child has inherited the nodes that were opened along with the control file.
        let openers = [Some(actor.pid), self.files.get(&actor.file).map(|file| file.opener)];
        if !self
            .files
            .values()
            .any(|file| file.node == node && openers.contains(&Some(file.opener)))
        {
            return Err(status::INSUFFICIENT_PERMISSIONS);
        }
        Ok(self.insert(place, Entry { class: class::DEVICE, gpu, ..Entry::default() }))
    }

    /// Makes a memory object. Video memory is charged to the process that made the client.
    pub fn add_memory(
        &mut self,
        actor: Actor,
        place: Placement,
        class: u32,
        backing: Backing,
    ) -> Result<u32, Status> {
        let (place, gpu) = self.prepare(actor, place, class)?;
        let owner = self.client(actor, place.client)?.creator;
        let memory = self.take((class, gpu), owner, backing)?;
        Ok(self.insert(place, Entry { class, gpu, memory: Some(memory), ..Entry::default() }))
    }

    pub(super) fn add_reference(
        &mut self,
        actor: Actor,
        place: Placement,
        class: u32,
        memory: MemoryId,
    ) -> Result<u32, Status> {
        let (place, gpu) = self.prepare(actor, place, class)?;
        self.hold(memory);
        Ok(self.insert(place, Entry { class, gpu, memory: Some(memory), ..Entry::default() }))
    }

    /// Gives a memory object a second name. Another process's object must have been shared.
    pub fn duplicate(
        &mut self,
        actor: Actor,
        place: Placement,
        source: Object,
    ) -> Result<u32, Status> {
        let creator = self.client(actor, place.client)?.creator;
        let (class, memory) = self.memory_of(source)?;
        let owner = &self.clients[&source.client];
        let shared = owner.objects[&source.handle].shared || owner.objects[&source.client].shared;
        if owner.creator != creator && !shared {
            return Err(status::INSUFFICIENT_PERMISSIONS);
        }
        self.add_reference(actor, place, class, memory)
    }

    pub fn share(&mut self, actor: Actor, object: Object) -> Result<(), Status> {
        self.entry(actor, object)?.shared = true;
        Ok(())
    }

    /// Frees an object with its descendants. Freeing one that does not exist succeeds.
    pub fn free(&mut self, actor: Actor, object: Object) -> Result<(), Status> {
        let client = self.client(actor, object.client)?;
        if object.handle == object.client {
            self.remove_client(object.client);
            return Ok(());
        }
        let parent = client.objects.get(&object.handle).map(|entry| entry.parent);
        if let Some(parent) = parent.and_then(|parent| client.objects.get_mut(&parent)) {
            parent.children.remove(&object.handle);
        }
        let (mut doomed, mut freed) = (vec![object.handle], Vec::new());
        while let Some(entry) = doomed.pop().and_then(|handle| client.objects.remove(&handle)) {
            doomed.extend(entry.children);
            freed.extend(entry.memory);
        }
        for memory in freed {
            self.let_go(memory);
        }
        Ok(())
    }

    pub(super) fn remove_client(&mut self, handle: u32) {
        let Some(client) = self.clients.remove(&handle) else { return };
        for memory in client.objects.into_values().filter_map(|entry| entry.memory) {
            self.let_go(memory);
        }
    }
}
