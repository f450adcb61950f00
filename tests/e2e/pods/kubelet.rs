//! The chart's own pod and two limited ones, as static pods of a real kubelet.
//!
//! A kubelet changes the kernel's settings, so this runs only in a guest.

use std::fs;

use memwarden_tests::puppet::Stage;
use memwarden_tests::raw::Raw;
use memwarden_tests::{CONTEXT, GIB, MIB, assert_contains, memwarden, output, program, wait_until};
use serde_json::{Value, json};

use super::cluster::{CHART, helm_on};
use super::containerd::{self, JOINED, PLAIN_IMAGE, SOCKET, wait_for_log};
use super::image::{self, LISTED, maps};
use super::sandbox::{Sandbox, shell, wait_long, write};
use crate::harness::{Case, World, case};
use crate::machine::{Need, checkout};

const KUBELET: &str = "
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
staticPodPath: /run/pods
fileCheckFrequency: 2s
enableServer: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
resolvConf: ''
evictionHard: {memory.available: 1Mi}
";

pub fn cases() -> Vec<Case> {
    let case = case!(the_charts_pod_limits_two_pods_and_is_replaced_under_them).only_in_guest();
    vec![case.needs(Need::Fixture("containerd")).needs(Need::Fixture("kubernetes"))]
}

/// Hands the kubelet a pod, whose every container gets the GPUs and `more` mounts.
fn place(name: &str, annotations: &Value, mut spec: Value, more: (&std::path::Path, &str)) {
    let mounts = image::gpu_mounts().into_iter().chain([(more.0.into(), more.1.into())]);
    let push = |list: &mut Value, item| list.as_array_mut().unwrap().push(item);
    for (index, (source, destination)) in mounts.enumerate() {
        let name = format!("test-{index}");
        push(&mut spec["volumes"], json!({"name": name, "hostPath": {"path": source}}));
        let first = if spec["initContainers"].is_null() { "containers" } else { "initContainers" };
        push(&mut spec[first][0]["volumeMounts"], json!({"name": name, "mountPath": destination}));
    }
    spec["hostNetwork"] = true.into();
    let metadata = json!({"name": name, "namespace": "test", "annotations": annotations});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec});
    write("/run/pod.json", &pod.to_string());
    fs::rename("/run/pod.json", format!("/run/pods/{name}.json")).unwrap();
}

/// One more template, so that one run of helm gives all that is needed, as JSON.
const RENDER: &str = r#"
{{- $render := dict }}
{{- range $name := list "config" "daemonset" "uninstall" }}
{{- $_ := set $.Values "uninstall" (eq $name "uninstall") }}
{{- $file := printf "%s/%s.yaml" $.Template.BasePath (replace "uninstall" "daemonset" $name) }}
{{- $_ := set $render $name (include $file $ | fromYaml) }}
{{- end }}
{{- $_ := set $.Values "uninstall" false }}
{{ toJson $render }}
"#;

/// The chart's pod, and the one that uninstalls. A static pod can have no config map and no service
/// account, so a folder stands in for the one, and the other goes.
fn charts_pods() -> [Value; 2] {
    shell(&format!("cp -rL '{}' /run/chart", checkout().join(CHART).display()));
    write("/run/chart/templates/render.yaml", RENDER);
    let words = "template --show-only templates/render.yaml memwarden";
    let text =
        output(&mut helm_on("/run/chart".as_ref(), words, "mode=enforce,kubernetesEvents=false"));
    let mut all: Value = serde_json::from_str(&text[text.find('{').unwrap()..]).unwrap();
    write("/run/config/enforce.toml", all["config"]["data"]["enforce.toml"].as_str().unwrap());
    ["daemonset", "uninstall"].map(|name| {
        let mut spec = all[name]["spec"]["template"]["spec"].take();
        spec["volumes"][0] = json!({"name": "config", "hostPath": {"path": "/run/config"}});
        spec["serviceAccountName"].take();
        spec["priorityClassName"].take();
        spec
    })
}

fn deploy(spec: &Value) {
    place("memwarden", &Value::Null, spec.clone(), (&program("memwarden"), "/bin/memwarden"));
}

