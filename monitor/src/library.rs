//! Puts the preload that this program carries where a command can load it.
//!
//! A process may keep it mapped for weeks, so a copy is named by its content and never overwritten.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;

const PRELOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libmemwarden.so"));
const NAME: &str = concat!("libmemwarden-", env!("PRELOAD_DIGEST"), ".so");

/// The path for `LD_PRELOAD`.
pub fn install() -> Result<PathBuf> {
    let cache = std::env::home_dir().map(|home| home.join(".cache"));
    let bases =
        [std::env::temp_dir(), "/var/tmp".into(), "/dev/shm".into()].into_iter().chain(cache);
    let mut causes = Vec::new();
    for base in bases {
        match install_under(&base) {
            Ok(path) => return Ok(path),
            Err(cause) => causes.push(format!("{}: {cause:#}", base.display())),
        }
    }
    bail!("found no folder for the preload ({}); TMPDIR names another", causes.join("; "))
}

fn install_under(base: &Path) -> Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = std::path::absolute(base)?.join(format!("memwarden-lib-{user}"));
    ensure!(
        !folder.as_os_str().as_bytes().iter().any(|c| b" :".contains(c)),
        "LD_PRELOAD cannot hold that path"
    );
    install_in(&folder)
}

/// Makes the folder if need be, and returns the library's path.
pub fn install_in(folder: &Path) -> Result<PathBuf> {
    // The command may drop to another user, who must be able to read it.
    let readable = Permissions::from_mode(0o755);
    match fs::create_dir(folder) {
        Ok(()) => fs::set_permissions(folder, readable.clone())?,
        Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error.into()),
    }
    let (status, user) = (fs::symlink_metadata(folder)?, rustix::process::geteuid().as_raw());
    ensure!(
        status.is_dir() && status.uid() == user && status.mode() & 0o002 == 0,
        "{} is not ours alone",
        folder.display()
    );
    ensure!(
        !rustix::fs::statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );

    let path = folder.join(NAME);
    if !fs::read(&path).is_ok_and(|found| found == PRELOAD) {
        let mut fresh = tempfile::NamedTempFile::new_in(folder)?;
        fresh.write_all(PRELOAD)?;
        fresh.as_file().set_permissions(readable)?;
        fresh.persist(&path)?;
    }
    Ok(path)
}
