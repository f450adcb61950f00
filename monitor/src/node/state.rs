//! What a restarted monitor needs that no witness can tell it: the tenants, their terms and counts.
//!
//! The state file is replaced in one step. Each cgroup tenant's record is also kept in an extended
//! attribute of its cgroup, as of its last change of terms, and a damaged file is rebuilt from those.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{BuildHasher, Hash, Hasher};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memwarden_protocol::kernel::owner_pid;
use serde::{Deserialize, Serialize};

use super::Node;
use super::home::{Home, Papers};
use super::mode::Modes;
use crate::ledger::{Budget, Gpu, Policy, Tenant, TenantId};
use crate::run_dir::RunDir;
use crate::sources::nvml::Card;
use crate::tenants::{Extent, cgroup};

const VERSION: u32 = 1;

/// While counts change fast, saving them takes at most one part in this many of the time.
const SAVING_SHARE: u32 = 20;

#[derive(Default, Serialize, Deserialize)]
struct State {
    version: u32,
    /// Pids and cgroup ids mean nothing after a reboot.
    boot_id: String,
    mode: Modes,
    /// A tenant comes before those within it.
    tenants: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    name: String,
    parent: Option<String>,
    /// The folder of the monitor whose tenant it is.
    run_dir: PathBuf,
    #[serde(flatten)]
    papers: Papers,
    on_breach: Policy,
    grace_bytes: u64,
    frozen: bool,
    audited: bool,
    pinned: Budget,
    host_peak: u64,
    /// By UUID.
    gpus: BTreeMap<String, Budget>,
}

pub struct Store {
    written: Vec<u8>,
    /// Of the counts in `written`.
    fingerprint: u64,
    next_save: Instant,
    /// Why the last save failed.
    pub trouble: Option<String>,
}

fn boot_id() -> String {
    static ID: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
    });
    ID.clone()
}

/// Only root can write the first, so a tenant's user cannot change what root's monitor reads.
fn attribute() -> &'static str {
    if rustix::process::geteuid().is_root() { "trusted.memwarden" } else { "user.memwarden" }
}

fn parse(bytes: &[u8]) -> Result<State> {
    let state: State = serde_json::from_slice(bytes)?;
    ensure!(
        state.version == VERSION,
        "it has version {}, and this memwarden reads version {VERSION}",
        state.version
    );
    Ok(if state.boot_id == boot_id() { state } else { State::default() })
}

fn rebuild(run_dir: &RunDir) -> State {
    let mut value = vec![0; 64 << 10];
    let folders = cgroup::top().map(cgroup::walk).unwrap_or_default();
    let records = folders.into_iter().filter_map(|folder| {
        let length = rustix::fs::getxattr(&folder, attribute(), &mut value[..]).ok()?;
        let mut copy = parse(&value[..length]).ok()?;
        let record = copy.tenants.pop()?;
        (record.run_dir == run_dir.path() && record.papers.extent.cgroup()?.folder == folder)
            .then_some((copy.mode, record))
    });
    let (modes, tenants): (Vec<_>, _) = records.unzip();
    State { mode: modes.last().copied().unwrap_or_default(), tenants, ..State::default() }
}

/// The saved tenants. A file that cannot be read is set aside.
fn load(run_dir: &RunDir) -> State {
    let path = run_dir.state_file();
    let outcome = match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return rebuild(run_dir),
        read => read.map_err(Into::into).and_then(|bytes| parse(&bytes)),
    };
    outcome.unwrap_or_else(|cause| {
        let names = (1..=u32::MAX).map(|number| path.with_extension(format!("json.damaged-{number}")));
        let aside = names.into_iter().find(|name| !name.exists()).unwrap_or_default();
        let fate = fs::rename(&path, &aside).map_or_else(|e| format!("cannot be set aside ({e})"), |()| format!("is set aside as {}", aside.display()));
        tracing::error!("the state file {} is damaged ({cause:#}) and {fate}; rebuilding the tenants from their cgroups", path.display());
        rebuild(run_dir)
    })
}

/// For `uninstall`: each saved tenant's extent and whether it is frozen. They are saved no more.
pub fn saved_extents(run_dir: &RunDir) -> Vec<(Extent, bool)> {
    let records = load(run_dir).tenants;
    for cgroup in records.iter().filter_map(|record| record.papers.extent.cgroup()) {
        let _ = rustix::fs::removexattr(&cgroup.folder, attribute());
    }
    records.into_iter().map(|record| (record.papers.extent, record.frozen)).collect()
}

fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let fresh = path.with_extension("json.new");
    fs::File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(&fresh)?
        .write_all(bytes)?;
    Ok(fs::rename(fresh, path)?)
}

