//! A container as any runtime describes it, and what can be told from that.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use memwarden_protocol::hami::DEVICE_LIST;

use crate::inject::{LIBRARY, PRELOAD_LIST, PRELOAD_VARIABLE};

/// How the file names of HAMi's library start.
pub const HAMI_LIBRARY: &str = "libvgpu.so";

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub container: String,
    pub uid: String,
}

/// The OCI spec and NRI spell it alike.
#[derive(Clone, PartialEq, Eq, prost::Message, serde::Deserialize)]
#[serde(default)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub destination: String,
    #[prost(string, tag = "2")]
    #[serde(rename = "type")]
    pub kind: String,
    #[prost(string, tag = "3")]
    pub source: String,
    #[prost(string, repeated, tag = "4")]
    pub options: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub pod: Option<Pod>,
    /// Its pod's, if it has one.
    pub annotations: BTreeMap<String, String>,
    pub environment: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    /// The paths of its device nodes, and the names of its CDI devices.
    pub devices: Vec<String>,
    /// Zero until it has a process.
    pub pid: u32,
}

/// How a container comes to reach a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    None,
    /// It is privileged, and has every device whether or not it wants a GPU.
    Incidental,
    Given,
}

/// Reads `NAME=value` entries. Of two with one name the last counts, as it does for runc.
pub fn environment(entries: &[impl AsRef<[u8]>]) -> BTreeMap<String, String> {
    let split = |entry: &[u8]| {
        let entry = String::from_utf8_lossy(entry);
        entry.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
    };
    entries.iter().filter_map(|entry| split(entry.as_ref())).collect()
}

impl Container {
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    pub fn mount_at(&self, path: &str) -> Option<&Mount> {
        self.mounts.iter().rfind(|mount| Path::new(&mount.destination) == Path::new(path))
    }

    pub fn access(&self) -> Access {
        let targets = || self.mounts.iter().map(|mount| &mount.destination);
        let is_listed = self
            .variable(DEVICE_LIST)
            .is_some_and(|list| !["", "none", "void"].contains(&list.trim()))
            || targets().any(|path| path.starts_with("/var/run/nvidia-container-devices/"))
            || self.devices.iter().any(|name| name.contains("nvidia.com/"));
        let has_nodes =
            self.devices.iter().chain(targets()).any(|path| path.starts_with("/dev/nvidia"));
        let has_all = self.devices.iter().any(|path| path == "/dev/kmsg")
            || self.mount_at("/dev").is_some_and(|mount| mount.source == "/dev");
        match (is_listed, has_nodes, has_all) {
            (true, ..) | (_, true, false) => Access::Given,
            (_, _, true) => Access::Incidental,
            _ => Access::None,
        }
    }

    pub fn has_preload(&self) -> bool {
        self.mount_at(LIBRARY).is_some()
    }

    /// Whether it loads a copy of HAMi's library that comes from the node. A pod's own volumes do
    /// not count, or any pod could claim to be HAMi's and escape its limit.
    pub fn has_hami(&self) -> bool {
        let is_from_node = |mount: &Mount| {
            let source = Path::new(&mount.source);
            let name = source.file_name().unwrap_or_default().to_string_lossy();
            (name == "vgpu" || name.starts_with(HAMI_LIBRARY))
                && !self.pod.as_ref().is_some_and(|pod| source.iter().any(|part| *part == *pod.uid))
        };
        let is_loaded = self.mount_at(PRELOAD_LIST).is_some()
            || self.variable(PRELOAD_VARIABLE).is_some_and(|list| list.contains(HAMI_LIBRARY));
        is_loaded && !self.has_preload() && self.mounts.iter().any(is_from_node)
    }

    /// Whether this process runs in it.
    pub fn is_ours(&self) -> bool {
        let read = |process: &str| std::fs::read(format!("/proc/{process}/cgroup")).ok();
        read(&self.pid.to_string()).is_some_and(|its| Some(its) == read("self"))
    }

