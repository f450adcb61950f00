//! Builds the eBPF object with stable Rust.
//!
//! That takes `core`'s source, and a `bpf-linker` built on the very LLVM that rustc ships. Both are
//! set up once for each version of rustc.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

use crate::shell::{self, cargo, command};

const LINKER: &str = "bpf-linker@0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

struct Toolchain {
    sysroot: PathBuf,
    source: PathBuf,
    linker: PathBuf,
}

impl Toolchain {
    fn set_up() -> Result<Self> {
        let about = shell::read(&mut command("rustc", &["-vV"]))?;
        let fact = |name| {
            about
                .lines()
                .find_map(|line| line.strip_prefix(name))
                .with_context(|| format!("rustc gives no {name}"))
        };
        let (release, llvm) =
            (fact("release: ")?, fact("LLVM version: ")?.split('.').next().unwrap_or_default());
        let sysroot =
            PathBuf::from(shell::read(&mut command("rustc", &["--print", "sysroot"]))?.trim());
        let home = shell::cache().join(format!("ebpf-{release}"));
        fs::create_dir_all(&home)?;
        Ok(Self {
            source: source(&sysroot, &home, release)?,
            linker: linker(&sysroot, &home, llvm)?,
            sysroot,
        })
    }

    fn cargo(&self, verb: &str) -> Result<Command> {
        // No path of the building machine goes into the object.
        let registry = std::env::var_os("CARGO_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cargo")));
        let registries = fs::read_dir(registry.context("no home folder")?.join("registry/src"))?
            .flatten()
            .map(|entry| entry.path());
        let places = registries
            .map(|path| (path, "crates"))
            .chain([(shell::root().into(), "."), (self.source.clone(), "rust")]);
        let mut flags: Vec<_> = places
            .map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display()))
            .collect();
        flags.extend(
            ["-Ctarget-cpu=v3", "-Clink-arg=--btf", "--cfg=bpf_target_arch=\"x86_64\""]
                .map(String::from),
        );
        flags.push(format!("-Clinker={}", self.linker.display()));

        let mut cargo = cargo(&[
            verb,
            "-p",
            "memwarden-ebpf",
            "--profile",
            "ebpf",
            "--target",
            TARGET,
            "-Zbuild-std=core",
        ]);
        cargo.arg("--target-dir").arg(shell::target().join("ebpf"));
        cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.source);
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        Ok(cargo)
    }

    /// The object, with BTF and without the far larger DWARF.
    fn build(&self) -> Result<PathBuf> {
        shell::run(self.cargo("rustc")?.args(["--crate-type", "cdylib"]))?;
        let folder = shell::target().join("ebpf").join(TARGET).join("ebpf");
        let mut strip = command(
            self.sysroot.join("lib/rustlib/x86_64-unknown-linux-gnu/bin/rust-objcopy"),
            &["--strip-debug"],
        );
        shell::run(
            strip.arg(folder.join("libmemwarden_ebpf.so")).arg(folder.join("memwarden.bpf.o")),
        )?;
        Ok(folder.join("memwarden.bpf.o"))
    }
}

fn source(sysroot: &Path, home: &Path, release: &str) -> Result<PathBuf> {
    let own = home.join("rust-src");
    let find = || {
        [sysroot, &own]
            .map(|base| base.join(LIBRARY_SOURCE))
            .into_iter()
            .find(|path| path.join("core").exists())
    };
    if find().is_none()
        && shell::run(command("rustup", &["component", "add", "rust-src"]).stderr(Stdio::null()))
            .is_err()
    {
        let mut conda = command(
            "micromamba",
            &[
                "create",
                "-qy",
                "-c",
                "conda-forge",
                "--no-deps",
                &format!("rust-src={release}"),
                "-p",
            ],
        );
        shell::run(conda.arg(&own))
            .context("neither rustup nor micromamba could fetch rust-src")?;
    }
    find().context("rust-src is not where it was installed")
}

fn linker(sysroot: &Path, home: &Path, llvm: &str) -> Result<PathBuf> {
    let linker = home.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let mut libraries = fs::read_dir(sysroot.join("lib"))?.flatten();
    let library =
        libraries.find(|entry| entry.file_name().to_string_lossy().starts_with("libLLVM.so."));
    let library = library.context("this rustc has no LLVM library of its own; use rustup's")?;
    let links = home.join("llvm/lib");
    let _ = fs::remove_dir_all(&links);
    fs::create_dir_all(&links)?;
    for name in [library.file_name(), "libLLVM.so".into()] {
        std::os::unix::fs::symlink(library.path(), links.join(name))?;
    }
    let mut install = cargo(&[
        "install",
        LINKER,
        "--locked",
        "--debug",
        "--no-default-features",
        "--features",
        &format!("llvm-{llvm}"),
    ]);
    shell::run(install.arg("--root").arg(home).env("LLVM_PREFIX", home.join("llvm")))?;
    Ok(linker)
}

/// Each function and map of an object, by name. Symbol hashes and the order of functions depend on
/// where the toolchain lies, so names are cut before the hash, and calls lose their distances.
fn meaning(path: &Path) -> Result<Vec<(String, Vec<u8>)>> {
    const CALL: u8 = 0x85;
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let file = object::File::parse(&*bytes)?;
    let mut items = Vec::new();
    for symbol in file.symbols().filter(|symbol| symbol.size() > 0) {
        let Some(index) = symbol.section_index() else { continue };
        let section = file.section_by_index(index)?;
        let mut data =
            section.data_range(symbol.address(), symbol.size())?.unwrap_or_default().to_vec();
        let relocated: Vec<_> = section.relocations().map(|(offset, _)| offset).collect();
        for (instruction, offset) in data.chunks_exact_mut(8).zip((symbol.address()..).step_by(8)) {
            let is_local_call = instruction[0] == CALL && instruction[1] != 0;
            if symbol.kind() == SymbolKind::Text && (is_local_call || relocated.contains(&offset)) {
                instruction[4..].fill(0);
            }
        }
        let name = symbol.name()?;
        items.push((
            format!(
                "{} {}",
                section.name()?,
                name.rsplit_once("17h").map_or(name, |(name, _)| name)
            ),
            data,
        ));
    }
    items.sort();
    Ok(items)
}

pub fn rebuild(check: bool) -> Result<()> {
    let toolchain = Toolchain::set_up()?;
    let (fresh, checked_in) =
        (toolchain.build()?, shell::root().join("monitor-ebpf/memwarden.bpf.o"));
    if !check {
        return Ok(fs::write(checked_in, fs::read(fresh)?)?);
    }
    shell::run(toolchain.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
    ensure!(
        meaning(&fresh)? == meaning(&checked_in)?,
        "monitor-ebpf/memwarden.bpf.o is stale: run `cargo xtask ebpf`"
    );
    eprintln!("monitor-ebpf/memwarden.bpf.o is up to date");
    Ok(())
}
