//! `cargo xtask dist`: the programs as they are shipped, loose, as a tarball and as a `.deb`.

mod debian;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::build::{self, place};
use crate::shell::{self, command};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const UNIT: &str = "deploy/systemd/memwarden.service";
const CONFIG: &str = "deploy/systemd/config.toml";

const PROGRAMS: [&str; 4] =
    ["bin/memwarden", "bin/memwarden-sim", "lib/libmemwarden.so", "lib/libmemwarden_regcache.so"];
const HEADERS: [&str; 2] = ["include/memwarden_regcache.h", "lib/pkgconfig/memwarden-regcache.pc"];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    source: build::Source,
    /// The folder to make [default: target/dist]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let programs = options.source.programs()?;
    let folder = build::fresh_output(options.output.as_deref(), "dist")?;
    lay_out(&programs, &folder)?;
    tarball(&folder)?;
    debian::package(&folder)?;
    eprintln!("made {}", folder.display());
    Ok(())
}

/// Fills `prefix` as `/usr/local` would be.
fn lay_out(programs: &Path, prefix: &Path) -> Result<()> {
    for file in PROGRAMS.into_iter().chain(HEADERS) {
        place(&programs.join(file), prefix.join(file).parent().unwrap_or(prefix))?;
    }
    // The preload is stripped already, and must stay the very file that the monitor carries.
    let others = PROGRAMS.into_iter().filter(|file| *file != "lib/libmemwarden.so");
    shell::run(command("strip", &["--strip-debug"]).args(others).current_dir(prefix))?;
    shell::run(command(prefix.join("bin/memwarden"), &["manual"]).arg(prefix.join("share")))?;

    let (root, units) = (shell::root(), prefix.join("lib/systemd/system"));
    let unit = fs::read_to_string(root.join(UNIT))?.replace("=/usr/bin/", "=/usr/local/bin/");
    fs::create_dir_all(&units)?;
    fs::write(units.join("memwarden.service"), unit)?;

    let (shared, manual) = (prefix.join("share/memwarden"), prefix.join("share/doc/memwarden"));
    place(&root.join(CONFIG), &shared)?;
    build::place_all(&root.join("deploy/hook"), &shared)?;
    for file in ["cluster.json", "node.json", "pod.json", "alerts.yml"] {
        place(&root.join("dashboards").join(file), &shared.join("dashboards"))?;
    }
    for file in ["LICENSE-APACHE", "LICENSE-MIT"] {
        place(&root.join(file), &manual)?;
    }
    build::place_all(&root.join("docs"), &manual)
}

/// The folders that [`lay_out`] makes.
const PARTS: [&str; 4] = ["bin", "include", "lib", "share"];

fn tarball(folder: &Path) -> Result<()> {
    let name = format!("memwarden-{VERSION}-x86_64-linux");
    let mut tar = command("tar", &["--create", "--gzip", "--sort=name", "--owner=0", "--group=0"]);
    tar.arg("--mode=u=rwX,go=rX").arg(format!("--transform=s|^|{name}/|"));
    shell::run(tar.arg(format!("--file={name}.tar.gz")).args(PARTS).current_dir(folder))
}
