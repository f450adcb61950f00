//! The driver's escapes, built from the offsets of NVIDIA's headers.

use memwarden_tests::puppet::Puppet;
use memwarden_tests::raw::{Failure, Params};

pub const OWNER: u32 = 0x7465_7374;
pub const IN_HOST_MEMORY: u32 = 1 << 25;
pub const VIRTUAL: u32 = 0x8_0000;

/// The ways of sending one escape, all of which the driver takes alike.
#[derive(Clone, Copy, Debug)]
pub enum Style {
    Usual,
    /// With no direction and no type.
    Bare,
    OtherType,
    Wrapped,
}

pub const STYLES: [Style; 4] = [Style::Usual, Style::Bare, Style::OtherType, Style::Wrapped];

/// A client, a parent in it, and a handle.
pub type Place = [u32; 3];

#[derive(Debug)]
pub struct Escape {
    number: u32,
    outer: Params,
    /// Behind the pointer at offset 16.
    inner: Option<Params>,
    status_at: usize,
}

impl Escape {
    fn new(number: u32, size: usize, status_at: usize, fields: &[(usize, u32)]) -> Self {
        Self { number, outer: Params::new(size, fields), inner: None, status_at }
    }

    fn placed(number: u32, size: usize, status_at: usize, place: Place, fourth: u32) -> Self {
        Self::new(
            number,
            size,
            status_at,
            &[(0, place[0]), (4, place[1]), (8, place[2]), (12, fourth)],
        )
    }

    pub fn send(&self, puppet: &mut Puppet, file: u32, style: Style) -> Result<(), Failure> {
        let size = u32::try_from(self.outer.0.len()).unwrap();
        let wrapper = Params::new(16, &[(0, self.number), (4, size)]);
        let mut chain: Vec<_> = self.inner.iter().map(|inner| (16, inner)).collect();
        let (request, first) = match style {
            Style::Usual => (0xc000_4600 | size << 16 | self.number, &self.outer),
            Style::Bare => (size << 16 | self.number, &self.outer),
            Style::OtherType => (0x4000_7700 | size << 16 | self.number, &self.outer),
            Style::Wrapped => {
                chain.insert(0, (8, &self.outer));
                (0xc010_46d3, &wrapper)
            }
        };
        puppet.tell_ioctl(file, request, first, &chain);
        match puppet.ioctl_reply()?[usize::from(matches!(style, Style::Wrapped))]
            .u32(self.status_at)
        {
            0 => Ok(()),
            status => Err(Failure::Status(status)),
        }
    }

    /// `RM_ALLOC`, as `NVOS21` if it is short and else as `NVOS64`.
    pub fn alloc(is_short: bool, place: Place, class: u32, inner: Option<Params>) -> Self {
        let (size, status_at) = if is_short { (32, 28) } else { (48, 40) };
        Self { inner, ..Self::placed(0x2b, size, status_at, place, class) }
    }

    pub fn alloc_object(place: Place, class: u32) -> Self {
        Self::placed(0x28, 20, 16, place, class)
    }

    /// For a GPU's own node.
    pub fn alloc_memory(place: Place, class: u32, bytes: u64) -> Self {
        let mut escape = Self::placed(0x27, 56, 40, place, class);
        escape.outer = escape.outer.with_u64(16, 0x4000_1010).with_u64(24, 1 << 32);
        escape.outer = escape.outer.with_u64(32, bytes - 1).with_u64(48, u32::MAX.into());
        escape
    }

    fn heap([client, parent, _]: Place, function: u32, fields: &[(usize, u32)]) -> Self {
        Self::new(0x4a, 184, 20, &[&[(0, client), (4, parent), (8, function)], fields].concat())
    }

    /// Function 2, 6 or 14. Function 6 gets rows of 4 KiB, so `bytes` are rounded down to those.
    pub fn heap_alloc(function: u32, place: Place, bytes: u32, flags: u32, attr: u32) -> Self {
        let own: &[_] = match function {
            2 => &[(56, attr), (88, bytes)],
            6 => &[(64, attr), (56, bytes / 4096), (60, 4096), (88, 1)],
            _ => &[(56, attr), (80, bytes)],
        };
        let common = [(40, OWNER), (44, place[2]), (52, flags | 0x4000)];
        Self::heap(place, function, &[&common, own].concat())
    }

    pub fn heap_pin(place: Place, bytes: u32) -> Self {
        Self::heap(place, 27, &[(40, place[2]), (64, 1 << 30), (72, bytes - 1)])
    }

    /// By `RM_FREE`, by heap function 3 and by heap function 20.
    pub fn frees(client: u32, handle: u32) -> [Self; 3] {
        let place = [client, 0, handle];
        [
            Self::placed(0x29, 16, 12, place, 0),
            Self::heap(place, 3, &[(44, handle), (48, 1)]),
            Self::heap(place, 20, &[(40, handle)]),
        ]
    }

