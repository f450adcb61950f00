//! `serve` as the NRI plugin of a real containerd.

use std::process::Command;

use memwarden_tests::serve::Serve;
use memwarden_tests::{
    CONTEXT, GIB, MIB, assert_contains, memwarden, output, program, simulator, wait_until,
};
use rustix::process::Signal;
use serde_json::json;

use super::containerd::{self, Container, JOINED, NRI_SOCKET, Pod};
use super::image::{self, LISTED, NAMED, maps};
use super::sandbox::{Sandbox, shell, write};
use crate::harness::{Case, SIGNALLING_GATES, World, case};
use crate::machine::checkout;

pub const LIBRARY: &str = "/.memwarden/libmemwarden.so";
pub const ONE_GIB: &str = "memwarden.io/gpu-memory=1Gi";

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(two_pods_share_a_gpu_through_a_restart).under(SIGNALLING_GATES),
        case!(the_preload_survives_a_hardened_container),
        case!(what_the_image_and_the_pod_preload_is_kept),
        case!(a_malformed_limit_fails_the_container_with_its_cause),
        case!(containers_that_started_meanwhile_are_adopted).under(&["trace"]),
        case!(audit_changes_nothing_and_enforcement_is_for_new_containers),
        case!(hami_is_observed_until_the_operator_replaces_it).simulating("--gpu 8G --gpu 8G"),
        case!(exempt_and_gpuless_containers_are_left_alone),
    ];
    cases.map(|case| super::in_containers(case, "containerd")).into()
}

fn node() -> Sandbox {
    let mut sandbox = Sandbox::enter(&["containerd"]);
    containerd::start(&mut sandbox);
    sandbox
}

fn configure(mode: &str, keys: &str) {
    let config = format!("mode = '{mode}'\n[containers]\nnri_socket = '{NRI_SOCKET}'\n{keys}");
    write("/run/memwarden.toml", &config);
}

/// The capabilities that the chart gives the monitor, as `setpriv` takes them.
fn capabilities() -> String {
    let helpers = checkout().join(super::cluster::CHART).join("templates/_helpers.tpl");
    let text = std::fs::read_to_string(helpers).unwrap();
    let lines = text.lines().skip_while(|line| line.trim() != "add:").skip(1);
    let names = lines.map_while(|line| line.trim().strip_prefix("- ")?.split(' ').next());
    names.fold("-all".into(), |list, name| list + ",+" + &name.to_lowercase())
}

/// Runs it as a pod would: with those capabilities alone, in a cgroup namespace of its own.
/// `keys` go in the `[containers]` table.
pub fn serve(world: &World, mode: &str, keys: &str) -> Serve {
    configure(mode, keys);
    let script = r#"own=/sys/fs/cgroup/kubepods/memwarden/main
        mkdir -p $own; echo 0 >$own/cgroup.procs
        exec unshare --cgroup setpriv --bounding-set "$@""#;
    let (mut command, before) = (Command::new("sh"), containerd::count(JOINED));
    command.args(["-ec", script, "sh", &capabilities()]).arg(program("memwarden"));
    command.args(["serve", "--gate", &world.gate, "--config", "/run/memwarden.toml"]);
    let serve = Serve::start_from(command);
    containerd::wait_for_log(JOINED, before + 1);
    serve
}

/// Fills a container that holds only its context, and returns all that it then holds.
fn capacity(container: &mut Container) -> u64 {
    CONTEXT + container.puppet.fill(2 * MIB)
}

fn wait_for_tenant(serve: &Serve, name: &str) {
    wait_until("it is a tenant", || serve.status().to_string().contains(&format!("\"{name}\"")));
}

