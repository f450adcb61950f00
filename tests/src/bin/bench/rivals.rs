//! The ways to run a client that are compared: bare, under memwarden, and under a peer.

use std::path::{Path, PathBuf};
use std::process::Command;

use memwarden_tests::group::Group;
use memwarden_tests::serve::Serve;
use tempfile::TempDir;

use crate::client::Client;

pub const BARE: usize = 0;
pub const OURS: usize = 1;
pub const PEER: usize = 2;

pub struct Rivals {
    tenant: Group,
    /// The others have a cgroup too, since the scheduler's cost depends on that.
    others: Group,
    pub serve: Serve,
    peer: Option<PathBuf>,
    folder: TempDir,
}

/// A monitor under which each [`Group`] whose name starts with `tenant` is one.
pub fn serve(gate: &str, folder: &Path) -> Serve {
    let (config, base) = (folder.join("config.toml"), memwarden_tests::group::base());
    let rule = format!("[[rule]]\ncgroup = \"{base}/tenant*\"\ngpu_memory = \"70G\"\n");
    std::fs::write(&config, rule).unwrap();
    Serve::start(&format!("--gate {gate} --config {}", config.display()))
}

pub fn under_peer<'a>(command: &'a mut Command, peer: &Path, folder: &Path) -> &'a mut Command {
    command.env("LD_PRELOAD", peer).env("CUDA_REDIRECT", peer).env("LIBCUDA_LOG_LEVEL", "0");
    command.env("CUDA_DEVICE_MEMORY_LIMIT", "70g");
    command.env("CUDA_DEVICE_MEMORY_SHARED_CACHE", folder.join("cache"))
}

/// A client of the tenant that is `group`.
pub fn preloaded(group: &Group) -> Client {
    Client::start(|command| group.enter(command).env("LD_PRELOAD", memwarden_tests::preload()))
}

impl Rivals {
    pub fn start(gate: &str, peer: Option<PathBuf>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [tenant, others] = ["tenant", "others"].map(Group::make);
        Self { tenant, others, serve: serve(gate, folder.path()), peer, folder }
    }

    pub fn count(&self) -> usize {
        PEER + usize::from(self.peer.is_some())
    }

    pub fn client(&self, rival: usize) -> Client {
        match (rival, &self.peer) {
            (OURS, _) => preloaded(&self.tenant),
            (PEER, Some(peer)) => Client::start(|command| {
                under_peer(self.others.enter(command), peer, self.folder.path())
            }),
            _ => Client::start(|command| self.others.enter(command)),
        }
    }
}
