//! The driver, tested through the bytes of its ioctls. Numbers are written out, so that a wrong
//! constant in the driver cannot agree with itself.

use memwarden_sim_wire::{Limit, Span, abi::saturate};

use super::*;
use crate::{front::socket::Parcel, model::Backing};

const MIB: u64 = 1 << 20;
const DATA: u64 = 0x1000;
const PARAMS: u64 = 0x10_0000;
const DEVICE: u32 = 1;
const SUBDEVICE: u32 = 2;

/// Two cards of 1 GiB whose device instances are swapped.
fn module(version: &str) -> Module {
    Module::new(Settings {
        cards: vec![Card::new(0, 1, 1024 * MIB), Card::new(1, 0, 1024 * MIB)],
        version: version.to_owned(),
        context_bytes: 0,
        delay: Duration::ZERO,
        has_limits: false,
    })
}

fn used(module: &Module) -> u64 {
    module.driver().usage()[0].used_bytes
}

fn words(size: usize, words: &[u32]) -> Vec<u8> {
    let mut data: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    data.resize(size, 0);
    data
}

fn request(bytes: u64, attr: u32) -> Vec<u8> {
    let mut params = vec![0; 128];
    params.put32(0, 1).put32(24, attr).put64(64, bytes);
    params
}

/// A process with a client, and a device and a subdevice on GPU 0. Its descriptors are file ids.
#[derive(Clone, Copy)]
struct Process<'a> {
    module: &'a Module,
    pid: u32,
    file: FileId,
    node: FileId,
    client: u32,
}

impl<'a> Process<'a> {
    fn new(module: &'a Module, pid: u32) -> Self {
        let file = module.driver().open(Node::Control {}, pid);
        let node = module.driver().open(Node::Gpu { minor: 0 }, pid);
        let (mut process, mut root) = (Self { module, pid, file, node, client: 0 }, [0; 32]);
        process.send(0xc020_462b, &mut root, &mut []).unwrap();
        assert_eq!((root.u32(8) >> 20, root.u32(12), root.u32(28)), (0xc1d, 0x41, 0));
        process.client = root.u32(8);
        assert_eq!(process.alloc(process.client, DEVICE, 0x80, &mut words(56, &[1])), 0);
        assert_eq!(process.alloc(DEVICE, SUBDEVICE, 0x2080, &mut [0; 4]), 0);
        process
    }

    fn through(self, file: FileId) -> Self {
        Self { file, ..self }
    }

    fn send(self, request: u32, data: &mut [u8], params: &mut [u8]) -> Result<(), Errno> {
        let span = |address, bytes: &[u8]| Span { address, bytes: bytes.to_vec() };
        let memory = vec![span(DATA, data), span(PARAMS, params)];
        let descriptors = (1..20).map(|fd| (fd, fd)).collect();
        let mut parcel = Parcel { pid: self.pid, memory, descriptors };
        self.module.ioctl(&mut parcel, self.file, request, DATA)?;
        data.copy_from_slice(&parcel.memory[0].bytes);
        params.copy_from_slice(&parcel.memory[1].bytes);
        Ok(())
    }

    fn status(self, request: u32, mut data: Vec<u8>, params: &mut [u8], at: usize) -> u32 {
        self.send(request, &mut data, params).unwrap();
        data.u32(at)
    }

    fn alloc_data(self, parent: u32, handle: u32, class: u32) -> Vec<u8> {
        words(48, &[self.client, parent, handle, class, saturate(PARAMS)])
    }

    fn alloc(self, parent: u32, handle: u32, class: u32, params: &mut [u8]) -> u32 {
        self.status(0xc030_462b, self.alloc_data(parent, handle, class), params, 40)
    }

    fn video(self, handle: u32, bytes: u64) -> u32 {
        self.alloc(DEVICE, handle, 0x40, &mut request(bytes, 0))
    }

    fn free(self, handle: u32) -> u32 {
        self.status(0xc010_4629, words(16, &[self.client, 0, handle]), &mut [], 12)
    }

    fn control(self, object: u32, command: u32, params: &mut [u8]) -> u32 {
        let head = [self.client, object, command, 0, saturate(PARAMS), 0, saturate(params.len())];
        self.status(0xc020_462a, words(32, &head), params, 28)
    }

    fn heap(self, function: u32, fields: &[(usize, u32)]) -> Vec<u8> {
        let mut data = words(184, &[self.client, DEVICE, function]);
        for &(at, value) in fields {
            data.put32(at, value);
        }
        self.send(0xc0b8_464a, &mut data, &mut []).unwrap();
        data
    }
}