fn two_pods_share_a_gpu_through_a_restart(world: &World) {
    let _node = node();
    let mut monitor = serve(world, "enforce", "");
    let pinned = format!("{ONE_GIB} memwarden.io/pinned-memory=64Mi");
    let mut small = Pod::run("red/small", &pinned).cuda("");
    let mut large =
        Pod::run("blue/large", "memwarden.io/gpu-memory.main=512Mi gpu-fraction=0.5").cuda("");
    assert_eq!([small.puppet.info()[1], large.puppet.info()[1]], [GIB, 512 * MIB]);
    let buffer = small.puppet.alloc(256 * MIB).unwrap();
    assert_eq!([capacity(&mut small), capacity(&mut large)], [768 * MIB, 512 * MIB]);
    assert_eq!(simulator(0)["peak_bytes"], 1536 * MIB);

    for _ in ["before", "after"] {
        let scrape = monitor.scrape();
        for (namespace, pod, bytes) in [("red", "small", GIB), ("blue", "large", 512 * MIB)] {
            let labels = [("namespace", namespace), ("pod", pod), ("container", "main")];
            let is_its = |line: &&str| {
                labels.iter().all(|(name, value)| line.contains(&format!("{name}=\"{value}\"")))
            };
            let value = |name| {
                scrape
                    .lines()
                    .filter(is_its)
                    .find(|line| line.starts_with(name))?
                    .rsplit(' ')
                    .next()?
                    .parse()
                    .ok()
            };
            let names = [
                "memwarden_gpu_memory_used_bytes",
                "memwarden_gpu_memory_limit_bytes",
                "memwarden_refusals_total",
            ];
            assert_eq!(names.map(value), [bytes, bytes, 1].map(Some), "{scrape}");
        }
        // Refusals reach the disk within a moment, and a kill gives no time for that.
        monitor.signal(Signal::TERM);
        monitor.process.wait().unwrap();
        monitor = serve(world, "enforce", "");
    }
    drop(monitor);
    let monitor = serve(world, "enforce", "");
    assert_eq!(monitor.status()["tenants"].as_array().unwrap().len(), 2);
    assert_eq!(monitor.tenant("red/small/main")["pinned_limit_bytes"], 64 * MIB);
    small.puppet.free(buffer);
    assert_eq!([small.puppet.fill(2 * MIB), large.puppet.fill(2 * MIB)], [256 * MIB, 0]);

    small.remove();
    large.remove();
    wait_until("the tenants end", || {
        monitor.status()["tenants"].as_array().unwrap().iter().all(|tenant| tenant["ended"] == true)
    });
    assert_eq!(shell("ls /var/lib/memwarden/lib/lists"), "");
}

fn the_preload_survives_a_hardened_container(world: &World) {
    let _node = node();
    let monitor = serve(world, "enforce", "");
    let mut hardened = Pod::run("a/hardened", ONE_GIB).cuda("env-i nobody read-only");
    assert_eq!(capacity(&mut hardened), GIB);
    assert_eq!(monitor.tenant("a/hardened/main")["processes"][0]["preloaded"], true);

    let words = "MEMWARDEN_RUN_DIR=/none CUDA_DEVICE_MEMORY_LIMIT=8g CUDA_DISABLE_CONTROL=true \
                 LD_PRELOAD= ASAN_OPTIONS=verbosity=1";
    let mut root = Pod::run("a/root", ONE_GIB).cuda(words);
    assert_eq!(capacity(&mut root), GIB);
    assert!(root.succeeds(
        "[ \"$(ls /run/memwarden)\" = clients ] && [ -S /run/memwarden/clients/socket ]"
    ));
    assert!(root.succeeds("[ $ASAN_OPTIONS = verify_asan_link_order=0:verbosity=1 ]"));
    for path in ["/run/memwarden/clients/uninstalled", "/etc/ld.so.preload", LIBRARY] {
        assert!(!root.succeeds(&format!("touch {path}")), "{path} is writable");
    }

    // Read-only volumes that leave no room for a mount point must not keep a container from starting.
    shell("mkdir /var/lib/volume; cd /var/lib/volume; touch hosts hostname resolv.conf");
    assert_eq!(capacity(&mut Pod::run("a/etc", ONE_GIB).cuda("/var/lib/volume:/etc")), GIB);
    let covered = Pod::run("a/run", ONE_GIB).cuda("/var/lib/volume:/run");
    assert!(!maps(covered.puppet.pid, LIBRARY));
    assert_eq!(monitor.tenant("a/run/main")["gpus"][0]["limit_bytes"], GIB);
    assert_contains(&monitor.status().to_string(), "a read-only volume covers /run/memwarden");
}

