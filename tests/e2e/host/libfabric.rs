//! The library as the imported monitor of libfabric's real cache, over a stand-in adapter.

use std::path::PathBuf;
use std::process::Command;

use memwarden_tests::output;

use super::{compile, numbers, regcache, source};
use crate::harness::{Case, World, case};
use crate::machine::{Need, fixture};

/// Debian 12's never unsubscribes, and the other does.
const RELEASES: [&str; 2] = ["libfabric-debian", "libfabric-2.6"];

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(no_key_is_stale),
        // That monitor asks for a privileged userfaultfd.
        case!(its_own_monitor_gives_stale_keys).needs(Need::Root),
        case!(one_domain_cannot_revive_anothers_old_entry),
        case!(it_caches_what_is_safe_and_unpins_what_is_gone),
        case!(more_ranges_than_the_library_keeps_get_the_right_keys),
    ];
    let needy = |case| RELEASES.map(Need::Fixture).into_iter().fold(case, Case::needs);
    cases.into_iter().map(regcache::needing_a_compiler).map(needy).collect()
}

/// The adapter's functions are in the program, and so come before those of the real libraries.
fn build() -> PathBuf {
    let debian = fixture(RELEASES[0]).display().to_string();
    let own = [
        source("verbs").display().to_string(),
        "-rdynamic".into(),
        format!("-isystem{debian}/include"),
        format!("{debian}/lib/libfabric.so.1"),
        format!("-Wl,-rpath-link,{debian}/lib"),
    ];
    compile("fabric", &[&own[..], &regcache::flags()].concat())
}

/// The case under each release, with the import. It must win over the monitor that is named.
fn under_each_release(case: &str) -> [Command; 2] {
    let program = build();
    RELEASES.map(|release| {
        let mut command = Command::new(&program);
        command.arg(case).env("LD_LIBRARY_PATH", fixture(release).join("lib")).envs([
            ("FI_PROVIDER", "verbs"),
            ("FI_VERBS_DGRAM_USE_NAME_SERVER", "0"),
            ("FI_MR_CACHE_MONITOR", "userfaultfd"),
            ("IMPORT", "1"),
            ("DOMAINS", "1"),
            ("ROUNDS", "1500"),
        ]);
        command
    })
}

fn no_key_is_stale(_: &World) {
    for (release, mut races) in RELEASES.into_iter().zip(under_each_release("races")) {
        assert_eq!(numbers(&mut races), [0], "{release}");
    }
}

/// That the race can be lost shows that the zero means something.
fn its_own_monitor_gives_stale_keys(_: &World) {
    for (release, mut races) in RELEASES.into_iter().zip(under_each_release("races")) {
        let mut own = std::iter::repeat_with(|| numbers(races.env("IMPORT", "0"))).take(20);
        let stale = own.find(|[stale]| *stale > 0);
        println!("{release}'s own monitor: {stale:?} stale keys");
        assert!(stale.is_some(), "{release} never lost the race");
    }
}

fn one_domain_cannot_revive_anothers_old_entry(_: &World) {
    for mut races in under_each_release("races") {
        assert_eq!(numbers(races.env("DOMAINS", "2").env_remove("FI_MR_CACHE_MONITOR")), [0]);
    }
}

fn it_caches_what_is_safe_and_unpins_what_is_gone(_: &World) {
    for mut life_cycle in under_each_release("life_cycle") {
        output(&mut life_cycle);
    }
}

fn more_ranges_than_the_library_keeps_get_the_right_keys(_: &World) {
    for mut many_ranges in under_each_release("many_ranges") {
        output(&mut many_ranges);
    }
}