#[test]
fn sizes_are_rounded_to_the_page_asked_for() {
    let module = module("595");
    let process = Process::new(&module, 7);
    for (asked, page, reported, taken) in [
        (1, 0, 64 << 10, 64 << 10),
        (2 * MIB + 1, 0, 4 * MIB, 4 * MIB),
        (1, 1, 4 << 10, 64 << 10),
        (2 * MIB + 1, 2, 2 * MIB + (64 << 10), 2 * MIB + (64 << 10)),
        (1, 3, 2 * MIB, 2 * MIB),
    ] {
        let mut params = request(asked, page << 23);
        assert_eq!(process.alloc(SUBDEVICE, 9, 0x40, &mut params), 0);
        assert_eq!(
            (params.u64(64), params.u64(88), used(&module)),
            (reported, reported - 1, taken)
        );
        assert_eq!(process.free(9), 0);
    }
    let mut params = request(2 * MIB, 0x1800_0000);
    process.alloc(DEVICE, 9, 0x40, &mut params);
    assert_eq!((params.u32(24), params.u32(28)), (0x1180_0000, 0x10_0005));
}

#[test]
fn each_refusal_has_its_status_and_takes_nothing() {
    let module = module("595");
    let (process, other) = (Process::new(&module, 7), Process::new(&module, 8));
    assert_eq!(process.video(9, 1022 * MIB), 0);
    assert_eq!(process.video(10, 2 * MIB + 1), 0x51);
    assert_eq!(process.video(10, u64::MAX), 0x51);
    assert_eq!(process.video(10, 0), 0x1f);
    assert_eq!(process.video(9, 1), 0x19);
    assert_eq!(process.alloc(DEVICE, 10, 0x40, &mut request(1, 1 << 25)), 0x1f);
    assert_eq!(process.alloc(DEVICE, 10, 0x40, request(1, 0).put32(0, 0)), 0x39);
    assert_eq!(process.alloc(DEVICE, 10, 0x40, &mut []), 0x1e);
    assert_eq!(process.alloc(99, 10, 0x40, &mut request(1, 0)), 0x57);
    assert_eq!(process.alloc(process.client, 10, 0x40, &mut request(1, 0)), 0x36);
    assert_eq!(process.alloc(process.client, 10, 0x80, &mut [0; 56]), 0x1b);
    assert_eq!(process.through(other.file).video(10, 1), 0x23);
    assert_eq!(Process { client: 5, ..process }.video(10, 1), 0x33);
    assert_eq!(process.send(0xc028_462b, &mut [0; 40], &mut []), Err(EINVAL));
    let mut data = process.alloc_data(DEVICE, 10, 0x40);
    assert_eq!(process.through(process.node).send(0xc030_462b, &mut data, &mut []), Err(EINVAL));
    assert_eq!(module.driver().usage()[0].processes, [(7, 1022 * MIB)]);
}

#[test]
fn every_route_allocates_and_no_look_alike_does() {
    let module = module("580.142");
    let process = Process::new(&module, 7);
    let mut data = process.alloc_data(DEVICE, 9, 0x40);
    process.send(0x0030_002b, &mut data, &mut request(2 * MIB, 0)).unwrap();
    process.send(0xc020_462b, data[..32].put32(8, 10), &mut request(2 * MIB, 0)).unwrap();
    let mut wrapped = [words(16, &[0x2b, 48, saturate(DATA + 16)]), data].concat();
    process.send(0xc010_46d3, wrapped.put32(16 + 8, 11), &mut request(2 * MIB, 0)).unwrap();
    assert_eq!(used(&module), 6 * MIB);

    assert_eq!(process.heap(2, &[(40, 1), (44, 12), (88, 2 << 20)]).u32(44), 0xcaf0_0000);
    assert_eq!(process.heap(6, &[(40, 1), (56, 2048), (60, 1024)]).u64(88), 2 * MIB);
    assert_eq!(process.heap(14, &[(40, 1), (44, 12), (52, 0x4000), (80, 2 << 20)]).u32(44), 12);
    for (at, value) in [(52, 0x8_0000), (56, 3 << 25), (144, 1 << 24)] {
        assert_eq!(process.heap(2, &[(40, 1), (88, 2 << 20), (at, value)]).u32(20), 0);
    }
    let mut view = words(56, &[process.client, DEVICE, 13, 0x40]);
    process.through(process.node).send(0xc038_4627, &mut view, &mut []).unwrap();
    assert_eq!((view.u32(40), view.u64(32)), (0, 1024 * MIB - 1));
    assert_eq!(process.heap(5, &[]).u64(32), 1012 * MIB);

    assert_eq!(process.heap(3, &[(44, 12)]).u32(20), 0x1f);
    process.heap(3, &[(44, 12), (48, 1)]);
    assert_eq!(used(&module), 10 * MIB);
    process.heap(20, &[(40, DEVICE)]);
    assert_eq!((used(&module), process.free(12)), (0, 0));
}

#[test]
fn a_registered_file_keeps_the_clients_alive() {
    let module = module("595");
    let process = Process::new(&module, 7);
    process
        .through(process.node)
        .send(0xc004_46c9, &mut process.file.to_le_bytes(), &mut [])
        .unwrap();
    Process { pid: 8, ..process }.video(9, 2 * MIB);
    module.driver().release(process.file);
    assert_eq!(module.driver().usage()[0].processes, [(7, 2 * MIB)]);
    module.driver().release(process.node);
    assert_eq!((used(&module), module.driver().usage()[0].peak_bytes), (0, 2 * MIB));
}

