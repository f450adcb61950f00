//! Runs programs with and without the preload, and compares all that they say.

use std::process::Command;

use memwarden_tests::{assert_contains, memwarden, output, preload, program};

use super::programs::{compile, compile_with, hooked, simulated, source};
use crate::harness::{Case, World, case};
use crate::machine::{Need, fixture};

const JEMALLOC: &str = "libjemalloc.so.2";

pub fn cases() -> Vec<Case> {
    let cc = Need::Program("cc");
    vec![
        case!(the_loader_answers_alike).without_simulator().needs(cc),
        case!(the_loader_answers_alike_on_glibc_2_17)
            .without_simulator()
            .needs(cc)
            .needs(Need::Fixture("glibc-2.17")),
        case!(the_loader_answers_alike_on_musl)
            .without_simulator()
            .needs(Need::Program("musl-gcc")),
        case!(ordinary_programs_run_alike).needs(cc),
        case!(threads_end_cleanly_under_any_allocator).needs(cc),
        case!(threads_allocate_load_and_fork_at_once).needs(cc),
        case!(cuda_pathfinder_loads_alike).needs(Need::Fixture("python")),
        case!(pytorch_trains_alike).needs(Need::Fixture("pytorch")),
        case!(a_jvm_runs_alike).needs(Need::Program("java")),
        case!(the_real_cudnn_dispatcher_reaches_its_back_end)
            .without_simulator()
            .needs(Need::Fixture("cudnn")),
    ]
}

/// What a program says of an allocation that no limit of these tests allows.
const GRANTED: &str = "2 GiB: 0\n";
const REFUSED: &str = "2 GiB: 2\n";

/// The status, then both streams, less the lines that memwarden means to write.
fn transcript(mut command: Command) -> String {
    let result = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&result.stderr);
    let rest = stderr.lines().filter(|line| !line.starts_with("memwarden: "));
    let rest: Vec<_> = rest.collect();
    format!("{}\n{}{}", result.status, String::from_utf8_lossy(&result.stdout), rest.join("\n"))
}

/// Runs a shell's line bare, then preloaded with no limit, alone with one, and under a monitor.
/// Where a limit `holds`, each [`GRANTED`] must become [`REFUSED`]. Returns the bare transcript.
#[track_caller]
fn compare_where(holds: bool, line: &str) -> String {
    let odd = std::env::current_dir().unwrap().join("an-odd.place");
    std::fs::copy(preload(), &odd).unwrap();
    let shell = |before: &str, variables: &[(&str, &str)]| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("exec {before} sh -c \"$0\""), line]);
        command.envs(variables.iter().copied());
        transcript(command)
    };
    let bare = shell("", &[]);
    let (limited, odd) = (bare.replace(GRANTED, REFUSED), ("LD_PRELOAD", odd.to_str().unwrap()));
    let is_simulated = std::env::var_os("MEMWARDEN_SIM_TRANSPORT").is_some();
    let limit = if is_simulated { "--gpu-memory 1G" } else { "" };
    let run = format!("'{}' run {limit} --", program("memwarden").display());
    for (how, found, is_limited) in [
        ("with no limit", shell("", &[odd]), false),
        ("alone", shell("", &[odd, ("CUDA_DEVICE_MEMORY_LIMIT", "1g")]), true),
        ("under a monitor", shell(&run, &[]), is_simulated),
    ] {
        let found = if holds || !is_limited { found } else { found.replace(GRANTED, REFUSED) };
        let expected = if is_limited { &limited } else { &bare };
        let difference = found.lines().zip(expected.lines()).find(|(found, bare)| found != bare);
        assert!(found == *expected, "{how}, it differs first in {difference:#?}\n{line}\n{found}");
    }
    bare
}

#[track_caller]
fn compare(line: &str) -> String {
    compare_where(true, line)
}

fn loader_corpus(compiler: &str, options: &str, limit_holds: bool) {
    std::fs::create_dir("inner").unwrap();
    for (target, part) in [
        ("libcuda.so.1", "-DDRIVER -Wl,-soname,libcuda.so.1,-Bsymbolic"),
        ("inner/libback.so", "-DBACK_END"),
        ("libfiller.so", "-DBACK_END"),
        ("libdispatch.so", "-DDISPATCHER -Wl,-rpath,$ORIGIN/inner"),
        ("libplugin.so", "-DPLUGIN libcuda.so.1 -Wl,-rpath,$ORIGIN"),
        ("interposer.so", "-DINTERPOSER -Wl,-rpath,$ORIGIN"),
    ] {
        compile_with(compiler, "parts.c", target, &format!("{options} -shared -fPIC {part} -ldl"));
    }
    compile_with(compiler, "loader.c", "loader", &format!("{options} -Wl,-rpath,$ORIGIN -ldl"));
    let names = hooked().join(" ");
    let bare = compare_where(limit_holds, &format!("./loader {names}"));
    for line in ["exit status: 3\n", "the back end says 42\n", "RTLD_DEFAULT cuInit: null, errno"] {
        assert_contains(&bare, line);
    }
    for order in ["./interposer.so $LD_PRELOAD", "$LD_PRELOAD ./interposer.so"] {
        let bare = compare_where(limit_holds, &format!("LD_PRELOAD=\"{order}\" ./loader {names}"));
        assert_contains(&bare, "exit status: 3\nthe interposer is content: 1\n");
        assert_contains(&bare, "through the interposer\n");
    }
}

