//! `memwarden hook` under a real podman, from the files in `deploy/hook`.

use std::process::{Command, Stdio};

use memwarden_tests::puppet::{Puppet, Stage};
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, memwarden, outcome, program};

use super::image::{self, LISTED, ROOT, maps};
use super::nri::{LIBRARY, ONE_GIB};
use super::sandbox::{Sandbox, shell, write};
use crate::harness::{Case, World, case};
use crate::machine::{checkout, fixture};

const HOOK: &str = "--hooks-dir /run/hooks run";
const CDI: &str = "--hooks-dir /run/cni run --device memwarden.io/limit=on";

pub fn cases() -> Vec<Case> {
    vec![
        super::in_containers(case!(podman_limits_a_container_by_hook_or_by_cdi), "podman"),
        super::in_containers(case!(only_a_container_with_a_limit_fails_for_the_hook), "podman"),
        case!(run_by_hand_the_hook_says_what_it_expects).without_simulator(),
    ]
}

fn node() -> Sandbox {
    let sandbox = Sandbox::enter(&["podman"]);
    image::make_root();
    for (file, path) in [("oci-hook.json", "/run/hooks"), ("cdi.json", "/run/cdi")] {
        let text = std::fs::read_to_string(checkout().join("deploy/hook").join(file)).unwrap();
        let text = text.replace("/usr/bin/memwarden", program("memwarden").to_str().unwrap());
        write(format!("{path}/memwarden.json"), &text);
    }
    let config = format!(
        "[containers]\ndefault_ulimits = ['nofile=1024:1024', 'nproc=4096:4096']\npids_limit = 0\n\
         [engine]\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'\nlock_type = 'file'\n\
         conmon_path = ['{0}/bin/conmon']\nruntime = 'runc'\nruntimes.runc = ['{0}/bin/runc']\n\
         helper_binaries_dir = ['{0}/lib/podman', '{0}/libexec/podman']\n\
         [network]\nnetwork_config_dir = '/run/cni'\n",
        fixture("podman").display()
    );
    write("/run/containers.conf", &config);
    shell("mkdir /run/cni; ln -s \"$MEMWARDEN_RUN_DIR\" /run/memwarden");
    sandbox
}

/// `words` go up to the command's name. They start with [`HOOK`] or [`CDI`].
fn podman(words: &str, has_gpus: bool) -> Command {
    let mut podman = Command::new("podman");
    podman.env("CONTAINERS_CONF", "/run/containers.conf").args(["--storage-driver", "vfs"]);
    podman.args(words.split_whitespace()).args(["--rm", "--network", "none"]);
    for (source, destination) in image::gpu_mounts().iter().filter(|_| has_gpus) {
        podman.arg(format!("--volume={}:{}", source.display(), destination.display()));
    }
    podman
}

fn puppet(words: &str) -> Puppet {
    let stage = Stage::default();
    let mut podman =
        podman(&format!("{words} --detach --volume {}:/stage", stage.address().display()), true);
    memwarden_tests::output(podman.args([
        "--rootfs",
        &format!("{ROOT}:O"),
        "/bin/puppet",
        "/stage",
    ]));
    let mut puppet = stage.accept();
    assert_eq!(puppet.start_cuda(0), 0);
    puppet
}

fn podman_limits_a_container_by_hook_or_by_cdi(world: &World) {
    let _node = node();
    write(format!("{ROOT}/etc/ld.so.preload"), LISTED);
    let monitor = world.serve();
    let limit = format!("--annotation {ONE_GIB}");
    for (name, words) in [
        ("hook", format!("{HOOK} {limit} --user 65534 --read-only --env MEMWARDEN_RUN_DIR=/none")),
        ("cdi", format!("{CDI} --env CUDA_DEVICE_MEMORY_LIMIT=1g")),
        ("both", format!("{HOOK} --device memwarden.io/limit=on {limit}")),
    ] {
        let mut puppet = puppet(&format!("{words} --annotation memwarden.io/name={name}"));
        assert_eq!(puppet.info()[1], GIB, "{name}");
        assert_eq!(CONTEXT + puppet.fill(2 * MIB), GIB, "{name}");
        assert!(maps(puppet.pid, LISTED) && maps(puppet.pid, LIBRARY), "{name}");
        assert_eq!(monitor.tenant(name)["gpus"][0]["used_bytes"], GIB);
        let mark = format!("/proc/{}/root/run/memwarden/clients/uninstalled", puppet.pid);
        let error = std::fs::write(mark, "").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    }
}

fn only_a_container_with_a_limit_fails_for_the_hook(world: &World) {
    let _node = node();
    let run = |words: &str, has_gpus| {
        let mut podman = podman(&format!("{HOOK} {words}"), has_gpus);
        outcome(podman.args([
            "--rootfs",
            &format!("{ROOT}:O"),
            "/bin/sh",
            "-c",
            "[ ! -e /.memwarden ]",
        ]))
    };
    let limit = format!("--annotation {ONE_GIB}");
    assert_eq!([run("", true).0, run(&limit, false).0], [0, 0]);
    assert_contains(&run(&limit, true).1, "memwarden: cannot reach `memwarden serve`");
    let _monitor = world.serve();
    assert_eq!(run("", true).0, 0);
    assert_contains(&run("--annotation memwarden.io/gpu-memory=4", true).1, "forgotten unit");
}

fn run_by_hand_the_hook_says_what_it_expects(_: &World) {
    let (code, message) = outcome(memwarden("hook").stdin(Stdio::null()));
    assert_eq!(code, 1);
    assert_contains(&message, "expected a container's state on standard input");
}