    /// Lets other processes duplicate the client's objects.
    pub fn share(client: u32) -> Self {
        Self::new(0x35, 24, 20, &[(0, client), (4, client)])
    }

    pub fn duplicate(place: Place, source_client: u32, source: u32) -> Self {
        let mut escape = Self::placed(0x34, 28, 24, place, source_client);
        escape.outer = escape.outer.with_u64(16, source.into());
        escape
    }

    fn control(client: u32, command: u32, inner: Params) -> Self {
        let fields =
            [(0, client), (4, client), (8, command), (24, inner.0.len().try_into().unwrap())];
        Self { inner: Some(inner), ..Self::new(0x2a, 32, 28, &fields) }
    }

    pub fn export([client, parent, handle]: Place, file: u32) -> Self {
        let fields = [(0, 1), (4, parent), (8, parent), (12, handle), (16, file)];
        Self::control(client, 0x3d05, Params::new(24, &fields))
    }

    pub fn import([client, parent, handle]: Place, file: u32) -> Self {
        let fields = [(0, file), (4, 1), (8, parent), (12, parent), (16, handle)];
        Self::control(client, 0x3d06, Params::new(20, &fields))
    }

    /// To a file of 16 slots, from the slot `first` on.
    pub fn export_list(client: u32, parent: u32, handles: &[u32], file: u32, first: u32) -> Self {
        let fields = list(76, handles, 2124, first, &[(0, file), (4, parent), (8, 16)]);
        Self::control(client, 0x3d0b, Params::new(2128, &fields))
    }

    pub fn import_list(client: u32, parent: u32, handles: &[u32], file: u32, first: u32) -> Self {
        let fields = list(8, handles, 648, first, &[(0, file), (4, parent)]);
        Self::control(client, 0x3d0c, Params::new(652, &fields))
    }
}

fn list(
    at: usize,
    handles: &[u32],
    count_at: usize,
    first: u32,
    more: &[(usize, u32)],
) -> Vec<(usize, u32)> {
    let count = (count_at, first << 16 | u32::try_from(handles.len()).unwrap());
    (at..)
        .step_by(4)
        .zip(handles.iter().copied())
        .chain([count])
        .chain(more.iter().copied())
        .collect()
}

/// `NV_MEMORY_ALLOCATION_PARAMS`.
pub fn memory(bytes: u64, flags: u32, attr: u32) -> Params {
    Params::new(128, &[(0, OWNER), (8, flags), (24, attr)]).with_u64(64, bytes)
}

/// A puppet's `/dev/nvidia-uvm`, under the layouts of one driver. Every mapping is for GPU 0.
pub struct Uvm {
    pub file: u32,
    major: u32,
    gpu: [u64; 2],
}

impl Uvm {
    pub fn open(puppet: &mut Puppet, major: u32) -> Self {
        let uuid = memwarden_tests::simulator(0)["uuid"].as_str().unwrap()[4..].replace('-', "");
        let half = |text| u64::from_str_radix(text, 16).unwrap().swap_bytes();
        Self {
            file: puppet.open("/dev/nvidia-uvm"),
            major,
            gpu: [&uuid[..16], &uuid[16..]].map(half),
        }
    }

    fn send(&self, puppet: &mut Puppet, request: u32, params: &Params, from_end: usize) -> bool {
        puppet.escape((self.file, request), params, &[], params.0.len() - from_end).is_ok()
    }

    fn span(&self, size: usize, [address, bytes]: [u64; 2], gpu_at: usize) -> Params {
        let params = Params::new(size, &[]).with_u64(0, address).with_u64(8, bytes);
        params.with_u64(gpu_at, self.gpu[0]).with_u64(gpu_at + 8, self.gpu[1])
    }

    pub fn add_range(&self, puppet: &mut Puppet, [address, bytes]: [u64; 2]) -> bool {
        self.send(puppet, 73, &Params::new(24, &[]).with_u64(0, address).with_u64(8, bytes), 8)
    }

    pub fn map(&self, puppet: &mut Puppet, span: [u64; 2], client: u32, handle: u32) -> bool {
        let size = if self.major < 550 { 1200 } else { 9264 };
        let params = self.span(size, span, 24).with_u64(size - 24, 1);
        let names = u64::from(client) | u64::from(handle) << 32;
        self.send(puppet, 33, &params.with_u64(size - 12, names), 4)
    }

    pub fn unmap(&self, puppet: &mut Puppet, span: [u64; 2]) -> bool {
        self.send(puppet, 66, &self.span(40, span, 16), 8)
    }

    pub fn free_range(&self, puppet: &mut Puppet, address: u64) -> bool {
        let size = if self.major < 590 { 24 } else { 16 };
        self.send(puppet, 34, &Params::new(size, &[]).with_u64(0, address), 8)
    }
}
