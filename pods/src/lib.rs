//! Brings the preload and a limit into containers.
//!
//! A runtime describes a container, over [`nri`] or to the OCI [`hook`]. Its annotations and its
//! environment give its terms, the operator's [`Config`] turns those into a plan, and the
//! [`Monitor`] makes a tenant of its cgroup. [`events`] tells Kubernetes what happened to it.

mod config;
mod container;
mod dialects;
pub mod events;
pub mod hook;
mod inject;
pub mod nri;
mod plan;
mod rootfs;

use std::path::PathBuf;

use anyhow::Result;
use memwarden_protocol::uuid::Uuid;

pub use crate::config::Config;
pub use crate::container::Pod;

/// What this crate needs of the node's monitor.
pub trait Monitor {
    fn node(&self) -> Result<Node>;

    /// A cgroup that is a tenant already stays as it is.
    fn bind(&self, tenant: Tenant) -> Result<()>;

    /// Installs the preload, and says where a runtime finds it and the clients' socket.
    fn supply(&self) -> Result<Supply>;
}

pub struct Node {
    /// Whether it is in enforce mode.
    pub enforces: bool,
    pub cards: Vec<Card>,
}

pub struct Card {
    pub uuid: Uuid,
    pub total_bytes: u64,
}

/// Paths on the host.
pub struct Supply {
    pub library: PathBuf,
    pub clients: PathBuf,
}

#[derive(Debug)]
pub struct Tenant {
    pub name: String,
    pub pod: Option<Pod>,
    /// As `/proc/PID/cgroup` spells it.
    pub cgroup: String,
    /// One for each of the node's cards.
    pub limits: Vec<Option<u64>>,
    pub pinned_limit: Option<u64>,
    pub is_enforced: bool,
    pub wants_compute_limit: bool,
    pub notes: Vec<String>,
}
