//! Builds the programs, and lays them out as they are shipped.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{self, cargo};

/// Where the programs of a package or a bundle come from.
#[derive(clap::Args)]
pub struct Source {
    /// Take the programs from this folder, such as target/stage, and make no release build
    #[arg(long, value_name = "FOLDER")]
    from: Option<PathBuf>,
}

impl Source {
    /// A folder as [`lay_out`] fills it.
    pub fn programs(&self) -> Result<PathBuf> {
        if let Some(folder) = &self.from {
            let has_programs = folder.join("bin/memwarden").exists();
            ensure!(has_programs, "{} has no bin/memwarden", folder.display());
            return Ok(std::path::absolute(folder)?);
        }
        let folder = shell::target().join("release-stage");
        let packages = ["-p", "memwarden", "-p", "memwarden-sim", "-p", "memwarden-regcache"];
        lay_out(&[&["--release", "--locked"], &packages[..]].concat(), &folder)?;
        Ok(folder)
    }
}

/// Builds with `arguments`, and fills `folder` with `bin/`, `lib/` and `include/`.
pub fn lay_out(arguments: &[&str], folder: &Path) -> Result<()> {
    let messages =
        shell::read(cargo(&["build", "--message-format=json-render-diagnostics"]).args(arguments))?;
    for message in messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
        let is_test = message["profile"]["test"] == true;
        if let Some(program) = message["executable"].as_str().filter(|_| !is_test) {
            place(Path::new(program), &folder.join("bin"))?;
        }
        let library = message["out_dir"].as_str().map(|out| Path::new(out).join("libmemwarden.so"));
        if let Some(library) = library.filter(|library| library.exists()) {
            place(&library, &folder.join("lib"))?;
        }
        let mut files = message["filenames"].as_array().into_iter().flatten();
        let is_regcache = |file: &&str| file.ends_with("/libmemwarden_regcache.so");
        if let Some(library) = files.find_map(|file| file.as_str().filter(is_regcache)) {
            let sources = shell::root().join("regcache");
            place(Path::new(library), &folder.join("lib"))?;
            place(&sources.join("include/memwarden_regcache.h"), &folder.join("include"))?;
            place(&sources.join("memwarden-regcache.pc"), &folder.join("lib/pkgconfig"))?;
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

/// Each file under `source`, at the same path under `folder`.
pub fn place_all(source: &Path, folder: &Path) -> Result<()> {
    files_under(source)?.iter().try_for_each(|file| {
        place(&source.join(file), folder.join(file).parent().unwrap_or(folder))
    })
}

/// An empty folder: `target/<name>`, made anew, or the chosen one, of which nothing is removed.
pub fn fresh_output(chosen: Option<&Path>, name: &str) -> Result<PathBuf> {
    let folder = chosen.map_or_else(|| Ok(shell::target().join(name)), std::path::absolute)?;
    if chosen.is_none() {
        let _ = fs::remove_dir_all(&folder);
    }
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    ensure!(fs::read_dir(&folder)?.next().is_none(), "{} is not empty", folder.display());
    Ok(folder)
}

/// At any depth, relative to `folder`, in order.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let entry = entry?;
        let name = PathBuf::from(entry.file_name());
        if entry.file_type()?.is_dir() {
            files.extend(files_under(&entry.path())?.into_iter().map(|file| name.join(file)));
        } else {
            files.push(name);
        }
    }
    files.sort();
    Ok(files)
}

pub fn bytes_under(folder: &Path) -> Result<u64> {
    files_under(folder)?.iter().map(|file| Ok(folder.join(file).metadata()?.len())).sum()
}
