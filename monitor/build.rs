//! Builds `libmemwarden.so`, which the program carries inside itself.
//!
//! Stable cargo has no artifact dependencies, so a nested cargo compiles it. It is linked here and
//! not by rustc, because its exports need a version script of their own.

use std::env;
use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<()> {
    ensure!(env::var("TARGET")? == TARGET, "memwarden is for Linux on x86-64 ({TARGET})");
    let root = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?).join("..");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for input in ["preload", "protocol", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }

    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.current_dir(&root).args([
        "rustc",
        "--package",
        "memwarden-preload",
        "--features",
        "exports",
    ]);
    cargo.args(["--crate-type", "staticlib", "--profile", "preload", "--target", TARGET]);
    cargo.arg("--target-dir").arg(out.join("target"));
    // Clippy, coverage and sanitizers are for the monitor, not for a library with no runtime.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Cforce-frame-pointers=yes");
    run(&mut cargo)?;

    let library = out.join("libmemwarden.so");
    let mut linker = Command::new("cc");
    linker.args(["-shared", "-nostartfiles", "-nodefaultlibs", "-s", "-o"]).arg(&library);
    linker.arg("-Wl,--undefined=dlsym,--gc-sections,-Bsymbolic,-soname=libmemwarden.so");
    linker.arg("-Wl,-z,defs,-z,now,-z,relro,-z,noexecstack,-z,nodelete,--hash-style=both,-z,noseparate-code");
    linker.arg(format!("-Wl,--version-script={}", root.join("preload/exports.map").display()));
    linker.arg("-T").arg(root.join("preload/sections.ld"));
    linker.arg(out.join("target").join(TARGET).join("preload/libmemwarden_preload.a")).arg("-lc");
    run(&mut linker)?;

    let mut digest = String::new();
    for byte in &Sha256::digest(std::fs::read(&library)?)[..8] {
        write!(digest, "{byte:02x}")?;
    }
    println!("cargo::rustc-env=PRELOAD_DIGEST={digest}");
    Ok(())
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