fn what_the_image_and_the_pod_preload_is_kept(world: &World) {
    let _node = node();
    write(format!("{}/etc/ld.so.preload", image::ROOT), &format!("# the image's\n{LISTED}\n"));
    containerd::import("localhost/tuned:1", &[&format!("LD_PRELOAD={NAMED}")]);
    write("/var/lib/list", NAMED);
    let _monitor = serve(world, "enforce", "");
    for (name, words, expected) in [
        ("a/image", "localhost/tuned:1", [true, true]),
        ("a/empty", "localhost/tuned:1 env-i nobody read-only", [true, false]),
        ("a/volume", "localhost/tuned:1 env-i /var/lib/list:/etc/ld.so.preload", [false, true]),
    ] {
        let mut container = Pod::run(name, ONE_GIB).cuda(words);
        assert_eq!(
            [LISTED, NAMED].map(|path| maps(container.puppet.pid, path)),
            expected,
            "{name}"
        );
        assert_eq!(capacity(&mut container), GIB, "{name}");
    }
}

fn a_malformed_limit_fails_the_container_with_its_cause(world: &World) {
    let _node = node();
    let _monitor = serve(world, "enforce", "");
    let pod =
        Pod::run("a/typo", "memwarden.io/gpu-memory.main=4096 memwarden.io/gpu-memory.side=1Gi");
    assert_contains(
        &pod.try_start("main", "gpus").err().unwrap(),
        "memwarden: memwarden.io/gpu-memory.main=\"4096\": a limit under 1 MiB is taken for a forgotten unit",
    );
    let message = pod.try_start("side", "gpus CUDA_DEVICE_MEMORY_LIMIT=lots").err().unwrap();
    assert_contains(&message, "memwarden: CUDA_DEVICE_MEMORY_LIMIT=\"lots\": expected a size");
    assert!(maps(pod.try_start("side", "gpus").unwrap().puppet.pid, LIBRARY));
}

fn containers_that_started_meanwhile_are_adopted(world: &World) {
    let mut node = node();
    let mut early = Pod::run("a/early", ONE_GIB).cuda("");
    let mut over = Pod::run("a/over", ONE_GIB).cuda("");
    over.puppet.alloc(2 * GIB).unwrap();
    let monitor = serve(world, "enforce", "");
    for name in ["a/early/main", "a/over/main"] {
        wait_for_tenant(&monitor, name);
    }
    wait_until("its memory is found", || {
        monitor.tenant("a/over/main")["gpus"][0]["used_bytes"] == 2 * GIB + CONTEXT
    });
    assert_eq!(monitor.tenant("a/over/main")["processes"][0]["preloaded"], false);
    assert_contains(&monitor.status().to_string(), "it started while the monitor was away");
    early.puppet.tell(&format!("call cuMemAlloc_v2 @ {}", 2 * GIB));
    early.puppet.wait_for_death();
    assert!(over.puppet.alloc(2 * MIB).is_ok(), "what it held already is no breach");

    node.stop("containerd");
    let is_noted =
        || monitor.status()["notes"].to_string().contains("new containers get no limit: NRI at");
    wait_until("status says that the runtime is away", is_noted);
    node.start("containerd", containerd::OPTIONS);
    containerd::wait_for_log(containerd::BOOTED, 2);
    containerd::wait_for_log(JOINED, 2);
    assert_eq!(capacity(&mut Pod::run("a/late", ONE_GIB).cuda("")), GIB);
    assert!(!is_noted());
}

fn audit_changes_nothing_and_enforcement_is_for_new_containers(world: &World) {
    let _node = node();
    let monitor = serve(world, "audit", "enforced_namespaces = ['pilot']");
    let mut audited = Pod::run("a/audited", ONE_GIB).cuda("CUDA_DEVICE_SM_LIMIT=30");
    let _typo = Pod::run("a/typo", "gpu-memory=1Gi").cuda("");
    assert!(audited.succeeds(
        "[ -z \"$LD_PRELOAD\" ] && [ ! -e /etc/ld.so.preload ] && [ ! -e /run/memwarden ]"
    ));
    audited.puppet.alloc(2 * GIB).unwrap();
    wait_until("audit has seen it", || {
        monitor.tenant("a/audited/main")["gpus"][0]["would_refuse"] != 0
    });
    assert_eq!(monitor.tenant("a/audited/main")["wants_compute_limit"], true);
    assert_contains(
        &monitor.status().to_string(),
        "enforcement would not let it start: gpu-memory=",
    );
    assert_eq!(capacity(&mut Pod::run("pilot/first", ONE_GIB).cuda("")), GIB);

    output(&mut memwarden("mode enforce"));
    assert_eq!(capacity(&mut Pod::run("a/new", ONE_GIB).cuda("")), GIB);
    drop(monitor);
    let monitor = serve(world, "enforce", "");
    audited.puppet.alloc(2 * GIB).unwrap();
    assert_eq!(monitor.tenant("a/audited/main")["mode"], "audit");
}