impl Node {
    /// Takes up the tenants of the monitor before.
    pub(super) fn restore(&mut self) -> Result<()> {
        self.recovering = true;
        let state = load(&self.run_dir);
        self.mode = state.mode;
        for mut record in state.tenants {
            let budget = |(gpu, state): (Gpu, &super::CardState)| {
                let own = record.gpus.remove(&state.card.uuid_text);
                own.or(record.gpus.remove(&Card::lost_name(gpu))).unwrap_or_default()
            };
            let budgets =
                self.cards.iter().enumerate().map(budget).chain([record.pinned]).collect();
            let parent = record.parent.and_then(|name| self.ledger.named(&name));
            let mut tenant =
                Tenant::new(record.name, parent, record.on_breach, record.grace_bytes, budgets);
            (tenant.frozen, tenant.audited) = (record.frozen, record.audited);
            let home = Home {
                absent_gpus: record.gpus,
                host_peak: record.host_peak,
                ..Home::new(record.papers)
            };
            self.add_tenant(tenant, home).context("cannot restore a tenant")?;
        }
        let next_save = Instant::now();
        self.store = Some(Store { written: Vec::new(), fingerprint: 0, next_save, trouble: None });
        Ok(())
    }

    /// Finds the processes of all tenants, old and new.
    pub(super) fn find_processes(&mut self) {
        self.catch_up();
        self.reconcile_with_kernel();
        for id in self.outermost_tenants() {
            self.find_pages(id);
        }
    }

    /// Finds the processes that only the kernel knows of, and clears what belongs to nobody.
    pub(super) fn reconcile_with_kernel(&mut self) {
        let Some(kernel) = &self.gates.kernel else { return };
        let mut owners = [kernel.owners(), kernel.tenants()].concat();
        owners.sort_unstable();
        owners.dedup();
        let cgroups: std::collections::HashSet<_> =
            self.homes.keys().filter_map(|id| self.cgroup_id(*id)).collect();
        for owner in owners.into_iter().filter(|owner| !cgroups.contains(owner)) {
            let holds = |gpu: &usize| {
                self.gates.kernel.as_ref().is_some_and(|kernel| kernel.usage(owner, *gpu).bytes > 0)
            };
            let gpus: Vec<_> = self.gpus().filter(holds).collect();
            match owner_pid(owner).filter(|pid| self.track(*pid, None).is_some()) {
                Some(pid) => gpus.into_iter().for_each(|gpu| _ = self.ledger.holding_mut(pid, gpu)),
                None => self.gates.kernel.iter_mut().for_each(|kernel| kernel.forget(owner)),
            }
        }
    }

    /// Ends the recovery, once every witness has been heard.
    pub(super) fn resume(&mut self) {
        self.ledger.admit_all();
        self.recovering = false;
        for tenant in self.ledger.tenants().map(|(id, _)| id).collect::<Vec<_>>() {
            for gpu in self.gpus() {
                if let Err(cause) = self.write_bounds(gpu, self.kernel_ceiling(tenant, gpu)) {
                    tracing::error!("{cause:#}");
                }
                self.settle(tenant, gpu);
            }
        }
        self.retire_tenants();
        self.save();
    }

    fn serialise(&self, tenants: impl Iterator<Item = TenantId>) -> Vec<u8> {
        let record = |id| {
            let (tenant, home) = (self.ledger.tenant(id)?, self.homes.get(&id)?);
            let uuids = self.cards.iter().map(|state| state.card.uuid_text.clone());
            Some(Record {
                name: tenant.name.clone(),
                parent: tenant
                    .parent
                    .and_then(|parent| self.ledger.tenant(parent))
                    .map(|parent| parent.name.clone()),
                run_dir: self.run_dir.path().to_owned(),
                papers: home.papers.clone(),
                on_breach: tenant.policy,
                grace_bytes: tenant.grace,
                frozen: tenant.frozen,
                audited: tenant.audited,
                pinned: tenant.budgets.last()?.clone(),
                host_peak: home.host_peak,
                gpus: uuids
                    .zip(tenant.budgets.iter().cloned())
                    .filter(|(_, budget)| *budget != Budget::default())
                    .chain(home.absent_gpus.clone())
                    .collect(),
            })
        };
        // A path that is not UTF-8 cannot be written, and must not take the other tenants with it.
        let tenants = tenants
            .filter_map(record)
            .filter(|record| {
                record.papers.extent.cgroup().is_none_or(|cgroup| cgroup.folder.to_str().is_some())
            })
            .collect();
        serde_json::to_vec(&State {
            version: VERSION,
            boot_id: boot_id(),
            mode: self.mode,
            tenants,
        })
        .unwrap_or_default()
    }

