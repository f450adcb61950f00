//! The containers' root file system, and the mounts by which they get the simulated GPUs.

use std::path::{Path, PathBuf};

use memwarden_tests::program;
use serde_json::json;

use super::sandbox::{shell, write};

pub const ROOT: &str = "/var/lib/image/root";

/// Copies of a harmless library, for an image to preload.
pub const LISTED: &str = "/opt/listed.so";
pub const NAMED: &str = "/opt/named.so";

/// Fills [`ROOT`] with busybox, the puppet, and the libraries that it and `memwarden` need.
pub fn make_root() {
    shell(&format!(
        r#"mkdir -p {ROOT}/bin {ROOT}/etc {ROOT}/opt
        cd {ROOT}
        cp '{}' "$(command -v busybox)" bin
        for name in sh env sleep cat ls touch; do ln -s busybox bin/$name; done
        for library in $(ldd bin/puppet '{}' | grep -v ':$' | grep -o '/[^ ]*' | sort -u); do
            cp -L --parents "$library" .
        done
        cp "$(find . -name 'libgcc_s*')" .{LISTED}
        cp .{LISTED} .{NAMED}"#,
        program("puppet").display(),
        program("memwarden").display(),
    ));
}

/// Packs [`ROOT`] as `docker save` would, and returns the archive's path.
pub fn pack(name: &str, variables: &[&str]) -> String {
    let sum = shell(&format!("cd {ROOT}/..; tar -C root -cf layer.tar .; sha256sum layer.tar"));
    let config = json!({
        "architecture": "amd64",
        "os": "linux",
        "config": {"Entrypoint": ["/bin/sleep", "1000000"], "Env": variables},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", &sum[..64])]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    write(format!("{ROOT}/../config.json"), &config.to_string());
    write(format!("{ROOT}/../manifest.json"), &manifest.to_string());
    shell(&format!("cd {ROOT}/..; tar -cf image.tar manifest.json config.json layer.tar"));
    format!("{ROOT}/../image.tar")
}

/// What NVIDIA's toolkit would add: pairs of a path here and one in the container.
pub fn gpu_mounts() -> Vec<(PathBuf, PathBuf)> {
    let search = std::env::var_os("LD_LIBRARY_PATH").unwrap();
    let libraries = std::env::split_paths(&search).next().unwrap();
    let nodes = std::fs::read_dir("/dev").unwrap().flatten().map(|entry| entry.path());
    nodes
        .filter(|path| path.to_string_lossy().starts_with("/dev/nvidia"))
        .map(|path| (path.clone(), path))
        .chain([(libraries, "/usr/lib".into())])
        .collect()
}

/// Whether a process has a file mapped whose path in its container is that.
pub fn maps(pid: u32, path: &str) -> bool {
    let name = Path::new(path).file_stem().unwrap().to_str().unwrap();
    std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains(&format!("/{name}"))
}
