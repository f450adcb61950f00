//! Numbers and version-dependent sizes of NVIDIA's ioctl ABI, and access to its structs by offset.

/// Escape numbers (`NV_ESC_*`).
pub mod escape {
    pub const ALLOC_MEMORY: u32 = 0x27;
    pub const ALLOC_OBJECT: u32 = 0x28;
    pub const FREE: u32 = 0x29;
    pub const CONTROL: u32 = 0x2a;
    pub const ALLOC: u32 = 0x2b;
    pub const DUP_OBJECT: u32 = 0x34;
    pub const SHARE: u32 = 0x35;
    pub const VID_HEAP_CONTROL: u32 = 0x4a;
    pub const CARD_INFO: u32 = 0xc8;
    pub const REGISTER_FD: u32 = 0xc9;
    pub const CHECK_VERSION_STR: u32 = 0xd2;
    pub const XFER_CMD: u32 = 0xd3;
}

/// Object classes.
pub mod class {
    pub const SYSTEM_MEMORY: u32 = 0x3e;
    pub const VIDEO_MEMORY: u32 = 0x40;
    pub const CLIENT: u32 = 0x41;
    pub const EXTENDED_MEMORY: u32 = 0x42;
    pub const PINNED_MEMORY: u32 = 0x71;
    pub const EVENT: u32 = 0x79;
    pub const DEVICE: u32 = 0x80;
    pub const MULTICAST: u32 = 0xfd;
    pub const SUBDEVICE: u32 = 0x2080;
    pub const VIRTUAL_MEMORY: u32 = 0x50a0;
}

/// Control commands.
pub mod control {
    pub const ATTACHED_IDS: u32 = 0x201;
    pub const ID_INFO: u32 = 0x202;
    pub const ID_INFO_V2: u32 = 0x205;
    pub const UUID_FROM_GPU_ID: u32 = 0x275;
    pub const SET_SHARE_POLICY: u32 = 0xd04;
    pub const SHARE_OBJECT: u32 = 0xd06;
    pub const EXPORT_OBJECT: u32 = 0x3d05;
    pub const IMPORT_OBJECT: u32 = 0x3d06;
    pub const EXPORT_INFO: u32 = 0x3d08;
    pub const EXPORT_OBJECTS: u32 = 0x3d0b;
    pub const IMPORT_OBJECTS: u32 = 0x3d0c;
    pub const GID_INFO: u32 = 0x2080_014a;
    pub const FB_INFO_V2: u32 = 0x2080_1303;
}

/// Requests of `/dev/nvidia-uvm`.
pub mod uvm {
    pub const INITIALIZE: u32 = 0x3000_0001;
    pub const MAP_EXTERNAL: u32 = 33;
    pub const FREE: u32 = 34;
    pub const REGISTER_GPU: u32 = 37;
    pub const PAGEABLE_MEM_ACCESS: u32 = 39;
    pub const UNMAP_EXTERNAL: u32 = 66;
    pub const CREATE_EXTERNAL_RANGE: u32 = 73;
}

/// Status codes (`NV_ERR_*`).
pub mod status {
    pub const DUPLICATE_NAME: u32 = 0x19;
    pub const INSUFFICIENT_RESOURCES: u32 = 0x1a;
    pub const INSUFFICIENT_PERMISSIONS: u32 = 0x1b;
    pub const INVALID_ADDRESS: u32 = 0x1e;
    pub const INVALID_ARGUMENT: u32 = 0x1f;
    pub const INVALID_CLASS: u32 = 0x22;
    pub const INVALID_CLIENT: u32 = 0x23;
    pub const INVALID_OBJECT_HANDLE: u32 = 0x33;
    pub const INVALID_OBJECT_PARENT: u32 = 0x36;
    pub const INVALID_OWNER: u32 = 0x39;
    pub const INVALID_PARAM_STRUCT: u32 = 0x3a;
    pub const NO_MEMORY: u32 = 0x51;
    pub const NOT_SUPPORTED: u32 = 0x56;
    pub const OBJECT_NOT_FOUND: u32 = 0x57;
    pub const HARD_LIMIT_EXCEEDED: u32 = 0x8d;
}

/// A driver branch, such as 595. It decides the layouts that changed between releases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Branch(pub u32);

impl Branch {
    /// The branch of a version string. One outside 535 to 615 gets the layouts of 595.
    pub fn of(version: &str) -> Self {
        let major = version.split('.').next().and_then(|major| major.parse().ok());
        Self(major.filter(|major| (535..=615).contains(major)).unwrap_or(595))
    }

    /// The size of `NV_MEMORY_ALLOCATION_PARAMS`.
    pub fn memory_params_bytes(self) -> usize {
        if self.0 < 545 { 120 } else { 128 }
    }

    /// The size of `NV2080_CTRL_FB_GET_INFO_V2_PARAMS`.
    pub fn fb_info_bytes(self) -> usize {
        match self.0 {
            ..545 => 436,
            545..560 => 444,
            560..580 => 460,
            _ => 1028,
        }
    }

    /// The size of `NV0000_CTRL_OS_UNIX_GET_EXPORT_OBJECT_INFO_PARAMS`.
    pub fn export_info_bytes(self) -> usize {
        if self.0 < 545 { 76 } else { 80 }
    }

    /// The size of `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS`, whose last fields move with its end.
    pub fn uvm_map_bytes(self) -> usize {
        if self.0 < 550 { 1200 } else { 9264 }
    }

    /// The size of `UVM_FREE_PARAMS`.
    pub fn uvm_free_bytes(self) -> usize {
        if self.0 < 590 { 24 } else { 16 }
    }

    /// Whether bit 24 of `attr2` asks `VID_HEAP_CONTROL` for CPU-attached memory.
    pub fn has_egm(self) -> bool {
        (550..595).contains(&self.0)
    }
}

/// Little-endian fields of a C struct, by byte offset. The caller has checked the struct's size.
pub trait Fields {
    fn array<const N: usize>(&self, at: usize) -> [u8; N];
    fn put(&mut self, at: usize, bytes: &[u8]) -> &mut Self;

    fn u16(&self, at: usize) -> u16 {
        u16::from_le_bytes(self.array(at))
    }
    fn u32(&self, at: usize) -> u32 {
        u32::from_le_bytes(self.array(at))
    }
    fn u64(&self, at: usize) -> u64 {
        u64::from_le_bytes(self.array(at))
    }
    fn put32(&mut self, at: usize, value: u32) -> &mut Self {
        self.put(at, &value.to_le_bytes())
    }
    fn put64(&mut self, at: usize, value: u64) -> &mut Self {
        self.put(at, &value.to_le_bytes())
    }
}

impl Fields for [u8] {
    fn array<const N: usize>(&self, at: usize) -> [u8; N] {
        let mut bytes = [0; N];
        bytes.copy_from_slice(&self[at..at + N]);
        bytes
    }
    fn put(&mut self, at: usize, bytes: &[u8]) -> &mut Self {
        self[at..at + bytes.len()].copy_from_slice(bytes);
        self
    }
}

/// A size or an address as an index. The two types are equally wide on x86-64.
pub fn index(value: u64) -> usize {
    usize::try_from(value).unwrap_or(usize::MAX)
}

/// A number as a 32-bit field, or the largest that fits.
pub fn saturate(value: impl TryInto<u32>) -> u32 {
    value.try_into().unwrap_or(u32::MAX)
}

/// A UUID as NVML prints it.
pub fn uuid_text(uuid: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(uuid));
    format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

/// The PCI bus of the card with this minor number.
pub fn pci_bus(minor: u32) -> u32 {
    0x3f + minor
}
