//! Which code each followed process has mapped, and the call stacks that its events come from.

mod module;
mod sideband;
mod symbols;
mod unwind;

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::Result;
use memwarden_profile_ebpf::Event;

use self::module::{Mapping, Module};
pub use self::sideband::now;
use self::sideband::{Change, Record, Sideband};
pub use self::symbols::{Function, Symbols};
use self::unwind::{Step, Walker};
use crate::books::Ranges;

/// A bound for a stack that loops.
const MOST_FRAMES: usize = 512;

/// An instruction: its module, and its offset in that file.
type Frame = (usize, u64);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Stack {
    pub process: Rc<str>,
    /// The innermost first.
    pub frames: Vec<Frame>,
    /// Whether it stops short of the thread's first function.
    pub is_cut: bool,
}

#[derive(Clone)]
struct Process {
    name: Rc<str>,
    /// For each range its module, and what turns an address into an offset in that file.
    /// A fork child shares it until either changes it.
    code: Rc<Ranges<(usize, u64)>>,
}

impl Process {
    fn named(name: &str) -> Self {
        Self { name: name.into(), code: Rc::default() }
    }

    fn frame(&self, address: u64) -> Option<Frame> {
        self.code.get(address).map(|(module, shift)| (*module, address.wrapping_add(*shift)))
    }
}

pub struct Code {
    sideband: Sideband,
    /// Changes that are newer than the last event, oldest first.
    waiting: VecDeque<Record>,
    /// Every change up to this time has been collected.
    collected_until: u64,
    processes: HashMap<u32, Process>,
    modules: Vec<Module>,
    module_numbers: HashMap<(u64, PathBuf), usize>,
    /// Each stack with its number. The numbers count up from zero.
    pub stacks: HashMap<Stack, usize>,
}

impl Code {
    /// Follows `pid`, and all that it starts.
    pub fn follow(pid: u32) -> Result<Self> {
        let mut code = Self {
            sideband: Sideband::open()?,
            waiting: VecDeque::new(),
            collected_until: 0,
            processes: HashMap::new(),
            modules: Vec::new(),
            module_numbers: HashMap::new(),
            stacks: HashMap::new(),
        };
        let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        code.processes.insert(pid, Process::named(String::from_utf8_lossy(&name).trim_end()));
        Mapping::executable_of(pid)?.iter().for_each(|mapping| code.map(pid, mapping));
        Ok(code)
    }

    pub const fn lost(&self) -> u64 {
        self.sideband.lost
    }

    fn collect(&mut self) {
        self.collected_until = now();
        self.sideband.read(|record| self.waiting.push_back(record));
        self.waiting.make_contiguous().sort_by_key(|record| record.time);
    }

    /// Applies the changes up to a time, when there will be no more events from before it.
    pub fn advance(&mut self, time: u64) {
        if time > self.collected_until {
            self.collect();
        }
        while let Some(Record { pid, change, .. }) = self.waiting.pop_front_if(|it| it.time <= time)
        {
            match change {
                Change::Fork { parent } => match self.processes.get(&parent).cloned() {
                    Some(copy) => _ = self.processes.insert(pid, copy),
                    None => _ = self.processes.remove(&pid),
                },
                _ if !self.processes.contains_key(&pid) => {}
                Change::Exec { name } => _ = self.processes.insert(pid, Process::named(&name)),
                Change::Map(mapping) => self.map(pid, &mapping),
            }
        }
    }

    fn map(&mut self, pid: u32, mapping: &Mapping) {
        let key = (mapping.inode, mapping.path.clone());
        let number = *self.module_numbers.entry(key).or_insert_with(|| {
            self.modules.push(Module::new(&mapping.path));
            self.modules.len() - 1
        });
        self.modules[number].find_file(pid, mapping);
        let place = (number, mapping.offset.wrapping_sub(mapping.range.start));
        if let Some(process) = self.processes.get_mut(&pid) {
            Rc::make_mut(&mut process.code).replace(mapping.range.clone(), place);
        }
    }

    /// The number of the stack that an event comes from.
    pub fn stack_of(&mut self, event: &Event, bytes: &[u8]) -> usize {
        self.advance(event.time);
        let process = self.processes.get(&event.pid);
        let name = process.map_or_else(|| "[unknown process]".into(), |it| it.name.clone());
        let mut stack = Stack { process: name, frames: Vec::new(), is_cut: true };
        let mut walker = Walker::new(event.registers, bytes);
        while stack.frames.len() < MOST_FRAMES
            && let Some(frame) = process.and_then(|process| process.frame(walker.instruction()))
        {
            stack.frames.push(frame);
            match walker.step(self.modules[frame.0].rule(frame.1)) {
                Step::Caller => continue,
                Step::First => stack.is_cut = false,
                Step::Lost => {}
            }
            break;
        }
        let next = self.stacks.len();
        *self.stacks.entry(stack).or_insert(next)
    }
}
