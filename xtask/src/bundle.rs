//! `cargo xtask gpu-bundle`: `gpu-check/` with what it runs, for a machine that has no compiler.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::build::{self, place};
use crate::shell::{self, command};

/// Small enough to carry anywhere.
const MOST_BYTES: u64 = 40 << 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: build::Source,
    /// The folder to make [default: target/gpu-bundle]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let folder = build::fresh_output(options.output.as_deref(), "gpu-bundle")?;
    let (programs, sources) = (options.source.programs()?, shell::root().join("gpu-check"));
    for file in build::files_under(&sources)? {
        if file.extension().is_some_and(|kind| kind == "py") {
            place(&sources.join(&file), folder.join(&file).parent().unwrap_or(&folder))?;
        }
    }
    for file in ["docs/gpu-check.md", "LICENSE-APACHE", "LICENSE-MIT"] {
        place(&shell::root().join(file), &folder)?;
    }
    place(&programs.join("bin/memwarden"), &folder.join("bin"))?;
    shell::run(command("strip", &["--strip-all"]).arg(folder.join("bin/memwarden")))?;

    place(&programs.join("lib/libmemwarden.so"), &folder.join("lib"))?;
    let mut compiler = command("cc", &["-shared", "-fPIC", "-O2", "-Wall", "-Wextra", "-o"]);
    shell::run(compiler.arg(folder.join("lib/libtap.so")).arg(sources.join("tap.c")))?;

    let bytes = build::bytes_under(&folder)?;
    ensure!(bytes < MOST_BYTES, "{} has grown to {} MiB", folder.display(), bytes >> 20);
    eprintln!("made {} ({} MiB); on the GPU, run its check.py", folder.display(), bytes >> 20);
    Ok(())
}