    /// Writes the state file, if anything has changed.
    pub(super) fn save(&mut self) {
        let started = Instant::now();
        let state = |_| (self.serialise(self.ledger.outside_in().into_iter()), self.fingerprint());
        let state = self.store.as_ref().map(state);
        let Some((store, (bytes, fingerprint))) = self.store.as_mut().zip(state) else { return };
        if store.written == bytes {
            store.fingerprint = fingerprint;
            return;
        }
        let path = self.run_dir.state_file();
        let trouble = replace(&path, &bytes)
            .err()
            .map(|cause| format!("cannot write {}: {cause:#}", path.display()));
        match &trouble {
            Some(trouble) if store.trouble.is_none() => tracing::error!("{trouble}"),
            Some(_) => {}
            None => (store.written, store.fingerprint) = (bytes, fingerprint),
        }
        (store.trouble, store.next_save) = (trouble, started + started.elapsed() * SAVING_SHARE);
    }

    /// Far cheaper than the state's text.
    fn fingerprint(&self) -> u64 {
        let mut hasher = foldhash::quality::FixedState::default().build_hasher();
        for (id, tenant) in self.ledger.tenants() {
            (id, &tenant.budgets, self.homes.get(&id).map(|home| home.host_peak)).hash(&mut hasher);
        }
        hasher.finish()
    }

    /// Saves, if a count has changed or a tenant has ended.
    pub(super) fn save_counts(&mut self) {
        if self.store.as_ref().is_some_and(|store| store.fingerprint != self.fingerprint()) {
            self.save();
        }
    }

    /// Saves now, or under a flood of changes at the next tick.
    pub(super) fn save_soon(&mut self) {
        if self.store.as_ref().is_some_and(|store| Instant::now() >= store.next_save) {
            self.save();
        }
    }

    pub(super) fn forget_terms(&self, id: TenantId) {
        let cgroup = self.homes.get(&id).and_then(|home| home.extent().cgroup());
        if let Some(cgroup) = cgroup.filter(|cgroup| self.store.is_some() && cgroup.exists()) {
            let _ = rustix::fs::removexattr(&cgroup.folder, attribute());
        }
    }

    /// Renews the copy on its cgroup.
    pub(super) fn copy_terms(&mut self, id: TenantId) {
        if let Some(cgroup) = self
            .homes
            .get(&id)
            .and_then(|home| home.extent().cgroup())
            .filter(|_| self.store.is_some())
        {
            let record = self.serialise(std::iter::once(id));
            if let Err(cause) = rustix::fs::setxattr(
                &cgroup.folder,
                attribute(),
                &record,
                rustix::fs::XattrFlags::empty(),
            ) {
                tracing::warn!(
                    "cannot keep a copy of the terms on {}: {cause}",
                    cgroup.folder.display()
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release writes it. It must go on opening.
    const VERSION_1: &str = r#"{"version":1,"boot_id":"BOOT","mode":{"now":"audit","configured":"enforce"},
        "tenants":[{"name":"job","parent":null,"run_dir":"/run/memwarden","origin":"run",
        "extent":{"cgroup":{"folder":"/sys/fs/cgroup/memwarden-7","id":99}},"since":"2026-12-25T10:00:00Z",
        "owner":{"pid":7,"started":5},"user":0,"pod":{"namespace":"a","name":"b","container":"c","uid":"u"},
        "weakness":null,"notes":["n"],"wants_compute_limit":true,"only_observed":false,
        "watches_pinned":true,"memory":[{"v1":"/a"},{"v2":"/b"}],"host_peak":1,
        "on_breach":"freeze","grace_bytes":3,"frozen":true,"audited":true,"pinned":BUDGET,"gpus":{"GPU-a":BUDGET}}]}"#;
    const BUDGET: &str = r#"{"limit":9,"first_limit":8,"floor":7,"peak":6,"refusals":5,"breaches":4,
        "would_refuse":2,"is_over":true,"context_bytes":3}"#;

    #[test]
    fn version_1_opens_whole() {
        let text = VERSION_1.replace("BUDGET", BUDGET).replace("BOOT", &boot_id());
        let again = serde_json::to_value(parse(text.as_bytes()).unwrap()).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(&text).unwrap());
    }

    #[test]
    fn the_tenants_of_another_boot_are_gone() {
        assert!(parse(VERSION_1.replace("BUDGET", BUDGET).as_bytes()).unwrap().tenants.is_empty());
    }
}
