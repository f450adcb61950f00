//! What `/proc` says about a caller.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
};

/// The process that a thread belongs to. FUSE names threads.
pub fn thread_group(thread: u32) -> u32 {
    let read = || {
        let mut head = [0; 256];
        let length = File::open(format!("/proc/{thread}/status")).ok()?.read(&mut head).ok()?;
        let head = String::from_utf8_lossy(&head[..length]);
        head.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()
    };
    read().unwrap_or(thread)
}

/// The ids of a process's cgroup and its ancestors, in the unified hierarchy. Empty without one.
pub fn cgroups(pid: u32) -> Vec<u64> {
    let read = || {
        let memberships = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        let own = memberships.lines().find_map(|line| line.strip_prefix("0::"))?;
        let mounts = fs::read_to_string("/proc/self/mountinfo").ok()?;
        mounts.lines().filter(|line| line.contains(" - cgroup2 ")).find_map(|line| {
            let mut fields = line.split(' ').skip(3);
            let (root, mount_point) = (fields.next()?, Path::new(fields.next()?));
            let ancestors = Path::new(own).strip_prefix(root).ok()?.ancestors();
            ancestors.map(|path| Some(mount_point.join(path).metadata().ok()?.ino())).collect()
        })
    };
    read().unwrap_or_default()
}
