//! The Helm chart on a real API server, and the Events that its service account may write.

use std::process::Command;

use memwarden_tests::serve::Serve;
use memwarden_tests::{GIB, MIB, assert_contains, outcome, output, wait_until};
use serde_json::{Value, json};

use super::cluster::{self, create, get, helm, install, kubectl};
use super::containerd::{self, Pod};
use super::nri::{self, ONE_GIB};
use super::sandbox::{Sandbox, shell, write};
use crate::harness::{Case, World, case};
use crate::machine::{Need, checkout, fixture};

const EVERYTHING: &str = "podMonitor.enabled=true,rules.enabled=true,dashboards.enabled=true,\
    rules.labels.release=prometheus,driver.root=/run/nvidia/driver,metrics.hami=true,\
    enforcedNamespaces={pilot},exemptNamespaces={infra},replaceHami=true,runtimeClassName=nvidia";

pub fn cases() -> Vec<Case> {
    let on_server = |case| super::in_containers(case, "containerd").needs(Need::Program("openssl"));
    let cases = [
        case!(the_chart_passes_lint_and_names_a_bad_value).without_simulator(),
        on_server(case!(the_chart_installs_upgrades_and_uninstalls)),
        on_server(case!(a_refusal_and_a_kill_become_events_on_the_pod)).under(&["trace"]),
    ];
    cases.map(|case| case.needs(Need::Fixture("kubernetes"))).into()
}

fn the_chart_passes_lint_and_names_a_bad_value(_: &World) {
    let offline = |words, values| {
        let mut helm = helm(words, values);
        helm.env("PATH", fixture("kubernetes").join("bin")).env("KUBECONFIG", "/dev/null");
        helm
    };
    for values in ["", EVERYTHING, "uninstall=true"] {
        output(&mut offline("lint --strict", values));
    }
    for (values, cause) in [
        ("mode=enforcing", "'audit', 'enforce'"),
        ("exemptNamespace={a}", "exemptNamespace"),
        ("image.repository=", "deploy/Containerfile"),
        ("failClosed=true", "MutatingAdmissionPolicy"),
    ] {
        assert_contains(&outcome(&mut offline("template", values)).1, cause);
    }
    let version = env!("CARGO_PKG_VERSION");
    let chart =
        std::fs::read_to_string(checkout().join(cluster::CHART).join("Chart.yaml")).unwrap();
    assert_contains(&chart, &format!("appVersion: {version}\n"));
}

/// Stands in for one of the Prometheus Operator's, without its schema.
fn define(kind: &str) {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    create(
        "",
        &json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": format!("{plural}.monitoring.coreos.com")},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            },
        }),
    );
}

/// The mode in which `serve` starts from the config of a daemon set, and the nodes that it is for.
fn mode_of(daemon_set: &str) -> Value {
    let spec = get(&format!("-n memwarden ds {daemon_set}"))["spec"]["template"]["spec"].take();
    let file = spec["containers"][0]["args"][2].as_str().unwrap().rsplit('/').next().unwrap();
    write("/run/chart.toml", get("-n memwarden cm memwarden")["data"][file].as_str().unwrap());
    let status = Serve::start("--config /run/chart.toml").status();
    let nodes = &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"][0]["matchExpressions"][0];
    json!([status["mode"], nodes["operator"], nodes["values"][0]])
}

/// What a new pod is made to require of the runtime.
fn required_of(namespace: &str, annotations: &Value, limits: &Value) -> Value {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p", "namespace": namespace, "annotations": annotations},
        "spec": {"containers": [{"name": "c", "image": "i", "resources": {"limits": limits}}]},
    });
    create("--dry-run=server", &pod)["metadata"]["annotations"]["required-plugins.noderesource.dev/pod"].take()
}

