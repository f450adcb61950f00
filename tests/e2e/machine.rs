//! What this machine has and lacks, found out by trying.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, OnceLock};

use memwarden_tests::{output, program};
use serde_json::Value;

#[derive(Clone, Copy)]
pub enum Need {
    Root,
    /// The simulator's device nodes, and so real ioctls.
    Nodes,
    /// That gate, as `memwarden doctor` finds it.
    Gate(&'static str),
    /// A program on the `PATH`.
    Program(&'static str),
    /// One of those in `xtask/src/fixtures`.
    Fixture(&'static str),
    /// Captures of the real libcuda, which have no licence and so lie outside the project.
    Traces,
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn fixture(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MEMWARDEN_TEST_FIXTURES").unwrap_or_default()).join(name)
}

/// `python3`, with NVIDIA's packages.
pub fn python() -> Command {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", fixture("python")).env("PYTHONDONTWRITEBYTECODE", "1");
    python
}

pub fn traces() -> PathBuf {
    std::env::var_os("MEMWARDEN_TEST_TRACES")
        .map_or_else(|| checkout().join("../shared/traces"), PathBuf::from)
}

/// `memwarden-sim` with `options`, up to the `--`.
pub fn simulator(options: &str) -> Command {
    let mut command = Command::new(program("memwarden-sim"));
    if let Some(transport) = std::env::var_os("MEMWARDEN_TEST_TRANSPORT") {
        command.arg("--transport").arg(transport);
    }
    command.args(options.split_whitespace()).arg("--").env_remove("MEMWARDEN_RUN_DIR");
    command
}

static TRANSPORT: LazyLock<String> = LazyLock::new(|| {
    output(simulator("").args(["printenv", "MEMWARDEN_SIM_TRANSPORT"])).trim().into()
});

static DIAGNOSIS: LazyLock<Value> = LazyLock::new(|| {
    memwarden_tests::json(
        simulator("--driver-limits").arg(program("memwarden")).args(["doctor", "--json"]),
    )
});

impl Need {
    /// Why the machine does not meet it.
    pub fn lack(self) -> Option<String> {
        match self {
            Self::Root => (!rustix::process::geteuid().is_root()).then(|| "needs root".into()),
            Self::Nodes => (*TRANSPORT == "socket").then(|| "needs FUSE".into()),
            Self::Gate(gate) => {
                let own = DIAGNOSIS["gates"].as_array()?.iter().find(|check| check["name"] == gate);
                let cgroup = (gate != "poll").then(|| &DIAGNOSIS["tenants"][0]);
                let failed = own.into_iter().chain(cgroup).find(|check| check["works"] != true)?;
                Some(format!("needs the {gate} gate: {}", failed["why"].as_str()?))
            }
            Self::Program(name) => {
                let found = std::env::split_paths(&std::env::var_os("PATH")?)
                    .any(|folder| folder.join(name).exists());
                (!found).then(|| format!("needs {name}"))
            }
            Self::Fixture(name) => (!fixture(&format!("{name}.done")).exists()).then(|| {
                format!(
                    "needs the fixture {name}, which MEMWARDEN_TEST_ALL=1 cargo xtask test fetches"
                )
            }),
            Self::Traces => (!traces().exists()).then(|| {
                "needs libcuda's captures; MEMWARDEN_TEST_TRACES names their folder".into()
            }),
        }
    }

    pub const fn may_lack_in_ci(self) -> bool {
        matches!(self, Self::Traces)
    }
}

pub fn summary() -> String {
    let gate =
        DIAGNOSIS["gates"].as_array().unwrap().iter().skip(1).find(|check| check["works"] == true);
    let gate = gate
        .filter(|_| DIAGNOSIS["tenants"][0]["works"] == true)
        .and_then(|check| check["name"].as_str())
        .unwrap_or("poll");
    let mode = if gate == "poll" { "weaker mode: " } else { "" };
    format!(
        "{mode}the simulator's transport is {}, and the strongest gate here is {gate}",
        *TRANSPORT
    )
}

/// The cgroup that holds all those that the tests make.
static CGROUP: OnceLock<PathBuf> = OnceLock::new();

fn own_cgroup() -> Option<PathBuf> {
    let mounts = std::fs::read_to_string("/proc/mounts").ok()?;
    let mount = mounts.lines().find(|line| line.contains(" cgroup2 "))?.split(' ').nth(1)?;
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    Some(Path::new(mount).join(cgroups.lines().find_map(|line| line.strip_prefix("0::/"))?))
}

/// Builds the programs under a plain `cargo test`, and moves into a cgroup of its own if it may.
pub fn prepare() {
    if std::env::var_os("MEMWARDEN_TEST_STAGE").is_none() {
        let stage =
            output(Command::new(env!("CARGO")).args(["xtask", "stage"]).current_dir(checkout()));
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("MEMWARDEN_TEST_STAGE", stage.trim()) };
    }
    let folder =
        own_cgroup().map(|own| own.join(format!("memwarden.tests.{}", std::process::id())));
    if let Some(folder) = folder.filter(|folder| std::fs::create_dir(folder).is_ok()) {
        let _ = std::fs::write(folder.join("cgroup.procs"), "0");
        CGROUP.get_or_init(|| folder);
    }
}

/// Removes the cgroups of the tenants that tests have left to a killed monitor.
pub fn clean_up() {
    if let Some(folder) = CGROUP.get() {
        let _ = std::fs::write(folder.with_file_name("cgroup.procs"), "0");
        let _ = std::fs::write(folder.join("cgroup.kill"), "1");
        let _ = Command::new("find")
            .arg(folder)
            .args(["-depth", "-type", "d", "-exec", "rmdir", "{}", "+"])
            .status();
    }
}
