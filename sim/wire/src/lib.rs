//! What the simulator's program and its two libraries share: the messages on the driver's socket,
//! the few parts of the ioctl ABI that both ends need, and the pointers of C callers.

pub mod abi;
mod codec;
mod link;
mod pointers;

pub use codec::{Wire, receive, send};
pub use link::{Link, SOCKET_NAME};
pub use pointers::{In, Out};

use codec::{wire_enum, wire_struct};

/// The most bytes that one [`Request::Read`] or [`Request::Write`] may move.
pub const MAX_TRANSFER_BYTES: u64 = 4 << 20;

/// The CUDA version that the libraries report.
pub const CUDA_VERSION: u32 = 13020;

/// Names a file which, while it exists, says how NVML is to fail.
pub const NVML_FAULT_VARIABLE: &str = "MEMWARDEN_SIM_NVML_FAULT";

/// The name of every simulated card.
pub const GPU_NAME: &str = "NVIDIA Simulated GPU";

wire_enum! {
    /// A device node of the driver.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Node {
        0 => Control {},
        1 => Gpu { minor: u32 },
        2 => Uvm {},
    }
}

impl Node {
    /// The node's name under `/dev`.
    pub fn name(self) -> String {
        match self {
            Self::Control {} => "nvidiactl".to_owned(),
            Self::Gpu { minor } => format!("nvidia{minor}"),
            Self::Uvm {} => "nvidia-uvm".to_owned(),
        }
    }
}

wire_enum! {
    /// One question to the driver. A connection carries one question and its answer.
    #[derive(Debug, PartialEq)]
    pub enum Request {
        /// Answered by a [`Snapshot`].
        0 => Snapshot {},
        /// Makes the connection an open file. The answer is the file's id as four bare bytes. They
        /// stay unread, so that whoever is passed the descriptor can peek at them.
        1 => Open { node: Node },
        /// An ioctl, with the memory and the descriptors that it refers to. Answered by the memory
        /// as the driver left it, or by an errno.
        2 => Ioctl {
            file: u32, request: u32, argument: u64, memory: Vec<Span>, descriptors: Vec<(u32, u32)>
        },
        /// Answered by the size and the class of a memory object, or by a status.
        3 => Inspect { object: Object },
        /// Answered by the bytes, or by a status.
        4 => Read { object: Object, offset: u64, length: u64 },
        /// Answered by nothing, or by a status.
        5 => Write { object: Object, offset: u64, bytes: Vec<u8> },
        /// Sets the byte at each offset `n` to byte `n % 4` of `pattern`. Answered as `Write` is.
        6 => Fill { object: Object, offset: u64, length: u64, pattern: u32 },
        /// Answered by nothing, or by a status.
        7 => SetLimit { gpu: u32, cgroup: u64, limit: Limit },
        /// Answered by the [`Limit`] and the bytes charged, or by a status.
        8 => GetLimit { gpu: u32, cgroup: u64 },
    }
}

wire_struct! {
    /// The name of an RM object.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Object { client: u32, handle: u32 }

    /// A copy of some of the caller's memory.
    #[derive(Clone, Debug, PartialEq)]
    pub struct Span { address: u64, bytes: Vec<u8> }

    /// A cgroup's limits on one GPU.
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub struct Limit { soft_bytes: u64, hard_bytes: u64 }

    /// The driver's settings and its count. `pinned` pairs each pid with its page-locked bytes.
    #[derive(Debug, PartialEq)]
    pub struct Snapshot {
        has_nodes: bool, version: String, context_bytes: u64, gpus: Vec<GpuUse>,
        pinned: Vec<(u32, u64)>
    }

    /// One card's count. `processes` pairs each pid with its bytes.
    #[derive(Debug, PartialEq)]
    pub struct GpuUse {
        uuid: String, total_bytes: u64, used_bytes: u64, peak_bytes: u64, processes: Vec<(u32, u64)>
    }
}