    pub fn cgroup(&self) -> Result<String> {
        let file = format!("/proc/{}/cgroup", self.pid);
        let lines = std::fs::read_to_string(&file).with_context(|| {
            format!("cannot read {file}; the monitor needs the host's pid namespace")
        })?;
        own_cgroup(&lines, &self.id).with_context(|| {
            format!("its process {} is in no v2 cgroup that is named after the container", self.pid)
        })
    }
}

/// The outermost cgroup with the id in its name. The process may have moved below it. If there is
/// none, the pid is by now another's, or a sandbox's that shares the runtime's cgroup.
fn own_cgroup(lines: &str, id: &str) -> Option<String> {
    let path = lines.lines().find_map(|line| line.strip_prefix("0::"))?;
    let start = path.find(id)?;
    let end = path[start..].find('/').map_or(path.len(), |length| start + length);
    Some(path[..end].to_owned())
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// The container `main` of a pod, from words: `@annotation=x`, `VARIABLE=x`, a device, or a
    /// mount as `source:destination`.
    pub fn container(words: &str) -> Container {
        let [namespace, name, container, uid] = ["team", "pod", "main", "u-1"].map(Into::into);
        let pod = Some(Pod { namespace, name, container, uid });
        let mut made = Container { id: "abc".into(), pod, ..Container::default() };
        for word in words.split_whitespace() {
            if let Some(annotation) = word.strip_prefix('@') {
                made.annotations.extend(environment(&[annotation]));
            } else if word.contains('=') {
                made.environment.extend(environment(&[word]));
            } else if let Some((source, destination)) = word.split_once(':') {
                let (source, destination) = (source.into(), destination.into());
                made.mounts.push(Mount { destination, source, ..Mount::default() });
            } else {
                made.devices.push(word.into());
            }
        }
        made
    }

    pub const HAMI: &str = "/usr/local/vgpu/libvgpu.so.v2.10.0:/usr/local/vgpu/libvgpu.so \
                            /usr/local/vgpu/ld.so.preload:/etc/ld.so.preload";

    #[test]
    fn each_way_of_getting_a_gpu_is_known() {
        for (words, access) in [
            ("", Access::None),
            ("NVIDIA_VISIBLE_DEVICES=void /dev/fuse tmpfs:/dev", Access::None),
            ("NVIDIA_VISIBLE_DEVICES=all NVIDIA_VISIBLE_DEVICES=none", Access::None),
            ("NVIDIA_VISIBLE_DEVICES=GPU-1", Access::Given),
            ("NVIDIA_VISIBLE_DEVICES=void /dev/nvidia0", Access::Given),
            ("/dev/null:/var/run/nvidia-container-devices/GPU-1", Access::Given),
            ("/dev/nvidia0:/dev/nvidia0", Access::Given),
            ("/dev/nvidia0 /dev/kmsg", Access::Incidental),
            ("/dev:/dev", Access::Incidental),
            ("/dev/nvidia0 /dev/kmsg NVIDIA_VISIBLE_DEVICES=0", Access::Given),
        ] {
            assert_eq!(container(words).access(), access, "{words}");
        }
    }

    #[test]
    fn a_pod_cannot_pretend_to_have_hami() {
        assert!(container(HAMI).has_hami());
        assert!(container("/usr/local/vgpu:/v LD_PRELOAD=/v/libvgpu.so").has_hami());
        for words in [
            "LD_PRELOAD=/v/libvgpu.so",
            "/var/lib/kubelet/pods/u-1/volumes/e/vgpu:/v LD_PRELOAD=/v/libvgpu.so",
            "/usr/local/vgpu/libvgpu.so:/usr/local/vgpu/libvgpu.so CUDA_DISABLE_CONTROL=true",
        ] {
            assert!(!container(words).has_hami(), "{words}");
        }
    }

    #[test]
    fn the_cgroup_is_the_one_named_after_the_container() {
        let found = |path| own_cgroup(&format!("1:cpu:/abc\n0::{path}\n"), "abc");
        assert_eq!(found("/kubepods/pod1/abc").unwrap(), "/kubepods/pod1/abc");
        assert_eq!(found("/a.slice/crio-abc.scope/init.scope").unwrap(), "/a.slice/crio-abc.scope");
        assert_eq!(found("/system.slice/containerd.service"), None);
    }
}
