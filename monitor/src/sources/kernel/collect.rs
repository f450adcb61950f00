//! Clears the maps of doubtful objects whose memory NVML no longer sees.

use std::collections::HashSet;

use anyhow::Result;
use aya::maps::Map;
use memwarden_protocol::kernel::{Memory, Object, ObjectKey, Payers};

use super::{Plain, Table};
use crate::ledger::Pid;
use crate::tenants::process::Identity;

pub struct Collector {
    objects: Table<ObjectKey, Object>,
    memory: Table<u64, Memory>,
    payers: Table<u32, Payers>,
}

impl Collector {
    pub(super) fn new(objects: Map, memory: Map, payers: Map) -> Result<Self> {
        Ok(Self {
            objects: objects.try_into()?,
            memory: memory.try_into()?,
            payers: payers.try_into()?,
        })
    }

    /// Spares the doubtful objects of `unsure`, whose files may still be open somewhere.
    pub fn run(&mut self, unsure: &HashSet<Pid>) {
        // Listed before the objects, so that memory which is new since is not mistaken for unnamed.
        let idle = self.memory.iter().flatten().filter(|(_, memory)| memory.0.firm_references == 0);
        let mut unnamed: HashSet<u64> = idle.map(|(key, _)| key.0).collect();
        let is_garbage = |object: &Object| match object.kind {
            Object::MARKER => object.file == 0 && Identity::of(object.pid).is_none(),
            _ => object.state == Object::DOUBTFUL && !unsure.contains(&object.pid),
        };
        let mut garbage = Vec::new();
        for (key, Plain(object)) in self.objects.iter().flatten() {
            if is_garbage(&object) {
                garbage.push(key);
            } else {
                unnamed.remove(&object.memory);
            }
        }
        // Each is looked at again, because the program may have revived or replaced it.
        for key in garbage {
            let Some(Plain(object)) =
                self.objects.get(&key, 0).ok().filter(|now| is_garbage(&now.0))
            else {
                continue;
            };
            let _ = self.objects.remove(&key);
            if let (Object::CLIENT, Ok(client)) = (object.kind, u32::try_from(key.0.holder)) {
                let _ = self.payers.remove(&Plain(client));
            }
        }
        for key in unnamed.into_iter().map(Plain) {
            if self.memory.get(&key, 0).is_ok_and(|memory| memory.0.firm_references == 0) {
                let _ = self.memory.remove(&key);
            }
        }
    }
}