/// The puppet calls in at `stage`.
fn workload(name: &str, limit: &str, stage: &Stage) {
    let spec = json!({"volumes": [], "restartPolicy": "Never", "containers": [{
        "name": "main",
        "image": PLAIN_IMAGE,
        "command": ["/bin/env", "-i", "/bin/puppet", "/stage"],
        "securityContext": {"runAsUser": 65534, "readOnlyRootFilesystem": true},
        "volumeMounts": [],
    }]});
    place(name, &json!({"memwarden.io/gpu-memory": limit}), spec, (&stage.address(), "/stage"));
}

fn the_charts_pod_limits_two_pods_and_is_replaced_under_them(_: &World) {
    let mut node = Sandbox::in_guest(&["containerd", "kubernetes"]);
    shell("mount -t bpf bpf /sys/fs/bpf; mount --make-rshared /; mkdir /run/pods");
    // The chart's probes need an address other than loopback's. The guest has no network.
    shell("busybox ip address add 192.0.2.1/32 dev lo");
    // SAFETY: no other thread exists.
    unsafe { std::env::remove_var("MEMWARDEN_RUN_DIR") };
    write(format!("{}/etc/ld.so.preload", image::ROOT), LISTED);
    containerd::start(&mut node);
    write("/run/kubelet.yaml", &format!("{KUBELET}containerRuntimeEndpoint: unix://{SOCKET}"));
    node.start(
        "kubelet",
        "--config /run/kubelet.yaml --hostname-override node --node-ip 192.0.2.1",
    );
    let [monitor, uninstaller] = charts_pods();
    deploy(&monitor);
    wait_for_log(JOINED, 1);

    let stages = [("small", "256Mi"), ("large", "512Mi")].map(|(name, limit)| {
        let stage = Stage::default();
        workload(name, limit, &stage);
        stage
    });
    // It says so twice for each of the three containers.
    wait_for_log("StartContainer for", 6);
    let [mut small, mut large] = stages.each_ref().map(Stage::accept);
    assert_eq!([small.start_cuda(0), large.start_cuda(0)], [0, 0]);
    assert!(maps(small.pid, LISTED), "the image's own preload is kept");
    let buffer = large.alloc(128 * MIB).unwrap();
    assert_eq!(
        [&mut small, &mut large].map(|puppet| puppet.fill(16 * MIB) + puppet.fill(2 * MIB)),
        [256 * MIB - CONTEXT, 384 * MIB - CONTEXT]
    );
    let check = || {
        let status = memwarden_tests::json(&mut memwarden("status --json"));
        assert_eq!(status["gate"], "lsm", "{status}");
        let tenants = status["tenants"].as_array().unwrap().iter();
        let found: Vec<_> = tenants
            .map(|it| {
                json!([it["name"], it["gpus"][0]["used_bytes"], it["processes"][0]["preloaded"]])
            })
            .collect();
        let expected = [("small", 256 * MIB), ("large", 512 * MIB)]
            .map(|(name, bytes)| json!([format!("test/{name}-node/main"), bytes, true]));
        assert!(found.len() == 2 && expected.iter().all(|it| found.contains(it)), "{status}");
        let scrape = memwarden_tests::serve::get("127.0.0.1:9747", "/metrics");
        assert_contains(&scrape, "pod=\"small-node\"");
    };
    check();

    fs::remove_file("/run/pods/memwarden.json").unwrap();
    wait_for_log(r#"90-memwarden\" closed"#, 1);
    let mut raw = Raw::new(small);
    assert!(raw.alloc(GIB).is_err(), "the gate outlives the pod");
    deploy(&monitor);
    wait_for_log(JOINED, 2);
    check();
    large.free(buffer);
    assert_eq!(large.fill(16 * MIB), 128 * MIB);

    deploy(&uninstaller);
    wait_long("the node is clean", || !std::path::Path::new("/run/memwarden/state.json").exists());
    raw.alloc(GIB).unwrap();
    wait_until("the preload is free", || large.alloc(GIB).is_ok());
}
