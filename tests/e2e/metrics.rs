//! `/metrics`, with Prometheus's own programs as the judges.

use std::fmt::Write;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use memwarden_tests::group::Group;
use memwarden_tests::job::Job;
use memwarden_tests::serve::{Serve, get};
use memwarden_tests::{
    CONTEXT, GIB, MIB, assert_contains, memwarden, output, simulator, wait_until,
};
use serde_json::{Value, json};

use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    let with_cgroups = |case: Case| case.needs(Need::Root).needs(Need::Gate("trace"));
    vec![
        case!(promtool_accepts_a_scrape_with_a_hostile_name).needs(Need::Program("promtool")),
        case!(prometheus_scrapes_a_tenant).needs(Need::Program("prometheus")),
        with_cgroups(case!(odd_pod_names_come_back_from_prometheus_as_they_were))
            .needs(Need::Program("prometheus")),
        with_cgroups(case!(hamis_names_come_and_go_with_the_config))
            .simulating("--gpu 8G --gpu 8G"),
        case!(run_serves_its_own_tenant_and_omits_the_unknown),
    ]
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

/// It is killed when dropped.
pub struct Prometheus {
    process: Child,
    address: String,
}

impl Prometheus {
    /// Returns after its first scrape.
    pub fn scraping(target: &str, rules: &[PathBuf]) -> Self {
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": rules,
            "scrape_configs": [{"job_name": "node", "static_configs": [{"targets": [target]}]}],
        });
        std::fs::write("prometheus.yml", config.to_string()).unwrap();
        let (mut command, address) = (Command::new("prometheus"), free_address());
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address={address}")).stderr(Stdio::null());
        let this = Self { process: command.spawn().unwrap(), address };
        wait_until("Prometheus is ready", || {
            let status = |mut stream: TcpStream| {
                std::io::Write::write_all(&mut stream, b"GET /-/ready HTTP/1.0\r\n\r\n")?;
                std::io::read_to_string(stream)
            };
            TcpStream::connect(&this.address)
                .and_then(status)
                .is_ok_and(|text| text.contains("200 OK"))
        });
        this.wait_for("up == 1");
        this
    }

    /// A scrape that times out on a busy machine empties every answer until the next one.
    pub fn wait_for(&self, expression: &str) -> Vec<Value> {
        let mut found = Vec::new();
        wait_until(&format!("Prometheus has an answer to {expression}"), || {
            found = self.query(expression);
            !found.is_empty()
        });
        found
    }

    fn query(&self, expression: &str) -> Vec<Value> {
        let mut path = String::from("/api/v1/query?query=");
        expression.bytes().for_each(|byte| write!(path, "%{byte:02x}").unwrap());
        let answer: Value = serde_json::from_str(&get(&self.address, &path)).unwrap();
        answer["data"]["result"].as_array().unwrap().clone()
    }

    /// The value of the one series.
    fn figure(&self, expression: &str) -> u64 {
        let found = self.wait_for(expression);
        assert_eq!(found.len(), 1, "{found:?}");
        found[0]["value"][1].as_str().unwrap().parse().unwrap()
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn promtool_accepts_a_scrape_with_a_hostile_name(world: &World) {
    let serve = world.serve();
    let mut run = memwarden("run --gpu-memory 1G --name");
    run.arg("a\"b\\c\nd\u{1b}[2J");
    let mut job = Job::start_from(run);
    let _puppet = job.cuda();
    std::fs::write("scrape", serve.scrape()).unwrap();
    output(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open("scrape").unwrap()),
    );
    assert_contains(&serve.scrape(), r#"memwarden_gpu_memory_used_bytes{tenant="a\"b\\c\nd"#);
    assert!(!(output(&mut memwarden("status")) + &serve.log()).contains('\u{1b}'));
    assert_eq!(get(&serve.address, "/healthz"), "ok\n");
}

fn prometheus_scrapes_a_tenant(world: &World) {
    let serve = world.serve();
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    puppet.fill(100 * MIB);
    let prometheus = Prometheus::scraping(&serve.address, &[]);
    let labels = format!("{{tenant='job', gpu='0', gpu_uuid={}, pod=''}}", simulator(0)["uuid"]);
    for (name, value) in [
        ("gpu_memory_used_bytes", 800 * MIB + CONTEXT),
        ("gpu_memory_limit_bytes", GIB),
        ("refusals_total", 1),
        ("breaches_total", 0),
    ] {
        assert_eq!(prometheus.figure(&format!("memwarden_{name}{labels}")), value, "{name}");
    }
    let reported = "memwarden_gpu_memory_witness_bytes{witness='reported'}";
    assert_eq!(prometheus.figure(reported), 800 * MIB);
    let refuses = serve.status()["gate"] != "trace" && serve.status()["gate"] != "poll";
    assert_eq!(prometheus.figure("memwarden_gate_refuses"), u64::from(refuses));
    assert!((MIB..GIB).contains(&prometheus.figure("process_resident_memory_bytes")));
    assert!(prometheus.figure("ceil(abs(time() - process_start_time_seconds))") < 900);
}

fn odd_pod_names_come_back_from_prometheus_as_they_were(_: &World) {
    let serve = Serve::configured("", "[metrics]\nhami = true\nhami_legacy = true");
    let name = ["a\"} 1\nup{b=\"", "back\\n\\", "模型 {{x}} \u{1b}[2J\t"];
    let (group, outside) = (Group::make("pod"), Group::make("odd \"name\" \\x2d"));
    let _first = group.rogue();
    group.bind(name, &[Some(GIB)], &json!({}));
    let _puppets = [group.cuda(), outside.cuda(), outside.cuda()];
    let prometheus = Prometheus::scraping(&serve.address, &[]);
    for (metric, labels) in [
        ("memwarden_gpu_memory_used_bytes", ["namespace", "pod", "container"]),
        ("hami_vgpu_memory_used_bytes", ["namespace", "pod", "container"]),
        ("vGPU_device_memory_usage_in_bytes", ["podnamespace", "podname", "ctrname"]),
    ] {
        assert_eq!(prometheus.figure(metric), CONTEXT);
        let found = prometheus.wait_for(metric);
        assert_eq!(labels.map(|label| &found[0]["metric"][label]), name);
    }
    let others = "memwarden_cgroup_gpu_memory_used_bytes";
    assert_eq!(prometheus.wait_for(others)[0]["metric"]["cgroup"], outside.path);
    assert_eq!(
        [others, "memwarden_card_memory_unowned_bytes"].map(|name| prometheus.figure(name)),
        [2 * CONTEXT; 2]
    );
}

fn hamis_names_come_and_go_with_the_config(_: &World) {
    let (serve, group) = (Serve::configured("", ""), Group::make("pod"));
    let mut puppet = group.puppet();
    group.bind(["shop", "web", "model"], &[None, Some(GIB)], &json!({}));
    assert_eq!(puppet.start_cuda(1), 0);
    assert!(!serve.scrape().contains("vGPU"));

    serve.reload("[metrics]\nhami = true");
    let (scrape, uuid) = (serve.scrape(), &simulator(1)["uuid"]);
    // The node's second GPU is the container's first.
    let labels = format!(
        r#"{{namespace="shop",pod="web",container="model",vdevice_index="0",device_uuid={uuid},zone="vGPU"}}"#
    );
    assert_contains(&scrape, &format!("\nhami_vgpu_memory_limit_bytes{labels} {GIB}\n"));
    assert_contains(&scrape, &format!("\nhami_vgpu_memory_used_bytes{labels} {CONTEXT}\n"));
    let card =
        format!(r#"device_uuid={uuid},device_type="NVIDIA-NVIDIA Simulated GPU",zone="vGPU"}}"#);
    assert_contains(&scrape, &format!("device_index=\"1\",{card} {CONTEXT}\n"));
    assert!(!scrape.contains("vdevice_index=\"1\"") && !scrape.contains("HostGPU"), "{scrape}");

    assert_contains(&serve.reload("[metrics]\nhammi = true"), "hammi");
    serve.reload("[metrics]\nhami_legacy = true");
    let scrape = serve.scrape();
    assert!(
        scrape.contains("\nHostGPUMemoryUsage{nodeid=") && !scrape.contains("hami_"),
        "{scrape}"
    );
}

fn run_serves_its_own_tenant_and_omits_the_unknown(_: &World) {
    let address = free_address();
    let mut job = Job::start(&format!("--gate poll --gpu-memory 1G --listen {address}"));
    let _puppet = job.cuda();
    let scrape = get(&address, "/metrics");
    assert_contains(&scrape, &format!("witness=\"driver\"}} {CONTEXT}\n"));
    assert!(!scrape.contains("witness=\"observed\""), "{scrape}");
}
