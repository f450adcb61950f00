//! `/metrics`, with Prometheus's own programs as the judges.

use std::net::TcpListener;
use std::process::{Command, Stdio};

use memwarden_tests::job::Job;
use memwarden_tests::serve::get;
use memwarden_tests::{
    CONTEXT, GIB, MIB, assert_contains, memwarden, output, simulator, wait_until,
};

use crate::harness::{Case, World, case};
use crate::machine::Need;

pub fn cases() -> Vec<Case> {
    vec![
        case!(promtool_accepts_a_scrape_with_a_hostile_name).needs(Need::Program("promtool")),
        case!(prometheus_scrapes_a_tenant)
            .needs(Need::Program("prometheus"))
            .needs(Need::Program("promtool")),
        case!(run_serves_its_own_tenant_and_omits_the_unknown),
    ]
}

fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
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
    let (serve, address) = (world.serve(), free_address());
    let mut job = world.job("--name job --gpu-memory 1G");
    let mut puppet = job.cuda();
    puppet.fill(100 * MIB);
    let targets = format!("static_configs: [{{targets: ['{}']}}]", serve.address);
    std::fs::write(
        "config.yml",
        format!("scrape_configs: [{{job_name: node, scrape_interval: 1s, {targets}}}]"),
    )
    .unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=config.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]);
    let mut prometheus = prometheus.stderr(Stdio::null()).spawn().unwrap();
    let query = |expression: &str| {
        let result = Command::new("promtool")
            .args(["query", "instant", &format!("http://{address}"), expression])
            .output();
        String::from_utf8(result.unwrap().stdout).unwrap()
    };
    wait_until("Prometheus has scraped", || query("up == 1").contains("=>"));
    let labels = format!("{{tenant='job', gpu='0', gpu_uuid={}}}", simulator(0)["uuid"]);
    for (name, value) in [
        ("gpu_memory_used_bytes", 800 * MIB + CONTEXT),
        ("gpu_memory_limit_bytes", GIB),
        ("refusals_total", 1),
        ("breaches_total", 0),
    ] {
        assert_contains(&query(&format!("memwarden_{name}{labels}")), &format!("=> {value} @"));
    }
    assert_contains(
        &query("memwarden_gpu_memory_witness_bytes{witness='reported'}"),
        &format!("=> {} @", 800 * MIB),
    );
    prometheus.kill().unwrap();
    prometheus.wait().unwrap();
}

fn run_serves_its_own_tenant_and_omits_the_unknown(_: &World) {
    let address = free_address();
    let mut job = Job::start(&format!("--gate poll --gpu-memory 1G --listen {address}"));
    let _puppet = job.cuda();
    let scrape = get(&address, "/metrics");
    assert_contains(&scrape, &format!("witness=\"driver\"}} {CONTEXT}\n"));
    assert!(!scrape.contains("witness=\"observed\""), "{scrape}");
}
