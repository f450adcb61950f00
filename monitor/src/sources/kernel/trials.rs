//! Proves that a gate's hooks run.
//!
//! An attachment that succeeds proves nothing: an inactive BPF LSM takes programs and never runs
//! them. So the monitor frees a handle of no client, once to be seen and once to be refused.

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use aya::maps::{Array, Map, MapData};
use memwarden_protocol::kernel::SelfTest;

use super::Plain;
use crate::gate::Gate;
use crate::sources::device::Control;

pub struct Trials<'a> {
    control: &'a Control,
    map: Array<MapData, Plain<SelfTest>>,
}

impl<'a> Trials<'a> {
    /// `map` is the `SELF_TEST` of the programs to be proved.
    pub fn new(control: &'a Control, map: OwnedFd) -> Result<Self> {
        Ok(Self { control, map: Map::Array(MapData::from_fd(map)?).try_into()? })
    }

    pub fn prove(&mut self, gate: Gate) -> Result<()> {
        ensure!(self.trial(0)?.1 > 0, "its hooks attach but did not see a test call");
        if gate.refuses() { self.prove_refusal(gate) } else { Ok(()) }
    }

    pub fn prove_refusal(&mut self, gate: Gate) -> Result<()> {
        ensure!(
            self.trial(1)?.0 == Some(libc::ENOMEM),
            "its hook attaches but did not refuse a test call{}",
            if gate == Gate::Lsm { ", as when the BPF LSM is not active" } else { "" }
        );
        Ok(())
    }

    /// The call's errno, and how often its return was seen.
    fn trial(&mut self, refuse: u32) -> Result<(Option<i32>, u64)> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::INSECURE)?;
        let handle = u32::from_ne_bytes(random) | 1;
        self.map.set(0, Plain(SelfTest { handle, refuse, returns: 0 }), 0)?;
        let outcome = self.control.free_nothing(handle);
        let returns = self.map.get(&0, 0)?.0.returns;
        self.map.set(0, Plain(SelfTest::default()), 0)?;
        Ok((outcome.err().and_then(|error| error.raw_os_error()), returns))
    }
}
