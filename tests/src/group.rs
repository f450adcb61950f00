//! A cgroup that the test makes, as systemd or a container runtime would.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::puppet::Puppet;

/// It is removed when dropped, with all that runs in it.
pub struct Group {
    /// As `/proc/PID/cgroup` spells it.
    pub path: String,
    pub folder: PathBuf,
}

/// The cgroup that all of this test's lie in. No rule of another test matches anything below it.
pub fn base() -> String {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
    format!("{}/test-{}", own.trim_end_matches('/'), std::process::id())
}

impl Group {
    /// `name` may have slashes.
    pub fn make(name: &str) -> Self {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let mount = mounts.lines().find(|line| line.contains(" cgroup2 ")).unwrap();
        let path = format!("{}/{name}", base());
        let folder = Path::new(mount.split(' ').nth(1).unwrap()).join(&path[1..]);
        fs::create_dir_all(&folder).unwrap();
        Self { path, folder }
    }

    /// Makes a command start in it.
    pub fn enter<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let members =
            fs::File::options().write(true).open(self.folder.join("cgroup.procs")).unwrap();
        // SAFETY: it makes one system call.
        unsafe { command.pre_exec(move || (&members).write_all(b"0")) }
    }

    /// A puppet with no preload.
    pub fn rogue(&self) -> Puppet {
        Puppet::spawn(|command| self.enter(command))
    }

    pub fn puppet(&self) -> Puppet {
        Puppet::spawn(|command| self.enter(command).env("LD_PRELOAD", crate::preload()))
    }

    /// A preloaded puppet with a context on its first GPU.
    pub fn cuda(&self) -> Puppet {
        let mut puppet = self.puppet();
        assert_eq!(puppet.start_cuda(0), 0);
        puppet
    }

    /// Binds it as the container `NAMESPACE/POD/CONTAINER`, with a limit for each GPU. It must hold a
    /// process already. `more` overrides fields of the request.
    pub fn bind(&self, name: [&str; 3], limits: &[Option<u64>], more: &Value) {
        let [namespace, pod, container] = name;
        let mut request = json!({
            "request": "bind", "name": name.join("/"), "cgroup": self.path, "limits": limits,
            "pod": {"namespace": namespace, "name": pod, "container": container, "uid": "uid"},
            "mode": "enforce", "wants_compute_limit": false, "notes": [],
        });
        request.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap_or_default());
        assert_eq!(crate::serve::request("control.sock", &request), json!({"done": []}));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = fs::write(self.folder.join("cgroup.kill"), "1");
        let events = || fs::read_to_string(self.folder.join("cgroup.events")).unwrap_or_default();
        crate::wait_until("the cgroup is empty", || !events().contains("populated 1"));
        let _ = fs::remove_dir(&self.folder);
        // The last one takes the base with it.
        self.folder.parent().filter(|above| above.ends_with(&base()[1..])).map(fs::remove_dir);
    }
}