#[test]
fn duplicates_and_exports_keep_memory_alive() {
    let module = module("595");
    let (owner, other) = (Process::new(&module, 7), Process::new(&module, 8));
    owner.video(9, 2 * MIB);
    owner.video(10, 4 * MIB);
    let duplicate = || {
        other.status(
            0xc01c_4634,
            words(28, &[other.client, DEVICE, 20, owner.client, 9]),
            &mut [],
            24,
        )
    };
    assert_eq!(duplicate(), 0x1b);
    owner.control(owner.client, 0xd04, &mut [0; 12]);
    assert_eq!(duplicate(), 0);

    let target = module.driver().open(Node::Control {}, 7);
    let mut export = words(2128, &[target, DEVICE, 3]);
    assert_eq!(
        owner.control(owner.client, 0x3d0b, export.put32(76, 10).put32(2124, 1 | 2 << 16)),
        0
    );
    module.driver().release(owner.file);
    assert_eq!(used(&module), 6 * MIB);
    let mut import = words(652, &[target, DEVICE, 21, 22]);
    assert_eq!(other.control(other.client, 0x3d0c, import.put32(648, 2 | 1 << 16)), 0);
    assert_eq!(import[520..522], [0, 1]);
    module.driver().release(target);
    other.free(20);
    assert_eq!(module.driver().usage()[0].processes, [(7, 4 * MIB)]);
    other.free(22);
    assert_eq!(used(&module), 0);
}

#[test]
fn a_mapping_keeps_memory_alive_in_each_layout() {
    for (version, map_bytes, free_bytes) in [("535.288.01", 1200, 24), ("595.45.04", 9264, 16)] {
        let module = module(version);
        let process = Process::new(&module, 7);
        let uvm = process.through(module.driver().open(Node::Uvm {}, 7));
        let span = |size, start: u32, length: u32| words(size, &[start << 20, 0, length << 20]);
        process.video(9, 6 * MIB);
        assert_eq!(uvm.status(73, span(24, 8, 6), &mut [], 16), 0);
        let mut map = span(map_bytes, 8, 6);
        map.put32(map_bytes - 12, process.client).put32(map_bytes - 8, 9);
        assert_eq!(uvm.status(33, map, &mut [], map_bytes - 4), 0);
        process.free(9);
        for (start, left) in [(10, 6 * MIB), (8, 6 * MIB), (12, 0)] {
            let mut unmap = span(40, start, 2);
            unmap.put(16, &module.settings.cards[0].uuid);
            assert_eq!((uvm.status(66, unmap, &mut [], 32), used(&module)), (0, left));
        }
        let free = || uvm.status(34, words(free_bytes, &[8 << 20]), &mut [], free_bytes - 8);
        assert_eq!([free(), free()], [0, 0x1e]);
    }
}

#[test]
fn controls_lead_from_an_instance_to_a_uuid_and_to_free_memory() {
    let module = module("555.42.02");
    let process = Process::new(&module, 7);
    let mut ids = [0; 128];
    process.control(process.client, 0x201, &mut ids);
    assert_eq!([ids.u32(0), ids.u32(4), ids.u32(8)], [0x4000, 0x3f00, u32::MAX]);
    let (mut info, mut uuid) = (words(32, &[0x3f00]), words(268, &[0x3f00]));
    process.control(process.client, 0x205, &mut info);
    process.control(process.client, 0x275, &mut uuid);
    assert_eq!((info.u32(8), &uuid[8..48]), (1, module.driver().usage()[0].uuid.as_bytes()));

    process.video(9, 24 * MIB);
    let mut sizes = words(444, &[2, 8, 0, 0x16]);
    assert_eq!(process.control(SUBDEVICE, 0x2080_1303, &mut sizes), 0);
    assert_eq!((sizes.u32(8), sizes.u32(16)), (1024 << 10, 1000 << 10));
    assert_eq!(process.control(SUBDEVICE, 0x2080_1303, &mut [0; 1028]), 0x3a);
}

#[test]
fn a_hard_limit_holds_for_a_cgroup_and_those_below() {
    let module = module("615");
    let process = Process::new(&module, 7);
    module.driver().set_limit(0, 100, Limit { soft_bytes: 0, hard_bytes: 3 * MIB }).unwrap();
    let take = |handle, cgroups: &[u64]| {
        let backing =
            Backing { bytes: 4 * MIB, requested_bytes: 3 * MIB, cgroups: cgroups.to_vec() };
        let actor = Actor { file: process.file, pid: 7 };
        let place = Placement { client: process.client, parent: DEVICE, handle };
        module.driver().add_memory(actor, place, 0x40, backing)
    };
    assert_eq!(
        [take(9, &[101, 100]), take(10, &[100]), take(11, &[102])],
        [Ok(9), Err(0x8d), Ok(11)]
    );
    process.free(9);
    assert_eq!(take(10, &[100]), Ok(10));
}
