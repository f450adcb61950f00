//! The mounts and variables that a new container gets, and its own `/etc/ld.so.preload`.
//!
//! At creation the image cannot be read yet. So each container mounts a list of its own, which names
//! only our library. What that mount hides is added at the start, before the program runs.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memwarden_protocol::{DEFAULT_RUN_DIR, RUN_DIR_VARIABLE};

use super::api::{Adjustment, Variable};
use crate::container::{Container, Mount};
use crate::inject::{self, LIBRARY, PRELOAD_LIST, PRELOAD_VARIABLE};
use crate::rootfs::{self, Root};
use crate::{Config, Supply};

/// Where a list that the pod itself mounts is moved to.
const THEIR_LIST: &str = "/.memwarden/their-ld.so.preload";

/// The folder with a list for each container, named by its id.
pub struct Lists(PathBuf);

impl Lists {
    pub fn new(config: &Config) -> Self {
        Self(config.library_folder.join("lists"))
    }

    fn path(&self, id: &str) -> Result<PathBuf> {
        ensure!(id.bytes().all(|c| c.is_ascii_alphanumeric()), "{id:?} is not a container's id");
        Ok(self.0.join(id))
    }

    /// In place, because the file may be mounted already.
    fn write(&self, id: &str, theirs: &str) -> Result<PathBuf> {
        let (path, text) = (self.path(id)?, inject::preload_list(theirs));
        if !fs::read_to_string(&path).is_ok_and(|found| found == text) {
            fs::create_dir_all(&self.0)
                .and_then(|()| fs::write(&path, text))
                .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644)))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(path)
    }

    /// Adds the libraries that the image or the pod lists.
    pub fn complete(&self, container: &Container) -> Result<()> {
        if !self.path(&container.id)?.exists() {
            return Ok(());
        }
        let root = Root::open(format!("/proc/{}/root", container.pid).as_ref())?;
        let theirs = if container.mount_at(THEIR_LIST).is_some() {
            root.read(THEIR_LIST)?
        } else {
            rootfs::among_mounts_of(container.pid, || root.uncovered())?.read(PRELOAD_LIST)?
        };
        self.write(&container.id, &theirs).map(drop)
    }

    pub fn remove(&self, id: &str) {
        let _ = self.path(id).map(fs::remove_file);
    }

    /// Removes those of the containers that went while the plugin was away.
    pub fn retain(&self, ids: &HashSet<&str>) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if !entry.file_name().to_str().is_some_and(|id| ids.contains(id)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

pub fn adjustment(container: &Container, supply: &Supply, lists: &Lists) -> Result<Adjustment> {
    let (mut mounts, mut environment) = (Vec::new(), Vec::new());
    // Two plugins may not set the same thing, unless the second removes it first.
    let mut mount = |source: &Path, destination: &str| {
        if container.mount_at(destination).is_some() {
            mounts.push(Mount { destination: format!("-{destination}"), ..Mount::default() });
        }
        mounts.push(Mount {
            destination: destination.into(),
            kind: "bind".into(),
            source: source.display().to_string(),
            options: ["bind", "ro", "rprivate"].map(Into::into).into(),
        });
    };
    mount(&supply.library, LIBRARY);
    mount(&supply.clients, &inject::clients_folder());
    let theirs = container.mount_at(PRELOAD_LIST);
    if let Some(theirs) = theirs {
        mount(theirs.source.as_ref(), THEIR_LIST);
    }
    // A volume on /etc may have no room for a mount point. Then the variable must do.
    if theirs.is_some() || container.mount_at("/etc").is_none() {
        mount(&lists.write(&container.id, "")?, PRELOAD_LIST);
    }

    let mut set = |name: &str, value: String| {
        if container.variable(name).is_some() {
            environment.push(Variable { name: format!("-{name}"), value: String::new() });
        }
        environment.push(Variable { name: name.into(), value });
    };
    set(
        PRELOAD_VARIABLE,
        inject::merge(container.variable(PRELOAD_VARIABLE).unwrap_or_default(), ":"),
    );
    // A program that is linked with the shared AddressSanitizer would abort behind any preload.
    let theirs = container.variable("ASAN_OPTIONS").map(|options| format!(":{options}"));
    set("ASAN_OPTIONS", format!("verify_asan_link_order=0{}", theirs.unwrap_or_default()));
    if container.variable(RUN_DIR_VARIABLE).is_some() {
        set(RUN_DIR_VARIABLE, DEFAULT_RUN_DIR.into());
    }
    Ok(Adjustment { mounts, environment })
}
