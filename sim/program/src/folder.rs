//! The simulation's private folder: the two libraries, the socket beside them, and a run folder.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::TempDir;

const CUDA: &[u8] = include_bytes!(concat!(env!("CARRIED"), "/libmemwarden_sim_cuda.so"));
const NVML: &[u8] = include_bytes!(concat!(env!("CARRIED"), "/libmemwarden_sim_nvml.so"));

/// A socket's path has room for 107 bytes, and about half of them go to what lies below this.
const LONGEST_PARENT: usize = 56;

/// Removed when dropped.
pub struct Folder(TempDir);

impl Folder {
    /// With a private `/dev` the folder goes there, where not even a killed simulator leaves it
    /// behind.
    pub fn create(private_dev: bool, has_limits: bool) -> Result<Self> {
        let parent = match env::temp_dir() {
            _ if private_dev => "/dev".into(),
            temp if temp.is_absolute() && temp.as_os_str().len() <= LONGEST_PARENT => temp,
            _ => "/tmp".into(),
        };
        let made = tempfile::Builder::new().prefix("memwarden-sim.").tempdir_in(&parent);
        let folder =
            Self(made.with_context(|| format!("cannot make a folder in {}", parent.display()))?);
        folder
            .fill(has_limits)
            .with_context(|| format!("cannot write to {}", folder.0.path().display()))?;
        Ok(folder)
    }

    pub fn libraries(&self) -> PathBuf {
        self.0.path().join("lib")
    }

    pub fn run(&self) -> PathBuf {
        self.0.path().join("run")
    }

    /// Absent until a test writes it.
    pub fn nvml_fault(&self) -> PathBuf {
        self.0.path().join("nvml-fault")
    }

    fn fill(&self, has_limits: bool) -> std::io::Result<()> {
        let open_to_all = |path: &Path| fs::set_permissions(path, Permissions::from_mode(0o755));
        open_to_all(self.0.path())?;
        for folder in [self.libraries(), self.run()] {
            fs::create_dir(&folder)?;
            open_to_all(&folder)?;
        }
        let nvml = if has_limits { NVML.to_vec() } else { without_limits(NVML) };
        for (name, bytes) in [("libcuda.so", CUDA), ("libnvidia-ml.so", &nvml)] {
            let path = self.libraries().join(format!("{name}.1"));
            fs::write(&path, bytes)?;
            open_to_all(&path)?;
            symlink(format!("{name}.1"), self.libraries().join(name))?;
        }
        Ok(())
    }
}

/// Renames the two limit functions, so that a lookup fails as it does on a driver without them.
fn without_limits(library: &[u8]) -> Vec<u8> {
    const SUFFIX: &[u8] = b"MemoryLimits_v1\0";
    let mut copy = library.to_vec();
    for (at, window) in library.windows(SUFFIX.len()).enumerate() {
        if window[0] == SUFFIX[0] && window == SUFFIX {
            copy[at] = b'_';
        }
    }
    copy
}
