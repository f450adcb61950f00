//! Pinned host memory. It is charged by the page, and goes with the context that pinned it.

use super::{Out, linear};
use crate::call::{Call, Outcome, pass_unless};
use crate::process::Process;
use crate::table::{Entry, Kind};
use crate::watch;

pub fn allocate(call: &Call, out: Out<u64>, bytes: u64) -> Outcome {
    pass_unless(!out.is_null())?;
    let (_, entry) = linear::in_context(Kind::Pinned, bytes)?;
    linear::whole(call, Process::host()?, entry, out.word())
}

pub fn register(call: &Call, address: u64, bytes: u64) -> Outcome {
    let entry = Entry { key: address, ..linear::in_context(Kind::Registered, bytes)?.1 };
    let host = Process::host()?;
    // Programs take the driver's "already registered" for a success, so that comes before a refusal.
    if host.process.look_up(Kind::Registered, address).is_some() {
        call.run()?;
        linear::record(&mut host.ticket(bytes, 0, 0), entry, Out::NOWHERE.word())?;
    } else {
        linear::whole(call, host, entry, Out::NOWHERE.word())?;
    }
    watch::begin(host, &entry);
    Ok(())
}
