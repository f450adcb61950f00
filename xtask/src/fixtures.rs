//! Fetches other people's software that the tests use as judges. None of it enters the checkout.
//!
//! What cannot be had is named here, and the tests that need it are skipped. The large ones are
//! fetched only in CI, or with `MEMWARDEN_TEST_ALL=1`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{self, command};

/// Fills a folder, which does not exist yet.
type Recipe = fn(&Path) -> Result<()>;

/// The name of each fixture's folder, whether it is large, and its recipe.
const FIXTURES: &[(&str, bool, Recipe)] = &[("python", false, python)];

/// Returns the folder that holds them all.
pub fn fetch() -> PathBuf {
    let home = shell::cache().join("fixtures");
    let wants_all =
        ["CI", "MEMWARDEN_TEST_ALL"].iter().any(|name| std::env::var_os(name).is_some());
    for (name, is_large, recipe) in FIXTURES {
        let (folder, done) = (home.join(name), home.join(format!("{name}.done")));
        if done.exists() || (*is_large && !wants_all) {
            continue;
        }
        eprintln!("fetching the test fixture {name} into {}", folder.display());
        let _ = fs::remove_dir_all(&folder);
        let fetch = || -> Result<()> {
            fs::create_dir_all(&home)?;
            recipe(&folder)?;
            Ok(fs::write(&done, "")?)
        };
        if let Err(cause) = fetch() {
            eprintln!("the tests that need the fixture {name} will be skipped: {cause:#}");
        }
    }
    home
}

/// Packages for `PYTHONPATH`.
fn pip(folder: &Path, arguments: &[&str]) -> Result<()> {
    let mut pip =
        command("python3", &["-m", "pip", "install", "--quiet", "--retries", "1", "--target"]);
    shell::run(pip.arg(folder).args(arguments))
}

fn python(folder: &Path) -> Result<()> {
    pip(folder, &["cuda-bindings~=13.0", "cuda-pathfinder", "nvidia-ml-py"])
}