fn the_chart_installs_upgrades_and_uninstalls(_: &World) {
    let mut sandbox = Sandbox::enter(&["kubernetes"]);
    cluster::start(&mut sandbox);
    for kind in ["PodMonitor", "PrometheusRule"] {
        define(kind);
    }
    assert_contains(&install(""), "is in audit mode");
    assert_eq!(mode_of("memwarden"), json!(["audit", "NotIn", "enforce"]));
    assert_eq!(mode_of("memwarden-labelled"), json!(["enforce", "In", "enforce"]));
    let rules = get("clusterrole memwarden")["rules"].take();
    assert_eq!(rules, json!([{"apiGroups": [""], "resources": ["events"], "verbs": ["create"]}]));

    install(&format!("{EVERYTHING},mode=enforce,failClosed=true"));
    assert_eq!(mode_of("memwarden"), json!(["enforce", "NotIn", "audit"]));
    let dashboards = get("-n memwarden cm memwarden-dashboards")["data"].take();
    for name in ["cluster.json", "node.json", "pod.json"] {
        let shipped = std::fs::read_to_string(checkout().join("dashboards").join(name)).unwrap();
        assert_eq!(dashboards[format!("memwarden-{name}")], shipped);
    }
    let alerts = get("-n memwarden prometheusrule -l release=prometheus")["items"][0].take();
    assert!(alerts["spec"]["groups"][0]["rules"][0]["expr"].is_string(), "{alerts}");
    let selector =
        get("-n memwarden podmonitor memwarden")["spec"]["selector"]["matchLabels"].take();
    let labels = get("-n memwarden ds memwarden")["spec"]["template"]["metadata"]["labels"].take();
    assert!(selector.as_object().unwrap().iter().all(|(name, value)| labels[name] == *value));

    let (limited, none) = (json!({"memwarden.io/gpu-memory": "1Gi"}), Value::Null);
    wait_until("the policy holds", || required_of("default", &limited, &none) == "[memwarden]");
    assert_eq!(required_of("default", &none, &json!({"nvidia.com/gpumem": 1024})), "[memwarden]");
    for (theirs, both) in [("[a]", "[a, memwarden]"), ("- a\n", "- a\n- memwarden")] {
        let annotations =
            json!({"gpu-fraction": "0.5", "required-plugins.noderesource.dev": theirs});
        assert_eq!(required_of("default", &annotations, &none), both);
    }
    output(&mut kubectl("create namespace infra"));
    assert_eq!(
        [required_of("infra", &limited, &none), required_of("default", &none, &none)],
        [(); 2].map(|()| Value::Null)
    );

    install("uninstall=true,mode=enforce,failClosed=true");
    let pod = get("-n memwarden ds memwarden")["spec"]["template"]["spec"].take();
    assert_eq!(pod["initContainers"][0]["command"][1], "uninstall");
    assert_eq!(get("mutatingadmissionpolicies")["items"], json!([]));
    output(Command::new("helm").args([
        "uninstall",
        "memwarden",
        "-n",
        "memwarden",
        "--kubeconfig",
        "/run/api/config",
    ]));
    assert_eq!(get("-A ds,clusterrole,cm -l app.kubernetes.io/name=memwarden")["items"], json!([]));
}

fn a_refusal_and_a_kill_become_events_on_the_pod(world: &World) {
    let mut sandbox = Sandbox::enter(&["containerd", "kubernetes"]);
    cluster::start(&mut sandbox);
    containerd::start(&mut sandbox);
    install("");
    write("/run/account/token", "not the account's");
    shell(&format!("cp {} /run/account/ca.crt", cluster::AUTHORITY));
    // SAFETY: no other thread exists.
    unsafe {
        std::env::set_var("KUBERNETES_SERVICE_HOST", "127.0.0.1");
        std::env::set_var("KUBERNETES_SERVICE_PORT", cluster::PORT);
    }
    let monitor =
        nri::serve(world, "enforce", "kubernetes_events = true\nservice_account = '/run/account'");
    let notes = || monitor.status()["notes"].to_string();
    Pod::run("default/early", ONE_GIB).cuda("").puppet.fill(GIB);
    wait_until("status names the trouble", || {
        notes().contains("Events are written: the API server says 401")
    });

    write("/run/account/token", &output(&mut kubectl("create token memwarden -n memwarden")));
    let uid = create(
        "",
        &json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "job"},
            "spec": {"containers": [{"name": "main", "image": "i"}]},
        }),
    )["metadata"]["uid"]
        .take();
    let pod = Pod::run(&format!("default/job/{}", uid.as_str().unwrap()), ONE_GIB);
    let mut container = pod.cuda("");
    for _ in 0..100 {
        assert!(container.puppet.alloc(GIB).is_err());
    }
    let mut raw = memwarden_tests::raw::Raw::new(container.puppet);
    assert!(raw.alloc(1400 * MIB).is_err());
    let describe = || output(&mut kubectl("describe pod job"));
    wait_until("the kill shows", || describe().contains("GPUMemoryKilled"));
    let events = get("events")["items"].take();
    let mut reasons: Vec<_> =
        events.as_array().unwrap().iter().map(|event| event["reason"].as_str().unwrap()).collect();
    reasons.sort_unstable();
    assert_eq!(reasons, ["GPUMemoryKilled", "GPUMemoryRefused"]);
    assert_contains(&describe(), "1 GiB");
    assert!(!notes().contains("Events"), "{}", notes());
}
