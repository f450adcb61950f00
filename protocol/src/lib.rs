//! What crosses a boundary between the preload, the monitor and the eBPF program.
//!
//! A preload stays mapped across upgrades, and pinned maps outlive the monitor. So every layout
//! here has a version, and a released field never moves or changes its meaning.
#![cfg_attr(not(test), no_std)]
#![forbid(unsafe_code)]

pub mod hami;
pub mod kernel;
pub mod message;
pub mod overhead;
#[cfg(not(target_arch = "bpf"))]
pub mod page;
pub mod size;
pub mod uuid;

/// One mebibyte.
pub const MIB: u64 = 1 << 20;

/// libcuda takes memory from the driver in blocks of this size, and small buffers share one.
pub const BLOCK_BYTES: u64 = 2 * MIB;

/// The most GPUs that NVIDIA's driver attaches.
pub const MAX_GPUS: usize = 32;

/// Names the folder that holds the monitor's sockets and state.
pub const RUN_DIR_VARIABLE: &str = "MEMWARDEN_RUN_DIR";

/// The run folder when [`RUN_DIR_VARIABLE`] is unset or empty.
pub const DEFAULT_RUN_DIR: &str = "/run/memwarden";

/// The only part of the run folder that a container is shown.
pub const CLIENTS_FOLDER: &str = "clients";

/// The clients' socket, relative to the run folder.
pub const CLIENT_SOCKET: &str = "clients/socket";

/// Exists in the run folder while a gate that refuses is pinned in the kernel.
pub const REFUSING_GATE_MARK: &str = "clients/gate-refuses";

/// Exists in the run folder once `memwarden uninstall` has set the preloads free.
pub const UNINSTALLED_MARK: &str = "clients/uninstalled";
