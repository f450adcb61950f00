//! Makes the test's process a node of its own: its mounts, its network and its cgroups.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use memwarden_tests::{output, wait_until};

use crate::machine::fixture;

const CGROUPS: &str = "/sys/fs/cgroup";

/// Where the kubelet, the tests in its place, and podman put containers.
const CONTAINERS_CGROUPS: [&str; 2] = ["kubepods", "libpod_parent"];

/// Dropping it kills every daemon and container.
pub struct Sandbox(Vec<(&'static str, Child)>);

pub fn shell(script: &str) -> String {
    output(Command::new("sh").args(["-ec", script]))
}

/// Makes the folders above it too.
pub fn write(path: impl AsRef<Path>, text: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// For the daemons, which can take minutes in a guest on a busy machine.
#[track_caller]
pub fn wait_long(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_mins(5), "gave up waiting until {what}");
        std::thread::sleep((start.elapsed() / 10).min(Duration::from_secs(1)));
    }
}

impl Sandbox {
    /// The programs of `fixtures` go on the `PATH`. No other thread may exist yet.
    pub fn enter(fixtures: &[&str]) -> Self {
        // It lies below the harness's cgroup, which takes it along in the end.
        shell(
            r#"own=$(findmnt -n -t cgroup2 -o TARGET | head -n 1)$(sed -n s/^0:://p /proc/self/cgroup)
            mkdir "$own/node-$PPID"
            echo $PPID >"$own/node-$PPID/cgroup.procs""#,
        );
        // SAFETY: it takes a number, and the descriptors stay shared.
        let result = unsafe {
            libc::unshare(libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWCGROUP)
        };
        assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
        shell(&format!(
            "mount --make-rprivate /
             umount -l {CGROUPS}
             mount -t cgroup2 cgroup2 {CGROUPS}
             busybox ip link set lo up"
        ));
        Self::in_guest(fixtures)
    }

    /// A guest is apart already.
    pub fn in_guest(fixtures: &[&str]) -> Self {
        shell("for folder in /run /var/lib /var/log /var/cache; do mount -t tmpfs -o mode=755 tmpfs $folder; done
               mount -o remount,noexec /run");
        let rest = std::env::var_os("PATH").unwrap();
        let folders = fixtures.iter().map(|name| fixture(name).join("bin"));
        let path = std::env::join_paths(folders.chain(std::env::split_paths(&rest))).unwrap();
        // SAFETY: no other thread exists.
        unsafe {
            std::env::set_var("PATH", path);
            std::env::set_var("HOME", "/var/lib/home");
        }
        Self(Vec::new())
    }

    /// Starts a daemon in a cgroup of its own. Its log is shown if the test fails.
    pub fn start(&mut self, name: &'static str, options: &str) {
        let log =
            File::options().create(true).append(true).open(format!("/var/log/{name}")).unwrap();
        let script = format!(
            "mkdir -p {CGROUPS}/{name}; echo 0 >{CGROUPS}/{name}/cgroup.procs; exec {name} {options}"
        );
        let mut command = Command::new("sh");
        command.args(["-ec", &script]).stdout(log.try_clone().unwrap()).stderr(log);
        self.0.push((name, command.spawn().unwrap()));
    }

    /// Kills that daemon alone, and not what it has started.
    pub fn stop(&mut self, name: &str) {
        for (_, daemon) in self.0.iter_mut().filter(|(found, _)| *found == name) {
            daemon.kill().unwrap();
            daemon.wait().unwrap();
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for name in self.0.iter().map(|(name, _)| *name).chain(CONTAINERS_CGROUPS) {
            let _ = fs::write(format!("{CGROUPS}/{name}/cgroup.kill"), "1");
            let events = || fs::read_to_string(format!("{CGROUPS}/{name}/cgroup.events"));
            wait_until("all have died", || !events().is_ok_and(|it| it.contains("populated 1")));
        }
        for (_, daemon) in &mut self.0 {
            let _ = daemon.wait();
        }
        if std::thread::panicking() {
            let logs = "find /var/log -type f | xargs -r tail -v -n 15 | cut -c -500";
            eprintln!("{}", shell(logs));
        }
    }
}
