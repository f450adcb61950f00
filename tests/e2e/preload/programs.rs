//! The small C and Python programs in `programs/`.

use std::path::{Path, PathBuf};
use std::process::Command;

use memwarden_tests::{output, preload};

pub fn source(name: &str) -> PathBuf {
    crate::machine::checkout().join("tests/e2e/preload/programs").join(name)
}

/// Builds into the test's own folder, and returns the whole path.
pub fn compile(name: &str, target: &str, options: &str) -> PathBuf {
    compile_with("cc", name, target, options)
}

pub fn compile_with(compiler: &str, name: &str, target: &str, options: &str) -> PathBuf {
    let mut command = Command::new(compiler);
    command.args(["-Wall", "-Werror", "-D_GNU_SOURCE", "-o", target]).arg(source(name));
    output(command.args(options.split_whitespace()));
    Path::new(target).canonicalize().unwrap()
}

/// The folder of the simulator's libraries.
pub fn simulated() -> String {
    std::env::var("LD_LIBRARY_PATH").unwrap().split(':').next().unwrap().into()
}

/// The functions that a library exports, without their versions, and their offsets in hex.
pub fn exports(library: &Path) -> Vec<(String, String)> {
    let listing = output(Command::new("nm").args(["-D", "--defined-only"]).arg(library));
    let function = |line: &str| {
        let (offset, name) = line.split_once(" T ")?;
        Some((name.split('@').next()?.to_owned(), offset.to_owned()))
    };
    listing.lines().filter_map(function).collect()
}

/// The names in the hook table.
pub fn hooked() -> Vec<String> {
    exports(&preload()).into_iter().map(|(name, _)| name).filter(|name| name != "dlsym").collect()
}
