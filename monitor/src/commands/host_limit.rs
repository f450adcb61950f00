//! `run --host-memory`: the kernel's own limit, and a word on whom it has killed.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::ledger::Pid;
use crate::say;
use crate::tenants::cgroup::{self, Cgroup, RUN_PREFIX};
use crate::tenants::memory::{self, Controller};
use crate::tenants::process;
use crate::views::text::{bytes, printable};

/// A killed process cannot be asked for its size, so sizes are noted while the use changes.
const LOOK_EVERY: Duration = Duration::from_millis(20);
const MOST_NAMED: usize = 5;
const REMEDY: &str = "start it in a scope of its own: \
    systemd-run --user --scope -p Delegate=yes memwarden run ...";

pub struct HostLimit {
    controller: Controller,
    /// A cgroup that was made for this: the command's in the v1 hierarchy, or `run`'s own in v2.
    made: Option<PathBuf>,
    reporter: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl HostLimit {
    /// `own` is the command's v2 cgroup, or why it has none.
    pub fn set(limit: u64, own: Result<&Cgroup, &str>) -> Result<Self> {
        let mut this = match memory::v1_folder_of(std::process::id()) {
            Some(parent) => Self::in_v1(&parent, own.ok())?,
            None => Self::in_v2(own.map_err(|cause| anyhow::anyhow!("{cause}; {REMEDY}"))?)?,
        };
        this.controller.set_limit(limit).context("the kernel does not take the limit")?;
        let ((stop, stopped), controller) = (mpsc::channel(), this.controller.clone());
        let reporter = std::thread::spawn(move || report_kills(&controller, limit, &stopped));
        this.reporter = Some((stop, reporter));
        Ok(this)
    }

    /// The monitor finds it by its name, which is that of the v2 cgroup.
    fn in_v1(parent: &Path, own: Option<&Cgroup>) -> Result<Self> {
        let by_pid = format!("{RUN_PREFIX}{}", std::process::id());
        let folder =
            parent.join(own.and_then(|own| own.folder.file_name()).unwrap_or(by_pid.as_ref()));
        fs::create_dir(&folder)
            .with_context(|| format!("cannot make a cgroup in {}", parent.display()))?;
        Ok(Self { controller: Controller::V1(folder.clone()), made: Some(folder), reporter: None })
    }

    /// A cgroup hands a controller down only while it has no process itself, so `run` steps aside.
    fn in_v2(own: &Cgroup) -> Result<Self> {
        let mut this =
            Self { controller: Controller::V2(own.folder.clone()), made: None, reporter: None };
        let beside = |name| own.folder.with_file_name(name);
        let enable = || fs::write(beside("cgroup.subtree_control"), "+memory");
        if this.controller.used().is_some() || enable().is_ok() {
            return Ok(this);
        }
        let offered = fs::read_to_string(beside("cgroup.controllers"))?;
        ensure!(offered.contains("memory"), "this cgroup has no memory controller; {REMEDY}");
        let aside = own.folder.with_extension("run");
        fs::create_dir(&aside)?;
        fs::write(this.made.insert(aside).join("cgroup.procs"), "0")?;
        enable().ok().with_context(|| format!("other processes share this cgroup; {REMEDY}"))?;
        Ok(this)
    }

    /// The cgroup that the command must join beside its v2 one.
    pub fn folder_to_join(&self) -> Option<&Path> {
        self.made.as_deref().filter(|_| matches!(self.controller, Controller::V1(_)))
    }

    /// Takes a last look. Call it before the tenant ends, which takes its cgroup away.
    pub fn stop_reporting(&mut self) {
        if let Some((stop, reporter)) = self.reporter.take() {
            drop(stop);
            let _ = reporter.join();
        }
    }

    /// With no monitor left to remove the cgroup, the command's daemons go back to the caller's.
    pub fn release_processes(&self) {
        if let Some(Ok(cgroup)) = self.folder_to_join().map(|folder| Cgroup::open(folder.into())) {
            cgroup.release_processes();
        }
    }
}

impl Drop for HostLimit {
    fn drop(&mut self) {
        self.stop_reporting();
        let Some(made) = &self.made else { return };
        if let Controller::V2(folder) = &self.controller {
            if Cgroup::open(folder.clone()).is_ok_and(|own| own.is_populated()) {
                return;
            }
            let _ = fs::write(made.with_file_name("cgroup.subtree_control"), "-memory");
            let _ = fs::write(made.with_file_name("cgroup.procs"), "0");
        }
        for folder in cgroup::walk(made).iter().rev() {
            let _ = fs::remove_dir(folder);
        }
    }
}

type Sizes = HashMap<Pid, (String, u64)>;

fn sizes(controller: &Controller) -> Sizes {
    let (Controller::V1(folder) | Controller::V2(folder)) = controller;
    let pids = Cgroup::open(folder.clone()).map(|cgroup| cgroup.pids()).unwrap_or_default();
    let size = |pid| Some((pid, (process::command(pid)?, memory::resident_bytes(pid)?)));
    pids.into_iter().filter_map(size).collect()
}

fn report_kills(controller: &Controller, limit: u64, stopped: &mpsc::Receiver<()>) {
    let (mut kills, mut noted_at, mut noted) = (0, 0, Sizes::new());
    loop {
        let is_last = stopped.recv_timeout(LOOK_EVERY) != Err(RecvTimeoutError::Timeout);
        let used = controller.used().unwrap_or(0);
        // The sizes come first: if no kill is counted after them, they are from before it.
        let fresh = (used.abs_diff(noted_at) > limit / 100).then(|| sizes(controller));
        let now = controller.kills().unwrap_or(kills);
        if now > kills {
            say(describe(now - kills, limit, &noted));
            kills = now;
        } else if let Some(fresh) = fresh {
            (noted_at, noted) = (used, fresh);
        }
        if is_last {
            return;
        }
    }
}

fn describe(kills: u64, limit: u64, sizes: &Sizes) -> String {
    let mut largest: Vec<_> = sizes.iter().collect();
    largest.sort_by_key(|(_, (_, size))| Reverse(*size));
    let name = |(pid, (command, size)): &(&Pid, &(String, u64))| {
        format!("{} (pid {pid}) with {}", printable(command), bytes(*size))
    };
    let names: Vec<_> = largest.iter().take(MOST_NAMED).map(name).collect();
    let names = if names.is_empty() { "unknown".into() } else { names.join(", ") };
    format!(
        "out of host memory: the kernel killed {kills} process(es) under the limit of {}; the largest just before: {names}",
        bytes(limit)
    )
}
