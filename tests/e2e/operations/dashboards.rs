//! The dashboards and the alerts, against a real Prometheus that scrapes a real monitor.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use memwarden_tests::group::Group;
use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::Raw;
use memwarden_tests::{GIB, MIB, output};
use serde_json::{Value, json};

use crate::harness::{Case, World, case};
use crate::machine::{Need, checkout};
use crate::metrics::Prometheus;

pub fn cases() -> Vec<Case> {
    vec![
        case!(promtool_passes_the_tests_of_the_alerts)
            .without_simulator()
            .needs(Need::Program("promtool")),
        case!(every_panel_has_an_answer_and_the_alerts_fire)
            .under(&["trace"])
            .needs(Need::Root)
            .needs(Need::Program("prometheus")),
    ]
}

fn path(name: &str) -> PathBuf {
    checkout().join("dashboards").join(name)
}

fn promtool_passes_the_tests_of_the_alerts(_: &World) {
    output(Command::new("promtool").args(["test", "rules"]).arg(path("alerts.test.yml")));
    let [rules, tests] =
        ["alerts.yml", "alerts.test.yml"].map(|name| fs::read_to_string(path(name)).unwrap());
    let alerts: Vec<_> = rules.lines().filter_map(|line| line.split_once("- alert: ")).collect();
    assert_eq!(alerts.len(), 6);
    for (_, name) in alerts {
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name} has no test");
    }
}

fn metric_names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("memwarden_")).collect()
}

fn every_panel_has_an_answer_and_the_alerts_fire(world: &World) {
    let serve = world.serve();
    let (web, batch) = (Group::make("web"), Group::make("batch"));
    let _first = [web.rogue(), batch.rogue()];
    web.bind(["shop", "web", "model"], &[Some(GIB)], &json!({}));
    let audit = json!({"mode": "audit", "wants_compute_limit": true});
    batch.bind(["lab", "batch", "main"], &[Some(GIB)], &audit);

    let mut refused = web.cuda();
    refused.fill(100 * MIB);
    let (mut audited, mut killed) = (Raw::new(batch.rogue()), Raw::new(web.rogue()));
    audited.alloc(2 * GIB).unwrap();
    let _ = killed.alloc(2 * GIB);
    killed.puppet.wait_for_death();
    let mut stranger = Puppet::spawn(|command| command);
    assert_eq!(stranger.start_cuda(0), 0);
    // An enforced pod has nothing to show for the panels on audit, nor an audited one for the rest.
    let pods = [["shop", "web"], ["lab", "batch"]];

    let prometheus = Prometheus::scraping(&serve.address, &[path("alerts.yml")]);
    for alert in ["MemwardenRefused", "MemwardenBreached"] {
        let firing =
            prometheus.wait_for(&format!("ALERTS{{alertname='{alert}', alertstate='firing'}}"));
        assert!(firing.len() == 1 && firing[0]["metric"]["pod"] == "web", "{firing:?}");
    }

    // It fails on an answer that stays empty.
    let ask = |query: &str| {
        let query = (query.replace("$node", &serve.address))
            .replace("$__rate_interval", "1m")
            .replace("$__range", "1h");
        let each = pods.map(|[space, pod]| query.replace("$namespace", space).replace("$pod", pod));
        prometheus.wait_for(&format!("({}) or ({})", each[0], each[1]))
    };
    let mut asked = 0;
    for name in ["cluster.json", "node.json", "pod.json"] {
        let dashboard: Value = serde_json::from_slice(&fs::read(path(name)).unwrap()).unwrap();
        for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
            let inner = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
            let (query, label) = inner.trim_end_matches(')').rsplit_once(", ").unwrap();
            assert!(ask(query).iter().any(|one| one["metric"][label].is_string()), "{variable}");
        }
        for panel in dashboard["panels"].as_array().unwrap() {
            for target in panel["targets"].as_array().unwrap() {
                let answer = ask(target["expr"].as_str().unwrap());
                let legend = target["legendFormat"].as_str().unwrap_or_default();
                for (label, _) in legend.split("{{").filter_map(|part| part.split_once("}}")) {
                    assert!(answer[0]["metric"][label].is_string(), "no {label} in {target}");
                }
                asked += 1;
            }
        }
    }
    assert!(asked > 40, "{asked}");

    let (scrape, rules) = (serve.scrape(), fs::read_to_string(path("alerts.yml")).unwrap());
    let manual = fs::read_to_string(checkout().join("docs/metrics.md")).unwrap();
    let served = metric_names(&scrape);
    assert_eq!(&metric_names(&rules) - &served, BTreeSet::new(), "alerts on these never fire");
    assert_eq!(&served - &metric_names(&manual), BTreeSet::new(), "docs/metrics.md lacks these");
}
