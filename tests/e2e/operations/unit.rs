//! The systemd unit, under a real systemd: a user manager with a cgroup and a `/run` of its own.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command};

use memwarden_tests::group::Group;
use memwarden_tests::{
    assert_contains, json, memwarden, outcome, output, program, run_dir, wait_until,
};
use rustix::process::Signal;

use crate::harness::{Case, World, case};
use crate::machine::{Need, checkout};

pub fn cases() -> Vec<Case> {
    vec![
        case!(systemd_analyze_accepts_it)
            .without_simulator()
            .needs(Need::Program("systemd-analyze")),
        case!(systemd_reloads_revives_and_stops_it_and_the_gate_stays)
            .needs(Need::Root)
            .needs(Need::Gate("trace"))
            .needs(Need::Program("systemctl")),
    ]
}

/// Writes the shipped unit into the current folder, with this test's paths.
fn write_unit() {
    let (here, shipped) = (std::env::current_dir().unwrap(), checkout().join("deploy/systemd"));
    let unit = (fs::read_to_string(shipped.join("memwarden.service")).unwrap())
        .replace("/usr/bin/memwarden", program("memwarden").to_str().unwrap())
        .replace(
            "/etc/memwarden/config.toml",
            &format!("{}/config.toml --listen 127.0.0.1:0", here.display()),
        );
    fs::write("memwarden.service", unit).unwrap();
    fs::copy(shipped.join("config.toml"), "config.toml").unwrap();
}

fn systemd_analyze_accepts_it(_: &World) {
    write_unit();
    let verify = ["verify", "--man=no", "./memwarden.service"];
    let (code, complaints) = outcome(Command::new("systemd-analyze").args(verify));
    assert!(code == 0 && !complaints.contains("memwarden"), "{complaints}");
}

/// It sees only the units of the current folder, and only the cgroups below its own.
struct Manager(Child);

const START_MANAGER: &str = r#"
    mount -t tmpfs none /run
    mkdir -p /run/systemd/system runtime memwarden.service.d
    mount -t cgroup2 none /sys/fs/cgroup
    echo '[Unit]' | tee basic.target default.target >/dev/null
    printf '[Service]\nWatchdogSec=10\nStandardError=append:%s/log\n' "$PWD" >memwarden.service.d/test.conf
    export HOME="$PWD" XDG_RUNTIME_DIR="$PWD/runtime" SYSTEMD_UNIT_PATH="$PWD" SYSTEMD_LOG_TARGET=console
    export SYSTEMD_GENERATOR_PATH=/nonexistent SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/nonexistent
    ulimit -c 0
    exec /lib/systemd/systemd --user"#;

impl Manager {
    fn start(group: &Group) -> Self {
        let mut command = Command::new("unshare");
        command.args(["--mount", "--cgroup", "sh", "-ec", START_MANAGER]);
        let manager = Self(group.enter(&mut command).spawn().unwrap());
        wait_until("systemd answers", || outcome(&mut systemctl("show")).0 == 0);
        manager
    }

    /// The pins, as the unit's processes see them.
    fn pinned_links(&self) -> usize {
        let pins = format!("/proc/{}/root{}/bpf", self.0.id(), run_dir().display());
        output(Command::new("find").args([&pins, "-name", "link-*"])).lines().count()
    }
}

impl Drop for Manager {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("log of the unit:\n{}", log());
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn systemctl(words: &str) -> Command {
    let mut command = Command::new("systemctl");
    command.arg("--user").args(words.split(' ')).arg("memwarden.service");
    command.env("XDG_RUNTIME_DIR", std::path::absolute("runtime").unwrap());
    command.env_remove("DBUS_SESSION_BUS_ADDRESS");
    command
}

fn property(name: &str) -> String {
    output(&mut systemctl(&format!("show --value --property {name}"))).trim().into()
}

fn log() -> String {
    fs::read_to_string("log").unwrap_or_default()
}

fn systemd_reloads_revives_and_stops_it_and_the_gate_stays(_: &World) {
    write_unit();
    let group = Group::make("systemd");
    let manager = Manager::start(&group);
    output(&mut systemctl("start"));
    // With Type=notify, the monitor serves by the time that start returns.
    assert_eq!(json(&mut memwarden("status --json"))["mode"], "enforce");
    let inode = || fs::metadata(run_dir().join("clients")).unwrap().ino();
    let (first_inode, links) = (inode(), manager.pinned_links());
    assert!(links > 0);

    fs::write("config.toml", "mode = 'audit'").unwrap();
    output(&mut systemctl("reload"));
    wait_until("it has reloaded", || log().contains("reloaded the config"));
    assert_eq!(json(&mut memwarden("status --json"))["mode"], "audit");

    let hung = property("MainPID");
    memwarden_tests::signal(hung.parse().unwrap(), Signal::STOP);
    wait_until("the watchdog has replaced it", || {
        property("NRestarts") != "0" && property("ActiveState") == "active"
    });
    assert_ne!(property("MainPID"), hung);

    output(&mut systemctl("stop"));
    assert_eq!(property("Result"), "success");
    assert_eq!((inode(), manager.pinned_links()), (first_inode, links));

    output(&mut systemctl("start"));
    let mut uninstall = Command::new("nsenter");
    uninstall.args(["--mount", "--target", &manager.0.id().to_string()]).arg(program("memwarden"));
    assert_contains(&output(uninstall.arg("uninstall")), "uninstalled");
    wait_until("it stays down", || property("ActiveState") == "inactive");
    assert_eq!(inode(), first_inode);
}
