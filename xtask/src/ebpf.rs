//! Builds the eBPF objects with stable Rust.
//!
//! That takes `core`'s source, and a `bpf-linker` built on the very LLVM that rustc ships. Both are
//! set up once for each version of rustc.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget, SectionIndex, SymbolKind};

use crate::shell::{self, cargo, command};

const LINKER: &str = "bpf-linker@0.13.0";
const TARGET: &str = "bpfel-unknown-none";
const LIBRARY_SOURCE: &str = "lib/rustlib/src/rust/library";

/// Each eBPF crate, and where its object is checked in.
const PROGRAMS: [(&str, &str); 2] = [
    ("memwarden-ebpf", "monitor-ebpf/memwarden.bpf.o"),
    ("memwarden-profile-ebpf", "profile/ebpf/profile.bpf.o"),
];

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

    fn cargo(&self, verb: &str, package: &str) -> Result<Command> {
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
            package,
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
    fn build(&self, package: &str) -> Result<PathBuf> {
        shell::run(self.cargo("rustc", package)?.args(["--crate-type", "cdylib"]))?;
        let folder = shell::target().join("ebpf").join(TARGET).join("ebpf");
        let mut strip = command(
            self.sysroot.join("lib/rustlib/x86_64-unknown-linux-gnu/bin/rust-objcopy"),
            &["--strip-debug"],
        );
        let library = folder.join(format!("lib{}.so", package.replace('-', "_")));
        let object = library.with_extension("o");
        shell::run(strip.arg(library).arg(&object))?;
        Ok(object)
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

/// The symbol that covers a place, without its hash, and how far into it that place is.
fn name_at(file: &object::File<'_>, section: Option<SectionIndex>, address: u64) -> String {
    let found = file.symbols().find_map(|symbol| {
        let within = address.checked_sub(symbol.address()).filter(|it| *it < symbol.size())?;
        let name = symbol.name().ok().filter(|_| symbol.section_index() == section)?;
        Some(format!("{}+{within}", name.rsplit_once("17h").map_or(name, |(name, _)| name)))
    });
    found.unwrap_or_default()
}

/// Each function and map of an object, by name. Symbol hashes and the order of functions depend on
/// where the checkout lies, so an instruction that refers to another has its name, not its place.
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
        let mut names = vec![section.name()?.into(), name_at(&file, Some(index), symbol.address())];
        let relocations: HashMap<_, _> = section.relocations().collect();
        let code = if symbol.kind() == SymbolKind::Text { &mut data[..] } else { &mut [] };
        for (instruction, at) in code.chunks_exact_mut(8).zip((symbol.address()..).step_by(8)) {
            let is_call = instruction[0] == CALL && instruction[1] != 0;
            let (home, base) = match relocations.get(&at).map(object::Relocation::target) {
                Some(RelocationTarget::Symbol(target)) => {
                    let target = file.symbol_by_index(target)?;
                    (target.section_index(), target.address())
                }
                _ if is_call => (Some(index), at),
                _ => continue,
            };
            let operand = i64::from(i32::from_le_bytes(instruction[4..].try_into()?));
            let distance = if is_call { (operand + 1) * 8 } else { operand };
            names.push(name_at(&file, home, base.wrapping_add_signed(distance)));
            instruction[4..].fill(0);
        }
        items.push((names.join(" "), data));
    }
    items.sort();
    Ok(items)
}

/// An object whose meaning is the same is left as it is, so that the checkout does not change.
pub fn rebuild(check: bool) -> Result<()> {
    let toolchain = Toolchain::set_up()?;
    for (package, name) in PROGRAMS {
        let (fresh, checked_in) = (toolchain.build(package)?, shell::root().join(name));
        if check {
            shell::run(toolchain.cargo("clippy", package)?.args(["--", "-D", "warnings"]))?;
        }
        if meaning(&checked_in).ok() == Some(meaning(&fresh)?) {
            eprintln!("{name} is up to date");
        } else {
            ensure!(!check, "{name} is stale: run `cargo xtask ebpf`");
            fs::write(checked_in, fs::read(fresh)?)?;
            eprintln!("rebuilt {name}");
        }
    }
    Ok(())
}
