//! A real API server with its etcd, on the sandbox's own loopback, and helm.

use std::path::Path;
use std::process::Command;

use memwarden_tests::{outcome, output};
use serde_json::{Value, json};

use super::sandbox::{Sandbox, shell, wait_long, write};
use crate::machine::checkout;

pub const CHART: &str = "deploy/helm/memwarden";
pub const AUTHORITY: &str = "/run/api/apiserver.crt";
pub const PORT: &str = "6443";

pub fn start(sandbox: &mut Sandbox) {
    write("/run/api/tokens", "secret,admin,1,system:masters\n");
    shell("openssl ecparam -name prime256v1 -genkey -noout -out /run/api/key");
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": {"server": format!("https://127.0.0.1:{PORT}"), "certificate-authority": AUTHORITY}}],
        "users": [{"name": "u", "user": {"token": "secret"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    });
    write("/run/api/config", &config.to_string());
    sandbox.start(
        "etcd",
        "--data-dir /var/lib/etcd --listen-client-urls http://127.0.0.1:2379 \
        --advertise-client-urls http://127.0.0.1:2379 --listen-peer-urls http://127.0.0.1:2380",
    );
    sandbox.start(
        "kube-apiserver",
        "--etcd-servers http://127.0.0.1:2379 --cert-dir /run/api \
        --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none \
        --token-auth-file /run/api/tokens --authorization-mode RBAC --allow-privileged \
        --service-account-key-file /run/api/key --service-account-signing-key-file /run/api/key \
        --service-account-issuer test --disable-admission-plugins ServiceAccount \
        --feature-gates MutatingAdmissionPolicy=true \
        --runtime-config admissionregistration.k8s.io/v1beta1=true",
    );
    wait_long("the API server is ready", || outcome(&mut kubectl("get --raw /readyz")).0 == 0);
}

pub fn kubectl(words: &str) -> Command {
    let mut kubectl = Command::new("kubectl");
    kubectl.env("KUBECONFIG", "/run/api/config").args(words.split_whitespace());
    kubectl
}

pub fn get(words: &str) -> Value {
    memwarden_tests::json(&mut kubectl(&format!("get -o json {words}")))
}

/// Returns the object as the server has stored it.
pub fn create(options: &str, object: &Value) -> Value {
    write("/run/object.json", &object.to_string());
    memwarden_tests::json(&mut kubectl(&format!("create -o json -f /run/object.json {options}")))
}

/// `words` go before the chart's folder. The image is the one that the tests make.
pub fn helm(words: &str, values: &str) -> Command {
    helm_on(&checkout().join(CHART), words, values)
}

pub fn helm_on(chart: &Path, words: &str, values: &str) -> Command {
    let mut helm = Command::new("helm");
    helm.env("KUBECONFIG", "/run/api/config").args(words.split_whitespace());
    helm.arg(chart).args(["--namespace", "memwarden"]);
    helm.args([
        "--set",
        "image.repository=localhost/plain",
        "--set-string",
        "image.tag=1",
        "--set",
        values,
    ]);
    helm
}

pub fn install(values: &str) -> String {
    output(&mut helm("upgrade --install --create-namespace memwarden", values))
}
