//! The built library, and its hook table beside NVIDIA's real libcuda.

use std::path::{Path, PathBuf};
use std::process::Command;

use memwarden_tests::puppet::Puppet;
use memwarden_tests::{output, preload};

use super::programs::{exports, hooked, simulated, source};
use crate::harness::{Case, World, case};
use crate::machine::{self, Need, fixture};

pub fn cases() -> Vec<Case> {
    let real = Need::Fixture("libcuda");
    [
        case!(the_file_is_small_and_needs_only_an_old_libc).without_simulator(),
        case!(it_exports_only_what_the_manual_lists).without_simulator(),
        case!(any_entry_point_may_be_the_first_call),
        case!(the_real_libcuda_gets_the_hook_for_exactly_its_choice)
            .without_simulator()
            .needs(real),
        case!(every_real_allocator_is_hooked_or_explained).without_simulator().needs(real),
        case!(the_simulator_chooses_as_the_real_libcuda_does).needs(real),
    ]
    .map(|case| case.needs(Need::Program("nm")))
    .into()
}

fn real_libcuda() -> PathBuf {
    fixture("libcuda").join("cuda-compat/libcuda.so.1")
}

fn the_file_is_small_and_needs_only_an_old_libc(_: &World) {
    let file = std::fs::read(preload()).unwrap();
    assert!(file.len() <= 64 << 10, "{} bytes", file.len());
    assert!(!file.windows(8).any(|text| text == b"panicked"), "some path can panic");

    let headers = output(Command::new("readelf").arg("-dlW").arg(preload()));
    let needed: Vec<_> = headers.lines().filter(|line| line.contains("(NEEDED)")).collect();
    assert!(matches!(needed[..], [only] if only.ends_with("[libc.so.6]")), "{headers}");
    for sign in ["TEXTREL", " RWE ", "(INIT", "(FINI", " TLS "] {
        assert!(!headers.contains(sign), "{sign} is in:\n{headers}");
    }
    let old = [
        "__environ",
        "__errno_location",
        "bcmp",
        "dl_iterate_phdr",
        "environ",
        "memcpy",
        "memset",
        "strlen",
    ];
    for import in output(Command::new("nm").args(["-Duj"]).arg(preload())).lines() {
        let is_old = import.split_once("@GLIBC_2.").is_some_and(|(name, version)| {
            (old.contains(&name) && matches!(version, "2.5" | "14"))
                || (name, version) == ("getauxval", "16")
        });
        assert!(is_old, "it imports {import}");
    }
}

/// The names in backticks in the first column of the tables under a heading of `docs/apis.md`.
fn listed_under(heading: &str) -> Vec<String> {
    let page = std::fs::read_to_string(machine::checkout().join("docs/apis.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let rows = section.lines().filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    let explained = rows.filter(|(_, why)| why.len() > 10);
    explained.flat_map(|(names, _)| names.split('`').skip(1).step_by(2)).map(Into::into).collect()
}

/// A listed name covers its suffixed forms, and one that ends in `*` all that start like it.
fn covers(list: &[String], name: &str) -> bool {
    list.iter().any(|listed| match listed.strip_suffix('*') {
        Some(start) => name.starts_with(start),
        None => name.split('_').next() == Some(listed),
    })
}

fn it_exports_only_what_the_manual_lists(_: &World) {
    let listed = listed_under("Hooked");
    for symbol in output(Command::new("nm").args(["-Dj", "--defined-only"]).arg(preload())).lines()
    {
        let is_hook = symbol.strip_suffix("@MEMWARDEN").is_some_and(|name| covers(&listed, name));
        assert!(is_hook || matches!(symbol, "dlsym" | "MEMWARDEN"), "it exports {symbol}");
    }
    let hooked = hooked();
    for name in listed {
        assert!(
            hooked.iter().any(|hook| covers(std::slice::from_ref(&name), hook)),
            "{name} has no hook"
        );
    }
}

fn any_entry_point_may_be_the_first_call(world: &World) {
    let folder = PathBuf::from(simulated());
    let known = [exports(&folder.join("libcuda.so.1")), exports(&folder.join("libnvidia-ml.so.1"))]
        .concat();
    let mut job = world.job("--gpu-memory 1G");
    let (mut parent, mut bare) = (job.puppet(), Puppet::spawn(|command| command));
    let mut names = hooked();
    names.retain(|name| known.iter().any(|(known, _)| known == name));
    names.retain(|name| name != "cuInit" && !name.starts_with("cuGetProcAddress"));
    assert!(names.len() > 80, "{names:?}");
    for name in names {
        let call = format!("{name} @ @ @ @ @ @");
        let expected = bare.attempt(&call);
        assert!(expected.is_err(), "{call}");
        assert_eq!(job.next_of(&mut parent, "fork").attempt(&call), expected, "{call}");
    }
}

/// The lines of `answers.py`.
fn answers(library: &Path, preloaded: &Path) -> Vec<String> {
    let mut python = Command::new("python3");
    python.env("LD_PRELOAD", preloaded).arg(source("answers.py")).arg(library);
    python.args(exports(library).iter().map(|(name, offset)| format!("{name}={offset}")));
    output(&mut python).lines().map(Into::into).collect()
}

fn the_real_libcuda_gets_the_hook_for_exactly_its_choice(_: &World) {
    let bare = answers(&real_libcuda(), Path::new(""));
    let (hooks, preloaded): (Vec<_>, Vec<_>) = answers(&real_libcuda(), &preload())
        .into_iter()
        .partition(|line| line.starts_with("hook "));
    let in_table = hooked().into_iter().filter(|name| name.starts_with("cu"));
    assert_eq!(hooks, in_table.map(|name| format!("hook {name}")).collect::<Vec<_>>());
    assert!(bare.len() > 1500 && bare.len() == preloaded.len());
    for (bare, preloaded) in bare.iter().zip(&preloaded) {
        assert_eq!(preloaded, bare);
    }
}

fn every_real_allocator_is_hooked_or_explained(_: &World) {
    const SIGNS: [&str; 16] = [
        "Alloc",
        "Create",
        "Import",
        "IpcOpen",
        "Register",
        "Load",
        "Retain",
        "Instantiate",
        "Upload",
        "MemMap",
        "Reserve",
        "Bind",
        "Prefetch",
        "SetLimit",
        "EnablePeer",
        "ProcessRestore",
    ];
    let (hooked, explained) = (hooked(), listed_under("Not hooked"));
    let mut names: Vec<_> = exports(&real_libcuda()).into_iter().map(|(name, _)| name).collect();
    // The other forms of a hooked function are suspects too.
    names.retain(|name| SIGNS.iter().any(|sign| name.contains(sign)) || covers(&hooked, name));
    assert!(names.len() > 100);
    names.retain(|name| !hooked.contains(name) && !covers(&explained, name));
    assert!(names.is_empty(), "neither in the table nor explained in docs/apis.md: {names:?}");
}

fn the_simulator_chooses_as_the_real_libcuda_does(_: &World) {
    let real = answers(&real_libcuda(), Path::new(""));
    let mut ours = answers(&Path::new(&simulated()).join("libcuda.so.1"), Path::new(""));
    assert!(ours.len() > 300);
    ours.retain(|line| !real.contains(line));
    assert!(ours.is_empty(), "{ours:#?}");
}
