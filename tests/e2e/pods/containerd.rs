//! A real containerd, and the CRI calls that a kubelet would make of it.

use std::process::Command;

use memwarden_tests::output;
use memwarden_tests::puppet::{Puppet, Stage};
use serde_json::{Value, json};

use super::image;
use super::sandbox::{Sandbox, shell, wait_long, write};

pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub const NRI_SOCKET: &str = "/run/nri/nri.sock";
pub const PLAIN_IMAGE: &str = "localhost/plain:1";
pub const OPTIONS: &str = "--config /run/containerd.toml";

/// What its log says when it serves, and when it has taken a plugin on.
pub const BOOTED: &str = "successfully booted";
pub const JOINED: &str = "connected and synchronized";

/// The plugin's time is longer than the default, so that a loaded machine does not fail open.
const CONFIG: &str = r#"
version = 3
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.nri.v1.nri"]
plugin_path = "/run/none"
plugin_registration_timeout = "60s"
plugin_request_timeout = "60s"
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "localhost/plain:1"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
cni = { conf_dir = "/run/cni", bin_dirs = ["/run/cni"] }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.BinaryName = "/var/lib/runc" }
"#;

/// The tests' cgroups may have no CPU controller, and no toolkit is there to allow the GPUs' nodes.
const RUNC: &str = r#"#!/bin/sh
for word; do
    if [ "$last" = --bundle ]; then
        sed -i 's/"cpu":{"shares":2}/"cpu":{}/; s/{"allow":false,"access":"rwm"}/&,{"allow":true,"type":"c","access":"rw"}/' "$word/config.json"
    fi
    last=$word
done
exec runc "$@"
"#;

/// Starts it, with [`PLAIN_IMAGE`].
pub fn start(sandbox: &mut Sandbox) {
    write("/run/containerd.toml", CONFIG);
    write("/var/lib/runc", RUNC);
    shell("chmod +x /var/lib/runc");
    sandbox.start("containerd", OPTIONS);
    image::make_root();
    wait_for_log(BOOTED, 1);
    import(PLAIN_IMAGE, &["PATH=/bin"]);
}

/// How often its log says that.
pub fn count(words: &str) -> usize {
    std::fs::read_to_string("/var/log/containerd").unwrap().matches(words).count()
}

#[track_caller]
pub fn wait_for_log(words: &str, times: usize) {
    wait_long(&format!("containerd has said {words:?}"), || count(words) >= times);
}

pub fn import(name: &str, variables: &[&str]) {
    let archive = image::pack(name, variables);
    output(Command::new("ctr").args(["-n", "k8s.io", "images", "import", "--local", &archive]));
    // CRI learns of it a moment later, and then marks it.
    wait_for_log(&format!(r#"ImageUpdate event name:\"{name}"#), 1);
}

fn call(method: &str, request: &Value) -> Result<Value, String> {
    let folder = crate::machine::checkout().join("tests/e2e/pods");
    let mut grpcurl = Command::new("grpcurl");
    grpcurl
        .args(["-plaintext", "-emit-defaults", "-proto", "cri.proto", "-import-path"])
        .arg(folder);
    grpcurl.args(["-d", &request.to_string(), &format!("unix://{SOCKET}")]);
    let reply = grpcurl.arg(format!("runtime.v1.RuntimeService/{method}")).output().unwrap();
    serde_json::from_slice(&reply.stdout).map_err(|_| String::from_utf8_lossy(&reply.stderr).into())
}

pub struct Pod {
    id: Value,
    config: Value,
}

/// One whose first process is a puppet.
pub struct Container {
    pub puppet: Puppet,
    id: Value,
    _stage: Stage,
}

impl Pod {
    /// `name` is `NAMESPACE/NAME[/UID]`, and `annotations` are `NAME=value`, split at spaces.
    pub fn run(name: &str, annotations: &str) -> Self {
        let (namespace, name) = name.split_once('/').unwrap();
        let (name, uid) = name.split_once('/').unwrap_or((name, "some-uid"));
        let annotations: Value =
            annotations.split_whitespace().filter_map(|it| it.split_once('=')).collect();
        let config = json!({
            "metadata": {"name": name, "namespace": namespace, "uid": uid},
            "annotations": annotations,
            // The node's network, and a pid namespace for each container.
            "linux": {"cgroup_parent": format!("/kubepods/{name}"), "security": {"namespaces": {"network": 2, "pid": 1}}},
        });
        Self { id: call("RunPodSandbox", &json!({"pod": config})).unwrap()["id"].take(), config }
    }

    /// The container `main`, with the GPUs and a context. `words` are as for [`Self::try_start`].
    #[track_caller]
    pub fn cuda(&self, words: &str) -> Container {
        let mut container = self.try_start("main", &format!("gpus {words}")).unwrap();
        assert_eq!(container.puppet.start_cuda(0), 0);
        container
    }

    /// Each word is a `VARIABLE=value`, a read-only mount as `source:destination`, `gpus`, `env-i`,
    /// `nobody`, `read-only`, or an image's name. An error is the message that the caller gets.
    pub fn try_start(&self, name: &str, words: &str) -> Result<Container, String> {
        let stage = Stage::default();
        let mut mounts = vec![json!({"source": stage.address(), "destination": "/stage"})];
        let (mut environment, mut command) = (Vec::new(), vec!["/bin/puppet", "/stage"]);
        let (mut image, mut security) =
            (PLAIN_IMAGE, json!({"namespaces": {"network": 2, "pid": 1}}));
        for word in words.split_whitespace() {
            match (word, word.split_once('='), word.split_once(":/")) {
                ("gpus", ..) => mounts.extend(image::gpu_mounts().iter().map(
                    |(source, destination)| json!({"source": source, "destination": destination}),
                )),
                ("env-i", ..) => drop(command.splice(..0, ["/bin/env", "-i"])),
                ("nobody", ..) => security["user"] = json!({"value": 65534}),
                ("read-only", ..) => security["read_only"] = true.into(),
                (_, Some((name, value)), _) => {
                    environment.push(json!({"name": name, "value": value}));
                }
                (_, _, Some((source, rest))) => {
                    mounts.push(json!({"source": source, "destination": format!("/{rest}"), "read_only": true}));
                }
                _ => image = word,
            }
        }
        let container = json!({
            "metadata": {"name": name},
            "image": {"name": image},
            "command": command,
            "environment": environment,
            "mounts": mounts,
            "linux": {"security": security},
        });
        let request = json!({"pod_id": self.id, "container": container, "pod": self.config});
        let id = call("CreateContainer", &request)?["id"].take();
        call("StartContainer", &json!({"id": id}))?;
        Ok(Container { puppet: stage.accept(), id, _stage: stage })
    }
}

impl Container {
    /// Whether a shell's line succeeds in it, as `kubectl exec` would run it.
    pub fn succeeds(&self, line: &str) -> bool {
        let reply =
            call("ExecSync", &json!({"id": self.id, "command": ["/bin/sh", "-c", line]})).unwrap();
        reply["exitCode"] == 0
    }

    pub fn remove(self) {
        call("RemoveContainer", &json!({"id": self.id})).unwrap();
    }
}
