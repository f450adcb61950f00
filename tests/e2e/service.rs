//! `serve` as an operator runs it: the driver's comings and goings, systemd, and the log.

use std::fs;
use std::os::unix::net::UnixDatagram;

use memwarden_tests::puppet::Puppet;
use memwarden_tests::serve::Serve;
use memwarden_tests::{CONTEXT, GIB, PATIENCE, assert_contains, memwarden, output, wait_until};
use serde_json::{Value, json};

use crate::harness::{Case, EVERY_GATE, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_gpu_user_with_no_limit_is_shown),
        case!(nvml_is_let_go_while_no_gpu_is_in_use).under(EVERY_GATE),
        case!(a_driver_that_comes_late_is_found_and_no_limit_is_lost),
        case!(systemd_hears_that_it_is_ready_and_alive),
        case!(the_log_is_json_on_request),
    ]
}

fn a_gpu_user_with_no_limit_is_shown(world: &World) {
    let serve = world.serve();
    let (mut job, mut stray) = (world.job("--gpu-memory 1G"), Puppet::spawn(|command| command));
    let _inside = job.cuda();
    assert_eq!(stray.start_cuda(0), 0);
    stray.alloc(GIB).unwrap();
    let status = serve.status();
    let (other, held) = (&status["others"][0], json!(GIB + CONTEXT));
    assert_eq!([&other["pid"], &other["used_bytes"]], [&json!(stray.pid), &held]);
    assert_eq!(status["cards"][0]["unowned_bytes"], held);
    assert_contains(&output(&mut memwarden("status")), "IN NO TENANT");
    assert!(!job.memwarden("status").1.contains("IN NO TENANT"));
}

fn holds_the_driver(serve: &Serve) -> bool {
    let own = format!("/proc/{}", serve.process.id());
    let mut files = fs::read_dir(format!("{own}/fd")).unwrap().flatten();
    files.any(|file| {
        fs::read_link(file.path()).is_ok_and(|to| to.to_string_lossy().contains("nvidia"))
    }) || fs::read_to_string(format!("{own}/maps")).unwrap().contains("libnvidia-ml")
}

fn nvml_is_let_go_while_no_gpu_is_in_use(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--gpu-memory 1G");
    for _ in 0..2 {
        wait_until("it lets go", || !holds_the_driver(&serve));
        let mut puppet = job.cuda();
        assert_eq!((puppet.info(), job.figure("driver_bytes")), ([GIB - CONTEXT, GIB], CONTEXT));
        assert!(holds_the_driver(&serve));
    }
}

fn a_driver_that_comes_late_is_found_and_no_limit_is_lost(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    drop(serve);
    let serve = Serve::configured("", "driver_root = 'root'");
    assert_contains(&serve.status()["notes"].to_string(), "no libnvidia-ml.so.1 under root");
    assert_eq!(serve.tenant("job")["gpus"], json!([]));

    let libraries = std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).next();
    fs::create_dir_all("root/usr").unwrap();
    std::os::unix::fs::symlink(libraries.unwrap(), "root/usr/lib64").unwrap();
    wait_until("it has found the GPU", || serve.log().matches("serving").count() == 2);
    assert_eq!(job.cuda().info(), [GIB - CONTEXT, GIB]);
    assert_contains(&serve.scrape(), "memwarden_gpu_memory_limit_bytes{");
}

fn systemd_hears_that_it_is_ready_and_alive(_: &World) {
    let path = std::path::absolute("notify").unwrap();
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut command = std::process::Command::new("sh");
    command
        .args(["-c", "WATCHDOG_PID=$$ exec \"$0\" serve \"$@\""])
        .arg(memwarden("").get_program());
    command.env("NOTIFY_SOCKET", path).env("WATCHDOG_USEC", "300000");
    let _serve = Serve::start_from(command);
    for expected in ["READY=1", "WATCHDOG=1", "WATCHDOG=1"] {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(str::from_utf8(&message[..length]).unwrap().trim(), expected);
    }
}

fn the_log_is_json_on_request(world: &World) {
    fs::write("config.toml", "log_format = 'json'").unwrap();
    let serve = Serve::spawn(memwarden("serve --config config.toml"));
    wait_until("it serves", || serve.log().contains("serving"));
    let mut job = world.job("--name a\"b --gpu-memory 1G");
    assert_eq!(job.cuda().alloc(GIB), Err(2));
    let lines: Vec<Value> =
        serve.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let refusal =
        lines.iter().find(|line| line["message"].as_str().unwrap().starts_with("refused"));
    assert_eq!(refusal.unwrap()["tenant"], "a\"b");
}
