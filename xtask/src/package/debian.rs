//! The `.deb`: the same files under `/usr`, with the config and the scripts of `deploy/debian`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use super::{CONFIG, PARTS, PROGRAMS, UNIT, VERSION};
use crate::build::{self, place};
use crate::shell::{self, command};

/// Makes it in `prefix`, from what is there.
pub fn package(prefix: &Path) -> Result<()> {
    if command("dpkg-deb", &["--version"]).output().is_err() {
        eprintln!("no .deb is made, because dpkg-deb is not installed");
        return Ok(());
    }
    let tree = prefix.join("deb");
    lay_out(prefix, &tree)?;
    describe(prefix, &tree)?;
    shell::run(command("chmod", &["-R", "u=rwX,go=rX,a-s"]).arg(&tree))?;
    // Every dpkg reads gzip, and xz would take many times as long.
    let mut dpkg = command("dpkg-deb", &["--root-owner-group", "-Zgzip", "-z6", "--build"]);
    shell::read(dpkg.arg(&tree).arg(prefix))?;
    Ok(fs::remove_dir_all(tree)?)
}

fn lay_out(prefix: &Path, tree: &Path) -> Result<()> {
    let usr = tree.join("usr");
    for part in PARTS {
        build::place_all(&prefix.join(part), &usr.join(part))?;
    }
    place(&shell::root().join(UNIT), &usr.join("lib/systemd/system"))?;
    place(&shell::root().join(CONFIG), &tree.join("etc/memwarden"))?;
    // No program links against the preload, so it is kept off the linker's path.
    fs::create_dir(usr.join("lib/memwarden"))?;
    fs::rename(usr.join("lib/libmemwarden.so"), usr.join("lib/memwarden/libmemwarden.so"))?;
    fs::rename(usr.join("share/zsh/site-functions"), usr.join("share/zsh/vendor-completions"))?;
    let licence = fs::read_to_string(shell::root().join("LICENSE-MIT"))?;
    let terms = "memwarden is under the MIT licence below or, at your option, the Apache licence 2.0\n\
        in /usr/share/common-licenses/Apache-2.0.";
    fs::write(usr.join("share/doc/memwarden/copyright"), format!("{terms}\n\n{licence}"))?;
    shell::run(command("gzip", &["-9", "--no-name", "--recursive"]).arg(usr.join("share/man")))
}

fn describe(prefix: &Path, tree: &Path) -> Result<()> {
    let (control, kibibytes) = (tree.join("DEBIAN"), build::bytes_under(tree)?.div_ceil(1024));
    let files = build::files_under(&tree.join("usr"))?;
    let files = files.iter().map(|file| Path::new("usr").join(file));
    let sums = shell::read(command("md5sum", &[]).args(files).current_dir(tree))?;
    build::place_all(&shell::root().join("deploy/debian"), &control)?;
    fs::write(control.join("md5sums"), sums)?;
    let fields = fs::read_to_string(control.join("control"))?
        // A pre-release must sort before its release.
        .replace("@VERSION@", &VERSION.replacen('-', "~", 1))
        .replace("@KIBIBYTES@", &kibibytes.to_string())
        .replace("@GLIBC@", &format!("2.{}", glibc_minor(prefix)?));
    Ok(fs::write(control.join("control"), fields)?)
}

/// The newest version that any of the programs asks for.
fn glibc_minor(prefix: &Path) -> Result<u32> {
    let headers = shell::read(command("objdump", &["-p"]).args(PROGRAMS).current_dir(prefix))?;
    let minors = headers
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse().ok());
    minors.max().context("objdump names no version of glibc")
}
