//! What a restarted monitor needs that no witness can tell it: the tenants, their terms and counts.
//!
//! The state file is replaced in one step. Each cgroup tenant's record is also kept in an extended
//! attribute of its cgroup, as of its last change of terms, and a damaged file is rebuilt from those.

use std::collections::BTreeMap;
use std::fs;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memwarden_protocol::kernel::owner_pid;
use serde::{Deserialize, Serialize};

use super::Node;
use crate::ledger::{Budget, Policy, Tenant, TenantId};
use crate::run_dir::RunDir;
use crate::tenants::process::Identity;
use crate::tenants::{Extent, cgroup};

const VERSION: u32 = 1;

/// While counts change fast, saving them takes at most one part in this many of the time.
const SAVING_SHARE: u32 = 20;

#[derive(Serialize, Deserialize)]
struct State {
    version: u32,
    /// Pids and cgroup ids mean nothing after a reboot.
    boot_id: String,
    /// A tenant comes before those within it.
    tenants: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    name: String,
    parent: Option<String>,
    /// The folder of the monitor whose tenant it is.
    run_dir: PathBuf,
    extent: Extent,
    owner: Option<Identity>,
    weakness: Option<String>,
    on_breach: Policy,
    grace_bytes: u64,
    frozen: bool,
    /// By UUID.
    gpus: BTreeMap<String, Budget>,
}

pub struct Store {
    written: Vec<u8>,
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

fn parse(bytes: &[u8]) -> Result<Vec<Record>> {
    let state: State = serde_json::from_slice(bytes)?;
    ensure!(
        state.version == VERSION,
        "it has version {}, and this memwarden reads version {VERSION}",
        state.version
    );
    Ok(if state.boot_id == boot_id() { state.tenants } else { Vec::new() })
}

fn rebuild(run_dir: &RunDir) -> Vec<Record> {
    let mut value = vec![0; 64 << 10];
    let folders = cgroup::top().map(cgroup::walk).unwrap_or_default();
    let records = folders.into_iter().filter_map(|folder| {
        let length = rustix::fs::getxattr(&folder, attribute(), &mut value[..]).ok()?;
        let record = parse(&value[..length]).ok()?.pop()?;
        (record.run_dir == run_dir.path() && record.extent.cgroup()?.folder == folder)
            .then_some(record)
    });
    records.collect()
}

/// The saved tenants. A file that cannot be read is set aside.
fn load(run_dir: &RunDir) -> Vec<Record> {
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
    let records = load(run_dir);
    for cgroup in records.iter().filter_map(|record| record.extent.cgroup()) {
        let _ = rustix::fs::removexattr(&cgroup.folder, attribute());
    }
    records.into_iter().map(|record| (record.extent, record.frozen)).collect()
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
    /// Takes up the tenants of the monitor before, with their processes and pages.
    pub(super) fn restore(&mut self) -> Result<()> {
        self.recovering = true;
        for mut record in load(&self.run_dir) {
            let budget = |state: &super::CardState| {
                record.gpus.remove(&state.card.uuid_text).unwrap_or_default()
            };
            let budgets = self.cards.iter().map(budget).collect();
            ensure!(
                record.gpus.values().all(|budget| budget.limit.is_none()) || !self.cards.is_empty(),
                "tenant {:?} has GPU limits, but NVML shows no GPU; mend the driver, or run `memwarden uninstall`",
                record.name
            );
            let parent = record.parent.and_then(|name| self.ledger.named(&name));
            let mut tenant =
                Tenant::new(record.name, parent, record.on_breach, record.grace_bytes, budgets);
            tenant.frozen = record.frozen;
            self.add_tenant(tenant, record.extent, record.owner, record.weakness)
                .context("cannot restore a tenant")?;
        }
        let pids: Vec<_> =
            self.outermost_tenants().iter().flat_map(|id| self.homes[id].extent.pids()).collect();
        for pid in
            pids.into_iter().filter(|pid| crate::sources::page::SharedPage::find(*pid).is_some())
        {
            if self.track(pid, None).is_some() {
                let _ = self.attach_page(pid, None);
            }
        }
        self.store = Some(Store { written: Vec::new(), next_save: Instant::now(), trouble: None });
        self.catch_up();
        self.reconcile_with_kernel();
        Ok(())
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
                extent: home.extent.clone(),
                owner: home.owner,
                weakness: home.weakness.clone(),
                on_breach: tenant.policy,
                grace_bytes: tenant.grace,
                frozen: tenant.frozen,
                gpus: uuids
                    .zip(tenant.budgets.iter().cloned())
                    .filter(|(_, budget)| *budget != Budget::default())
                    .collect(),
            })
        };
        // A path that is not UTF-8 cannot be written, and must not take the other tenants with it.
        let tenants = tenants
            .filter_map(record)
            .filter(|record| serde_json::to_value(&record.extent).is_ok())
            .collect();
        serde_json::to_vec(&State { version: VERSION, boot_id: boot_id(), tenants })
            .unwrap_or_default()
    }

    /// Writes the state file, if anything has changed.
    pub(super) fn save(&mut self) {
        let started = Instant::now();
        let bytes =
            self.store.as_ref().map(|_| self.serialise(self.ledger.tenants().map(|(id, _)| id)));
        let Some((store, bytes)) =
            self.store.as_mut().zip(bytes).filter(|(store, bytes)| store.written != *bytes)
        else {
            return;
        };
        let path = self.run_dir.state_file();
        let trouble = replace(&path, &bytes)
            .err()
            .map(|cause| format!("cannot write {}: {cause:#}", path.display()));
        match &trouble {
            Some(trouble) if store.trouble.is_none() => tracing::error!("{trouble}"),
            Some(_) => {}
            None => store.written = bytes,
        }
        (store.trouble, store.next_save) = (trouble, started + started.elapsed() * SAVING_SHARE);
    }

    /// Saves now, or under a flood of changes at the next tick.
    pub(super) fn save_soon(&mut self) {
        if self.store.as_ref().is_some_and(|store| Instant::now() >= store.next_save) {
            self.save();
        }
    }

    pub(super) fn save_terms(&mut self, id: TenantId) {
        if let Some(cgroup) = self
            .homes
            .get(&id)
            .and_then(|home| home.extent.cgroup())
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
        self.save();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release writes it. It must go on opening.
    const VERSION_1: &str = r#"{"version":1,"boot_id":"BOOT","tenants":[{"name":"job","parent":null,
        "run_dir":"/run/memwarden","extent":{"cgroup":{"folder":"/sys/fs/cgroup/memwarden-7","id":99}},
        "owner":{"pid":7,"started":5},"weakness":null,"on_breach":"freeze","grace_bytes":3,"frozen":true,
        "gpus":{"GPU-a":{"limit":9,"first_limit":8,"floor":7,"peak":6,"refusals":5,"breaches":4,"context_bytes":3}}}]}"#;

    #[test]
    fn version_1_opens_whole() {
        let text = VERSION_1.replace("BOOT", &boot_id());
        let tenants = parse(text.as_bytes()).unwrap();
        let again =
            serde_json::to_value(State { version: 1, boot_id: boot_id(), tenants }).unwrap();
        assert_eq!(again, serde_json::from_str::<serde_json::Value>(&text).unwrap());
    }

    #[test]
    fn the_tenants_of_another_boot_are_gone() {
        assert!(parse(VERSION_1.as_bytes()).unwrap().is_empty());
    }
}
