//! Builds the programs, and lays them out as they are shipped.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{self, cargo};

/// Builds with `arguments`, and fills `folder` with `bin/` and `lib/libmemwarden.so`.
pub fn lay_out(arguments: &[&str], folder: &Path) -> Result<()> {
    let messages =
        shell::read(cargo(&["build", "--message-format=json-render-diagnostics"]).args(arguments))?;
    for message in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        if let Some(program) = message["executable"].as_str() {
            place(Path::new(program), &folder.join("bin"))?;
        }
        let library = message["out_dir"].as_str().map(|out| Path::new(out).join("libmemwarden.so"));
        if let Some(library) = library.filter(|library| library.exists()) {
            place(&library, &folder.join("lib"))?;
        }
    }
    Ok(())
}

/// Never writes into a file that is there, which may be running.
pub fn place(file: &Path, folder: &Path) -> Result<()> {
    let target = folder.join(file.file_name().context("a file has a name")?);
    fs::create_dir_all(folder)?;
    let _ = fs::remove_file(&target);
    fs::copy(file, &target)
        .with_context(|| format!("cannot copy {} to {}", file.display(), folder.display()))?;
    Ok(())
}

pub fn dist() -> Result<PathBuf> {
    let folder = shell::target().join("dist");
    let _ = fs::remove_dir_all(&folder);
    lay_out(&["--release", "--locked", "-p", "memwarden", "-p", "memwarden-sim"], &folder)?;
    for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
        place(&shell::root().join(file), &folder)?;
    }
    eprintln!("made {}", folder.display());
    Ok(folder)
}