fn the_loader_answers_alike(_: &World) {
    loader_corpus("cc", "", true);
}

fn the_loader_answers_alike_on_glibc_2_17(_: &World) {
    let root = fixture("glibc-2.17").join("x86_64-conda-linux-gnu/sysroot");
    let root = root.display();
    let link = format!("-Wl,--dynamic-linker={root}/lib64/ld-2.17.so,-rpath,{root}/lib64");
    loader_corpus(
        "cc",
        &format!("--sysroot={root} -B{root}/usr/lib64 -L{root}/usr/lib64 {link}"),
        true,
    );
    assert_contains(
        &compare("LD_TRACE_LOADED_OBJECTS=1 ./loader | grep -o '/.*/libc.so.6'"),
        "glibc-2.17",
    );
}

/// NVIDIA has no driver for musl, so it need only be harmless there.
fn the_loader_answers_alike_on_musl(_: &World) {
    // Its `dlopen` searches the program's path, and not the caller's.
    loader_corpus("musl-gcc", "-Wl,-rpath,$ORIGIN/inner", false);
}

fn ordinary_programs_run_alike(_: &World) {
    compile("plain.c", "dynamic", "");
    compile("plain.c", "static", "-static");
    for program in ["./dynamic", "./static"] {
        assert_contains(&compare(program), "exit status: 3\ndescriptors: 0 1 2");
    }
    assert_eq!(compare("echo \"$(echo a | tr a b)\" `basename /c`"), "exit status: 0\nb c\n");
    // A preload of any kind is one more line.
    let ldd =
        compare("ldd ./dynamic | grep -v -e memwarden -e an-odd | cut -d'(' -f1; ldd ./static");
    assert_contains(&ldd, "libc.so.6 => ");
}

fn threads_end_cleanly_under_any_allocator(_: &World) {
    let options = format!("-fopenmp -pthread {}/libcuda.so.1", simulated());
    compile("threads.c", "threads", &options);
    compile("threads.c", "sanitized", &format!("{options} -fsanitize=address -static-libasan"));
    compile("threads.c", "sanitized-by-library", &format!("{options} -fsanitize=address"));
    for line in [
        "./threads",
        &format!("LD_PRELOAD=\"{JEMALLOC} $LD_PRELOAD\" ./threads"),
        &format!("LD_PRELOAD=\"$LD_PRELOAD {JEMALLOC}\" ./threads"),
        "ASAN_OPTIONS=detect_leaks=0 ./sanitized",
        // Without this option, ASan's library refuses to start behind any preload.
        "ASAN_OPTIONS=detect_leaks=0:verify_asan_link_order=0 ./sanitized-by-library",
    ] {
        let bare = compare(line);
        assert_contains(&bare, &format!("exit status: 0\ncalls from destructors: 8\n{GRANTED}"));
        assert!(!bare.contains("cannot be preloaded"), "{bare}");
    }
    let mut run = memwarden("run --gpu-memory 1G -- ./sanitized-by-library");
    assert_contains(&output(run.env("ASAN_OPTIONS", "detect_leaks=0")), REFUSED);
}

fn threads_allocate_load_and_fork_at_once(_: &World) {
    let folder = simulated();
    compile("parts.c", "libback.so", "-shared -fPIC -DBACK_END");
    compile(
        "forks.c",
        "forks",
        &format!("-pthread {folder}/libcuda.so.1 {folder}/libnvidia-ml.so.1"),
    );
    assert_eq!(compare("./forks"), format!("exit status: 0\n{GRANTED}"));
}

fn cuda_pathfinder_loads_alike(_: &World) {
    let (packages, script) = (fixture("python"), source("pathfinder.py"));
    let bare =
        compare(&format!("PYTHONPATH='{}' python3 -B '{}'", packages.display(), script.display()));
    assert_contains(&bare, &format!("exit status: 0\ncuda {}/libcuda.so.1 ", simulated()));
    assert_contains(&bare, GRANTED);
}

fn pytorch_trains_alike(_: &World) {
    let (python, script) = (fixture("pytorch").join("bin/python"), source("training.py"));
    let bare =
        compare(&format!("OMP_WAIT_POLICY=passive '{}' '{}'", python.display(), script.display()));
    assert_contains(&bare, "exit status: 0\nTrue False\n1048576\ngradient ");
}

fn a_jvm_runs_alike(_: &World) {
    let java = "java -XX:TieredStopAtLevel=1 -XX:-UsePerfData";
    let bare = compare(&format!(
        "{java} '{}' {}/libcuda.so.1",
        source("Threads.java").display(),
        simulated()
    ));
    assert!(bare.starts_with("exit status: 0\n") && bare.ends_with("child: 1\n"), "{bare}");
}

fn the_real_cudnn_dispatcher_reaches_its_back_end(_: &World) {
    let library = fixture("cudnn").join("nvidia/cudnn/lib/libcudnn.so.9");
    assert_eq!(
        compare(&format!(
            "python3 '{}' '{}'",
            source("dispatcher.py").display(),
            library.display()
        )),
        "exit status: 0\nversion 9\ncreated: 0 True\ndestroyed: 0\n"
    );
}
