//! A client that never calls CUDA, and speaks the driver's ioctls through a puppet.

use crate::puppet::{Puppet, hex, unhex};

pub const RM_ALLOC: u32 = 0xc030_462b;
pub const RM_FREE: u32 = 0xc010_4629;
pub const RM_CONTROL: u32 = 0xc020_462a;

/// A parameter struct.
#[derive(Clone, Debug)]
pub struct Params(pub Vec<u8>);

impl Params {
    /// Zeros, but for these 32-bit fields at these offsets.
    pub fn new(size: usize, fields: &[(usize, u32)]) -> Self {
        let mut bytes = vec![0; size];
        for (at, value) in fields {
            bytes[*at..at + 4].copy_from_slice(&value.to_le_bytes());
        }
        Self(bytes)
    }

    #[must_use]
    pub fn with_u64(mut self, at: usize, value: u64) -> Self {
        self.0[at..at + 8].copy_from_slice(&value.to_le_bytes());
        self
    }

    pub fn u32(&self, at: usize) -> u32 {
        u32::from_le_bytes(*self.0[at..].first_chunk().unwrap())
    }

    /// `NV_MEMORY_ALLOCATION_PARAMS` as libcuda fills them in for video memory.
    pub fn video_memory(bytes: u64) -> Self {
        Self::new(128, &[(0, 0x7465_7374), (8, 0x1_c101), (24, 0x1800_0000)]).with_u64(64, bytes)
    }
}

/// Why an ioctl did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Errno(i32),
    Status(u32),
    /// The process did not live to see the result.
    Died,
}

impl Puppet {
    pub fn open(&mut self, path: &str) -> u32 {
        self.ask(&format!("open {path}"))[0].try_into().unwrap()
    }

    /// Starts an ioctl. Each of `chain` is put behind a pointer at that offset in the struct before.
    pub fn tell_ioctl(
        &mut self,
        file: u32,
        request: u32,
        outer: &Params,
        chain: &[(usize, &Params)],
    ) {
        let chain: Vec<_> =
            chain.iter().map(|(at, inner)| format!("{at} {}", hex(&inner.0))).collect();
        self.tell(&format!("ioctl {file} {request} {} {}", hex(&outer.0), chain.join(" ")));
    }

    /// The structs as they came back, outermost first.
    pub fn ioctl_reply(&mut self) -> Result<Vec<Params>, Failure> {
        let words = self.words().ok_or(Failure::Died)?;
        match words[0].parse().unwrap() {
            0 => Ok(words[1..].iter().map(|word| Params(unhex(word))).collect()),
            errno => Err(Failure::Errno(errno)),
        }
    }

    /// An ioctl whose outer struct has its status at `status_at`. Returns that struct.
    pub fn escape(
        &mut self,
        (file, request): (u32, u32),
        outer: &Params,
        chain: &[(usize, &Params)],
        status_at: usize,
    ) -> Result<Params, Failure> {
        self.tell_ioctl(file, request, outer, chain);
        let outer = self.ioctl_reply()?.swap_remove(0);
        match outer.u32(status_at) {
            0 => Ok(outer),
            status => Err(Failure::Status(status)),
        }
    }
}

/// One client, with a device.
pub struct Raw {
    pub puppet: Puppet,
    /// The puppet's descriptor of `/dev/nvidiactl`.
    pub control: u32,
    /// And of `/dev/nvidiaN`.
    pub node: u32,
    pub client: u32,
    pub device: u32,
}

impl Raw {
    /// On the first GPU, in a simulator whose device instances are in order.
    pub fn new(puppet: Puppet) -> Self {
        Self::on(puppet, 0, 0)
    }

    pub fn on(mut puppet: Puppet, minor: u32, instance: u32) -> Self {
        let (control, node) =
            (puppet.open("/dev/nvidiactl"), puppet.open(&format!("/dev/nvidia{minor}")));
        let mut raw = Self { puppet, control, node, client: 0, device: 0 };
        raw.client = raw.make(0, 0x41, None).unwrap();
        raw.device = raw.make(raw.client, 0x80, Some(&Params::new(56, &[(0, instance)]))).unwrap();
        raw
    }

    /// `RM_ALLOC`. Returns the handle that the driver chose.
    pub fn make(
        &mut self,
        parent: u32,
        class: u32,
        params: Option<&Params>,
    ) -> Result<u32, Failure> {
        let outer = Params::new(48, &[(0, self.client), (4, parent), (12, class)]);
        let chain: Vec<_> = params.map(|params| (16, params)).into_iter().collect();
        Ok(self.puppet.escape((self.control, RM_ALLOC), &outer, &chain, 40)?.u32(8))
    }

    pub fn alloc(&mut self, bytes: u64) -> Result<u32, Failure> {
        self.make(self.device, 0x40, Some(&Params::video_memory(bytes)))
    }

    pub fn free(&mut self, handle: u32) {
        let outer = Params::new(16, &[(0, self.client), (8, handle)]);
        self.puppet.escape((self.control, RM_FREE), &outer, &[], 12).unwrap();
    }
}
