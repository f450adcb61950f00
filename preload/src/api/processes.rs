//! NVML's lists of processes. A tenant sees its own only, under the pids that it knows them by.
//!
//! Every list is of records that are some words long and start with a 32-bit pid.

use memwarden_protocol::message::Verdict;

use super::Out;
use crate::authority;
use crate::call::{Call, Outcome, Stop, pass_unless};
use crate::process::Process;
use crate::sys::Mapped;

const NOT_FOUND: Stop = Stop::error(6);
const INSUFFICIENT_SIZE: Stop = Stop::error(7);

/// More than a GPU has room for.
pub const MOST_PROCESSES: u32 = 4096;

/// `nvmlProcessDetailList_v1_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DetailList {
    version: u32,
    mode: u32,
    count: u32,
    records: Out<u64>,
}

fn governed() -> Result<&'static Process, Stop> {
    let process = Process::begin().or(Err(Stop::PASS))?;
    pass_unless(process.has_monitor()).map(|()| process)
}

/// Moves the tenant's records to the front, and returns how many they are.
fn keep_own(process: &Process, list: Out<u64>, count: u32, words: usize) -> u32 {
    let (mut kept, mut is_governed) = (0, true);
    for index in 0..count {
        let (from, to) = (list.offset(index as usize * words), list.offset(kept as usize * words));
        let first = from.get().unwrap_or(0);
        let mut pid = first & 0xffff_ffff;
        match is_governed.then(|| authority::identify(process, pid)).flatten() {
            Some(reply) if reply.verdict == Verdict::REFUSED => continue,
            Some(reply) if reply.verdict == Verdict::GRANTED => pid = reply.used & 0xffff_ffff,
            _ => is_governed = false,
        }
        to.copy_from(from, words);
        to.set(first & !0xffff_ffff | pid);
        kept += 1;
    }
    kept
}

/// The driver fills a list of ours, so that the count is right even for a caller with no room.
pub fn running(call: &Call, count: Out<u32>, list: Out<u64>, words: usize) -> Outcome {
    let room = count.get().ok_or(Stop::PASS)?;
    pass_unless(room == 0 || !list.is_null())?;
    let process = governed()?;
    let mut all = Mapped::<u64>::zeroed(MOST_PROCESSES as usize * words).ok_or(Stop::PASS)?;
    let (mut whole, mut found, all) = (*call, MOST_PROCESSES, Out::at(all.as_mut_ptr()));
    [whole.registers[1], whole.registers[2]] = [Out::at(&raw mut found).address(), all.address()];
    whole.run().or(Err(Stop::PASS))?;
    let own = keep_own(process, all, found.min(MOST_PROCESSES), words);
    count.set(own);
    if own > room {
        return Err(INSUFFICIENT_SIZE);
    }
    list.copy_from(all, own as usize * words);
    Ok(())
}

pub fn details(call: &Call, out: Out<DetailList>) -> Outcome {
    let process = governed()?;
    call.run()?;
    if let Some(list) = out.get().filter(|list| !list.records.is_null()) {
        out.set(DetailList { count: keep_own(process, list.records, list.count, 4), ..list });
    }
    Ok(())
}

/// `nvmlProcessUtilizationSample_t`. NVML has an error for a list with nothing on it.
pub fn samples(call: &Call, count: Out<u32>, list: Out<u64>) -> Outcome {
    pass_unless(!list.is_null())?;
    let process = governed()?;
    call.run()?;
    let found = count.get().unwrap_or(0);
    let own = keep_own(process, list, found, 4);
    count.set(own);
    if own == 0 && found != 0 { Err(NOT_FOUND) } else { Ok(()) }
}
