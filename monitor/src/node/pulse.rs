//! Shows the preloads that wait their turn that the monitor is busy, and not away.

use std::time::{Duration, Instant};

use memwarden_protocol::message::PULSE_MS;
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};

use crate::run_dir::RunDir;

#[derive(Default)]
pub struct Pulse(Option<Instant>);

impl Pulse {
    /// Call it for each request. It touches the socket's file when that is due.
    pub fn beat(&mut self, run_dir: &RunDir) {
        if self.0.is_none_or(|last| last.elapsed() >= Duration::from_millis(PULSE_MS.into())) {
            self.0 = Some(Instant::now());
            let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
            let times = Timestamps { last_access: now, last_modification: now };
            let _ = rustix::fs::utimensat(CWD, run_dir.client_socket(), &times, AtFlags::empty());
        }
    }
}
