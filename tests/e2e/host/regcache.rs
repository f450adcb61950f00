//! `libmemwarden_regcache.so` from C, found through its pkg-config file. The checks are in `c/`.

use std::process::Command;

use memwarden_tests::{output, stage};

use super::{compile, numbers};
use crate::harness::{Case, World, case};
use crate::machine::Need;

/// Makes a test of each case that only has to succeed.
macro_rules! in_c {
    ($($name:ident: $program:literal $case:literal,)*) => {
        [$({
            fn $name(_: &World) {
                output(&mut client($program, $case));
            }
            case!($name)
        }),*]
    };
}

pub fn cases() -> Vec<Case> {
    let in_c = in_c![
        every_change_ends_a_watch_by_libc_or_raw: "changes" "every_change",
        a_shrinking_heap_ends_a_watch: "changes" "heap_shrink",
        what_keeps_the_pages_keeps_the_watch: "changes" "no_change",
        an_event_that_the_log_lost_still_ends_its_watch: "changes" "overrun",
        bad_ranges_are_refused: "refusals" "bad_ranges",
        memory_that_can_change_unreported_is_refused: "refusals" "unreported_memory",
        an_older_kernel_gives_the_same_answers: "refusals" "without_the_query",
        another_userfaultfds_memory_is_refused: "refusals" "anothers_memory",
        a_seccomp_filter_gives_its_errno: "refusals" "forbidden",
        the_device_stands_in_for_a_forbidden_call: "refusals" "by_the_device",
        a_kernel_that_fails_the_self_test_is_refused: "refusals" "unproven_probe",
        it_needs_no_privilege: "refusals" "ordinary_user",
        an_unmap_returns_under_the_caches_and_the_allocators_locks: "harmless" "locks",
        a_partly_watched_mapping_can_grow: "harmless" "growth",
        libc_is_never_patched_while_threads_allocate: "harmless" "churn",
        a_fork_child_leaves_its_parents_watches_alone: "harmless" "forks",
        a_fork_amid_watching_does_not_hang: "harmless" "forks_amid_watching",
        a_program_may_close_every_descriptor: "harmless" "closed_descriptors",
        the_reader_takes_no_signal: "harmless" "signals",
    ];
    let others = [
        case!(a_million_races_give_no_stale_hit),
        case!(huge_pages_are_as_without_it),
        case!(io_uring_sends_old_bytes_without_it_and_the_right_ones_with_it),
        case!(pkg_config_knows_the_version),
    ];
    others.into_iter().chain(in_c).map(needing_a_compiler).collect()
}

pub fn needing_a_compiler(case: Case) -> Case {
    case.without_simulator().needs(Need::Program("gcc")).needs(Need::Program("pkg-config"))
}

fn pkg_config(options: &[&str]) -> String {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", stage().join("lib/pkgconfig"));
    output(command.args(options).arg("memwarden-regcache"))
}

/// What gcc needs to build a program that uses the library.
pub fn flags() -> Vec<String> {
    let run_path = format!("-Wl,-rpath,{}", stage().join("lib").display());
    pkg_config(&["--cflags", "--libs"])
        .split_whitespace()
        .map(Into::into)
        .chain([run_path])
        .collect()
}

fn client(program: &str, case: &str) -> Command {
    let mut command = Command::new(compile(program, &flags()));
    command.arg(case);
    command
}

fn a_million_races_give_no_stale_hit(_: &World) {
    // Four processes, because one mostly waits for its own threads to be scheduled.
    let program = compile("changes", &flags());
    let quarter = || numbers(Command::new(&program).arg("races").env("ROUNDS", "250000"));
    let counts: [[u64; 2]; 4] = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(quarter)).map(|thread| thread.join().unwrap())
    });
    let [stale, overtaken] = [0, 1].map(|at| counts.iter().map(|count| count[at]).sum::<u64>());
    assert_eq!(stale, 0);
    assert!(overtaken > 10_000, "only {overtaken} rounds reused the address during munmap");
}

fn huge_pages_are_as_without_it(_: &World) {
    let [unwatched, watched] = numbers(&mut client("harmless", "huge_pages"));
    // A split would leave none. A busy machine may lack a few.
    assert!(watched >= unwatched / 2, "{watched} KiB watched, {unwatched} KiB unwatched");
}

fn io_uring_sends_old_bytes_without_it_and_the_right_ones_with_it(_: &World) {
    assert_eq!(output(&mut client("uring", "unwatched")), "abb 1\n");
    assert_eq!(output(&mut client("uring", "watched")), "abc 2\n");
}

fn pkg_config_knows_the_version(_: &World) {
    assert_eq!(pkg_config(&["--modversion"]).trim(), env!("CARGO_PKG_VERSION"));
}
