//! What an enforced container is given, and where it finds it.
//!
//! `/etc/ld.so.preload` survives `env -i`, but musl does not read it. So `LD_PRELOAD` is set too,
//! where the runtime lets us. The loader maps a library once, however often it is named.

use std::path::Path;

use memwarden_protocol::{CLIENTS_FOLDER, DEFAULT_RUN_DIR};

use crate::container::{Container, HAMI_LIBRARY};

/// In a folder of its own at the top, where no volume can cover it.
pub const LIBRARY: &str = "/.memwarden/libmemwarden.so";
pub const PRELOAD_LIST: &str = "/etc/ld.so.preload";
pub const PRELOAD_VARIABLE: &str = "LD_PRELOAD";

pub fn clients_folder() -> String {
    format!("{DEFAULT_RUN_DIR}/{CLIENTS_FOLDER}")
}

/// Why the clients' folder cannot be mounted. Trying would keep the container from starting.
pub fn obstacle(container: &Container) -> Option<&'static str> {
    let clients = clients_folder();
    let above = container.mounts.iter().filter_map(|mount| {
        // Images link /var/run to /run.
        let path = Path::new(mount.destination.strip_prefix("/var").unwrap_or(&mount.destination));
        (Path::new(&clients).starts_with(path) && path.has_root()).then_some((path, mount))
    });
    let (_, nearest) = above.max_by_key(|(path, _)| path.iter().count())?;
    // The node's own run folder has the mount point already.
    (nearest.options.iter().any(|option| option == "ro")
        && !nearest.source.contains(DEFAULT_RUN_DIR))
    .then_some("a read-only volume covers /run/memwarden")
}

/// A list for the loader: theirs without HAMi's library, and then ours, because a sanitizer's
/// runtime insists on being first.
pub fn merge(theirs: &str, separator: &str) -> String {
    let lines = theirs.lines().map(|line| line.split('#').next().unwrap_or_default());
    let kept = lines
        .flat_map(|line| line.split([' ', '\t', ':']))
        .filter(|entry| !entry.is_empty() && *entry != LIBRARY && !entry.contains(HAMI_LIBRARY));
    kept.chain([LIBRARY]).collect::<Vec<_>>().join(separator)
}

/// The text of `/etc/ld.so.preload`.
pub fn preload_list(theirs: &str) -> String {
    merge(theirs, "\n") + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::container::tests::container;

    #[test]
    fn their_libraries_stay_and_come_first() {
        let theirs = "# tuning\n/a.so /usr/local/vgpu/libvgpu.so:b.so # c.so\n";
        assert_eq!(merge(theirs, ":"), format!("/a.so:b.so:{LIBRARY}"));
        assert_eq!(preload_list(&preload_list("")), format!("{LIBRARY}\n"));
    }

    #[test]
    fn only_a_read_only_volume_above_the_socket_is_in_the_way() {
        let is_blocked = |words| {
            let mut container = container(words);
            container.mounts[0].options.push("ro".into());
            obstacle(&container).is_some()
        };
        assert!(is_blocked("/v:/run") && is_blocked("/v:/var/run/"));
        for words in [
            "/v:/var",
            "/v:/var/run/secrets",
            "/v:/run /w:/run/memwarden",
            "/run/memwarden:/run/memwarden",
        ] {
            assert!(!is_blocked(words), "{words}");
        }
    }
}
