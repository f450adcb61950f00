//! Builds the two libraries that the program carries, with a nested cargo.

use std::{env, path::PathBuf, process::Command};

fn main() {
    for input in ["../cuda", "../nvml", "../wire", "../../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("nested");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["build", "--profile", "carried"])
        .args(["-p", "memwarden-sim-cuda", "-p", "memwarden-sim-nvml"])
        .arg("--target-dir")
        .arg(&target)
        // The outer build holds the lock on its own build folder.
        .env("CARGO_BUILD_BUILD_DIR", &target)
        .env_remove("CARGO_BUILD_TARGET")
        .env_remove("CARGO_ENCODED_RUSTFLAGS")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("RUSTFLAGS")
        .status()
        .expect("cannot start the nested cargo");
    assert!(status.success(), "cannot build the simulator's libraries");
    println!("cargo::rustc-env=CARRIED={}", target.join("carried").display());
}
