//! The OCI `createRuntime` hook, for podman, Docker and runc.
//!
//! It runs when the container has its cgroup and its mounts, and before its root is changed or made
//! read-only. The spec can no longer be edited, so the hook makes the mounts itself.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::container::{self, Container, Mount};
use crate::dialects::Terms;
use crate::inject::{self, LIBRARY, PRELOAD_LIST};
use crate::plan::{self, Plan};
use crate::rootfs::{self, Detached, Root};
use crate::{Config, Monitor, Supply};

/// CRI-O reads podman's folder of hooks, and marks its containers with this. They are NRI's.
const KUBERNETES_MARK: &str = "io.kubernetes.pod.namespace";

#[derive(Deserialize)]
struct State {
    id: String,
    pid: u32,
    bundle: PathBuf,
}

/// The parts of `config.json` that matter here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    root: Place,
    process: Process,
    mounts: Vec<Mount>,
    annotations: BTreeMap<String, String>,
    linux: Linux,
}

#[derive(Default, Deserialize)]
struct Place {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Process {
    env: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Linux {
    devices: Vec<Place>,
}

/// `state` is what the runtime writes to a hook. An error keeps the container from starting.
pub fn run(state: impl Read, monitor: &impl Monitor) -> Result<()> {
    let state: State = serde_json::from_reader(state)
        .context("expected a container's state on standard input, as a runtime gives a hook")?;
    let file = state.bundle.join("config.json");
    let read = || anyhow::Ok(serde_json::from_slice::<Spec>(&fs::read(&file)?)?);
    let spec = read().with_context(|| format!("cannot read {}", file.display()))?;
    let container = Container {
        id: state.id,
        pod: None,
        annotations: spec.annotations,
        environment: container::environment(&spec.process.env),
        mounts: spec.mounts,
        devices: spec.linux.devices.into_iter().map(|device| device.path).collect(),
        pid: state.pid,
    };
    if !plan::concerns(&container) || container.annotations.contains_key(KUBERNETES_MARK) {
        return Ok(());
    }
    let node = match monitor.node() {
        Ok(node) => node,
        Err(cause) => {
            let terms = Terms::of(&container);
            let is_needed =
                (terms.limits_anything() || terms.fault.is_some()) && !container.has_hami();
            return if is_needed { Err(cause) } else { Ok(()) };
        }
    };
    let plan = Plan::new(&container, &Config::default(), &node);
    plan.check(&node)?;
    let bind = |unpreloaded| monitor.bind(plan.tenant(&container, &node, unpreloaded)?);
    if !plan.holds() {
        // A container that is only shown must never fail for our sake.
        let _ = bind(None);
        return Ok(());
    }
    let obstacle = inject::obstacle(&container);
    if obstacle.is_none() {
        let root = state.bundle.join(spec.root.path);
        mount(state.pid, &root, &state.bundle, &monitor.supply()?)?;
    }
    bind(obstacle)
}

/// The list lies in the bundle, which the runtime removes with the container.
fn mount(pid: u32, root: &Path, bundle: &Path, supply: &Supply) -> Result<()> {
    let root = rootfs::among_mounts_of(pid, || Root::open(root))?;
    let (list, text) =
        (bundle.join("ld.so.preload"), inject::preload_list(&root.read(PRELOAD_LIST)?));
    fs::write(&list, text)
        .and_then(|()| fs::set_permissions(&list, fs::Permissions::from_mode(0o644)))
        .with_context(|| format!("cannot write {}", list.display()))?;
    let clients = inject::clients_folder();
    let mounts = [
        (Detached::of(&supply.library)?, LIBRARY),
        (Detached::of(&supply.clients)?, &clients),
        (Detached::of(&list)?, PRELOAD_LIST),
    ];
    rootfs::among_mounts_of(pid, || {
        // This thread has a mask of its own, and any user must be able to enter what it makes.
        rustix::process::umask(rustix::fs::Mode::empty());
        mounts.iter().try_for_each(|(source, path)| root.attach(source, path))
    })
}
