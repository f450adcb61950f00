//! The folder that holds a monitor's sockets and state.
//!
//! Pods mount its `clients` folder, so that is never removed or made anew, and its inode stays.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use memwarden_protocol::{CLIENT_SOCKET, CLIENTS_FOLDER, DEFAULT_RUN_DIR, RUN_DIR_VARIABLE};

const DEFAULT_EVENTS_DIR: &str = "/var/lib/memwarden/events";

#[derive(Clone, Debug)]
pub struct RunDir(PathBuf);

impl RunDir {
    pub fn new(path: &Path) -> Self {
        Self(std::path::absolute(path).unwrap_or_else(|_| path.to_owned()))
    }

    pub fn from_environment() -> Self {
        let chosen = std::env::var_os(RUN_DIR_VARIABLE).filter(|path| !path.is_empty());
        Self::new(chosen.as_deref().map_or(Path::new(DEFAULT_RUN_DIR), Path::new))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn clients(&self) -> PathBuf {
        self.0.join(CLIENTS_FOLDER)
    }

    pub fn client_socket(&self) -> PathBuf {
        self.0.join(CLIENT_SOCKET)
    }

    pub fn control_socket(&self) -> PathBuf {
        self.0.join("control.sock")
    }

    pub fn state_file(&self) -> PathBuf {
        self.0.join("state.json")
    }

    /// Leads to the folder of the events, so that they can be read while no monitor runs.
    pub fn events_link(&self) -> PathBuf {
        self.0.join("events")
    }

    /// By default the node's monitor keeps its events across reboots, and any other in its folder.
    pub fn link_events(&self, chosen: Option<&Path>) -> Result<()> {
        let is_default = self.0 == Path::new(DEFAULT_RUN_DIR);
        let own = if is_default { DEFAULT_EVENTS_DIR.into() } else { self.0.join("events.d") };
        let (folder, link) = (std::path::absolute(chosen.unwrap_or(&own))?, self.events_link());
        // If this fails, the journal says so each time that it tries.
        let _ = fs::create_dir_all(&folder);
        let _ = fs::remove_file(&link);
        std::os::unix::fs::symlink(folder, &link)
            .with_context(|| format!("cannot make {}", link.display()))
    }

    /// Makes the folder if need be, and holds it against any other monitor until the file closes.
    pub fn claim(&self) -> Result<File> {
        let shown = self.0.display();
        for folder in [&self.0, &self.clients()].into_iter().filter(|folder| !folder.exists()) {
            let made = fs::DirBuilder::new().recursive(true).mode(0o755).create(folder);
            made.and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
                .with_context(|| {
                    format!("cannot make {shown}; {RUN_DIR_VARIABLE} names another folder")
                })?;
        }
        let lock = File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .mode(0o600)
            .open(self.0.join("lock"));
        let lock = lock.with_context(|| {
            format!("cannot write in {shown}; {RUN_DIR_VARIABLE} names another folder")
        })?;
        // A monitor that has just been killed may still be on its way out.
        for _ in 0..100 {
            if lock.try_lock().is_ok() {
                return Ok(lock);
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        bail!("another monitor is serving in {shown}")
    }

    /// Makes or removes one of the empty files that tell preloads how things stand.
    pub fn set_mark(&self, name: &str, present: bool) -> Result<()> {
        let path = self.0.join(name);
        let outcome = match (present, path.exists()) {
            (true, false) => fs::write(&path, ""),
            (false, true) => fs::remove_file(&path),
            _ => Ok(()),
        };
        outcome.with_context(|| format!("cannot change {}", path.display()))
    }
}