/// The library is a stand-in. The rest is as HAMi's device plugin sets it up.
fn hami_is_observed_until_the_operator_replaces_it(world: &World) {
    const HAMI: &str = "/usr/local/vgpu/libvgpu.so";
    let _node = node();
    write("/var/lib/vgpu/ld.so.preload", HAMI);
    shell(&format!("cp {}{LISTED} /var/lib/vgpu/libvgpu.so.v2.10.0", image::ROOT));
    let uuids = [1, 0].map(|gpu| simulator(gpu)["uuid"].as_str().unwrap().to_owned());
    let record = format!(
        "hami.io/vgpu-devices-allocated={},NVIDIA,2048,0:{},NVIDIA,1024,0:;",
        uuids[0], uuids[1]
    );
    let words = format!(
        "/var/lib/vgpu/libvgpu.so.v2.10.0:{HAMI} /var/lib/vgpu/ld.so.preload:/etc/ld.so.preload \
         NVIDIA_VISIBLE_DEVICES={} CUDA_DEVICE_MEMORY_LIMIT_0=2048m CUDA_DEVICE_MEMORY_LIMIT_1=1024m",
        uuids.join(",")
    );
    let libraries =
        |container: &Container| [HAMI, LIBRARY].map(|path| maps(container.puppet.pid, path));

    let monitor = serve(world, "enforce", "");
    let mut observed = Pod::run("a/observed", &record).cuda(&words);
    assert_eq!(libraries(&observed), [true, false]);
    observed.puppet.alloc(2 * GIB).unwrap();
    let tenant = monitor.tenant("a/observed/main");
    let found =
        json!([tenant["mode"], tenant["gpus"][0]["limit_bytes"], tenant["gpus"][1]["limit_bytes"]]);
    assert_eq!(found, json!(["audit", GIB, 2 * GIB]));

    configure("enforce", "replace_hami = true");
    monitor.signal(Signal::HUP);
    wait_until("the config is reloaded", || monitor.log().contains("reloaded"));
    let mut replaced = Pod::run("a/replaced", &record).cuda(&words);
    assert_eq!((libraries(&replaced), capacity(&mut replaced)), ([false, true], GIB));
    assert_eq!(replaced.puppet.start_cuda(1), 0);
    assert_eq!(capacity(&mut replaced), 2 * GIB);
    observed.puppet.alloc(GIB).unwrap();
}

fn exempt_and_gpuless_containers_are_left_alone(world: &World) {
    let _node = node();
    let monitor = serve(world, "enforce", "exempt_namespaces = ['infra']");
    let mut exempt = Pod::run("infra/exempt", &format!("{ONE_GIB} gpu-memory=x")).cuda("");
    let mut unlimited = Pod::run("a/unlimited", "").cuda("");
    let gpuless = Pod::run("a/gpuless", "memwarden.io/gpu-memory=x").try_start("main", "").unwrap();
    for container in [&exempt, &unlimited, &gpuless] {
        assert!(container.succeeds("[ -z \"$LD_PRELOAD\" ] && [ ! -e /.memwarden ]"));
    }
    for (container, name) in
        [(&mut exempt, "infra/exempt/main"), (&mut unlimited, "a/unlimited/main")]
    {
        container.puppet.alloc(4 * GIB).unwrap();
        wait_until("it is shown", || {
            monitor.tenant(name)["gpus"][0]["used_bytes"] == 4 * GIB + CONTEXT
        });
        assert!(monitor.tenant(name)["gpus"][0]["limit_bytes"].is_null());
    }
    assert_eq!(monitor.status()["tenants"].as_array().unwrap().len(), 2);
}
