//! Applies each event to its address space, and keeps what every stack holds.

mod calls;
mod ranges;
mod space;
mod tally;

use std::collections::HashMap;

use memwarden_profile_ebpf::{BURST_WEIGHT, Event, FIRST_SPACE};

use self::calls::Call;
pub use self::ranges::Ranges;
use self::space::{Lifted, Owner, Space};
use self::tally::Tally;
use crate::code::Code;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// Host pages, for the stack that first wrote to them.
    Resident,
    /// Writable anonymous mappings and the heap, for the stack that asked the kernel for them.
    Mapped,
    Gpu,
}

impl Measure {
    pub const ALL: [Self; 3] = [Self::Resident, Self::Mapped, Self::Gpu];
}

/// In the order of [`Measure::ALL`].
type Tallies = [Tally; 3];

#[derive(Default)]
pub struct Books {
    pub tallies: Tallies,
    /// Whether some pages were counted from samples.
    pub has_samples: bool,
    /// Whether samples were thinned, or stacks left out, because the profiler could not keep up.
    pub has_lagged: bool,
    spaces: HashMap<u64, Space>,
    /// What each thread's `mremap` is moving.
    lifted: HashMap<u64, Lifted>,
    /// The process that was running already. Its threads are not counted.
    first_pid: Option<u32>,
}

impl Books {
    pub fn new(first_pid: Option<u32>) -> Self {
        let mut books = Self { first_pid, ..Self::default() };
        books.spaces.entry(FIRST_SPACE).or_default().heap_end = first_pid.and_then(heap_end);
        books
    }

    pub fn apply(&mut self, event: &Event, bytes: &[u8], code: &mut Code) {
        let mut stack = || {
            self.has_lagged |= bytes.is_empty();
            code.stack_of(event, bytes)
        };
        let (space, tallies) = (self.spaces.entry(event.space).or_default(), &mut self.tallies);
        match (event.kind, event.values) {
            (Event::CALL, _) => {
                let lifted = Call { event, space, tallies }.enter();
                self.lifted.extend(lifted.map(|lifted| (event.thread, lifted)));
            }
            (Event::RETURN, _) => {
                Call { event, space, tallies }.finish(self.lifted.remove(&event.thread), stack);
            }
            (Event::TOUCH, _) => {
                let stack = stack();
                self.touch(event, stack);
            }
            (Event::GPU_OBJECT, values @ [.., 0]) => space.make_gpu_object(tallies, values, 0),
            (Event::GPU_OBJECT, values) => space.make_gpu_object(tallies, values, stack()),
            (Event::GPU_FREE, [client, _, handle, _]) => {
                space.free_gpu_object(tallies, client, handle);
            }
            (Event::CLONE, [child, ..]) => {
                let forked = space.fork(event.space);
                self.spaces.entry(child).or_insert(forked).threads += 1;
            }
            (Event::EXEC, [old, ..]) => {
                space.threads = 1;
                self.leave(old, event.pid, false);
            }
            (Event::EXIT, _) => self.leave(event.space, event.pid, true),
            _ => {}
        }
    }

    fn touch(&mut self, event: &Event, stack: usize) {
        let [start, bytes, weight, replaced] = event.values;
        // While a child shares its pages, a parent's write copies a page that it owns already.
        if replaced != 0 && self.spaces.values().any(|space| space.parent == Some(event.space)) {
            return;
        }
        self.has_samples |= weight > 1;
        self.has_lagged |= weight > BURST_WEIGHT;
        let (space, owner) = (self.spaces.entry(event.space).or_default(), Owner { stack, weight });
        space.set(&mut self.tallies, Measure::Resident, start..start + bytes, owner);
    }

    fn leave(&mut self, number: u64, pid: u32, is_exit: bool) {
        let Some(space) = self.spaces.get_mut(&number) else { return };
        space.threads = space.threads.saturating_sub(1);
        let is_over = match number {
            FIRST_SPACE => !is_exit && self.first_pid == Some(pid),
            _ => space.threads == 0,
        };
        if is_over && let Some(space) = self.spaces.remove(&number) {
            space.close(&mut self.tallies, is_exit);
        }
    }
}

/// Where a running process's heap ends: at the end of its mapping, or where it will start.
fn heap_end(pid: u32) -> Option<u64> {
    const START_BRK_AFTER_NAME: usize = 44;
    let read = |name| {
        let bytes = std::fs::read(format!("/proc/{pid}/{name}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    match read("maps")?.lines().rfind(|line| line.ends_with(" [heap]")) {
        Some(line) => u64::from_str_radix(line.split(['-', ' ']).nth(1)?, 16).ok(),
        None => {
            read("stat")?.rsplit_once(") ")?.1.split(' ').nth(START_BRK_AFTER_NAME)?.parse().ok()
        }
    }
}
