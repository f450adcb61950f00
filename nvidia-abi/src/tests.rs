//! The decoder against structs built field by field, with the offsets of NVIDIA's headers.

use std::collections::BTreeMap;

use crate::rm::{self, request};
use crate::{Call, Caller, Effect, Layout, Moment, Unreadable, uvm};

const OUTER: u64 = 0x1_0000;
const INNER: u64 = 0x2_0000;
const MIB: u64 = 1 << 20;

/// Sparse memory, in which only the first 16 KiB after `OUTER` and `INNER` are mapped.
#[derive(Default)]
struct Fake(BTreeMap<u64, u32>);

impl Fake {
    fn with(mut self, base: u64, fields: &[(u64, u32)]) -> Self {
        self.0.extend(fields.iter().map(|(offset, value)| (base + offset, *value)));
        self
    }

    fn with_u64(self, address: u64, value: u64) -> Self {
        let [low, high] = [value & 0xffff_ffff, value >> 32].map(|v| u32::try_from(v).unwrap());
        self.with(address, &[(0, low), (4, high)])
    }

    fn rm(&self, major: u32, moment: Moment, request: u32) -> Result<Call, Unreadable> {
        let mut call = Call::default();
        rm::decode(self, (Layout::of(major), moment), request, OUTER, &mut call)?;
        assert!(call.effect == Effect::Nothing || rm::may_matter(request));
        Ok(call)
    }

    fn returned(&self, request: u32) -> Call {
        self.rm(595, Moment::Return, request).unwrap()
    }
}

impl Caller for Fake {
    fn u32_at(&self, address: u64) -> Result<u32, Unreadable> {
        let mapped = [OUTER, INNER].iter().any(|base| (*base..base + 0x4000).contains(&address));
        mapped.then(|| self.0.get(&address).copied().unwrap_or(0)).ok_or(Unreadable)
    }

    fn u64_at(&self, address: u64) -> Result<u64, Unreadable> {
        Ok(u64::from(self.u32_at(address)?) | u64::from(self.u32_at(address + 4)?) << 32)
    }
}

fn alloc(class: u32, size: u64) -> Fake {
    let outer = Fake::default().with(OUTER, &[(0, 1), (4, 2), (8, 3), (12, class)]);
    outer.with_u64(OUTER + 16, INNER).with_u64(INNER + 64, size)
}

fn heap(function: u32, fields: &[(u64, u32)]) -> Fake {
    Fake::default().with(OUTER, &[(0, 1), (4, 2), (8, function), (44, 3)]).with(OUTER, fields)
}

fn allocation(bytes: u64) -> Call {
    Call { effect: Effect::Allocate, client: 1, parent: 2, handle: 3, bytes, ..Call::default() }
}

#[test]
fn both_alloc_forms_count_unless_their_status_says_no() {
    for (size, status_at) in [(32, 28), (48, 40)] {
        assert_eq!(alloc(0x40, 2 * MIB).returned(request(0x2b, size)), allocation(2 * MIB));
        let refused = alloc(0x40, 2 * MIB).with(OUTER, &[(status_at, 0x51)]);
        assert_eq!(refused.returned(request(0x2b, size)).effect, Effect::Nothing);
    }
}

#[test]
fn direction_and_type_bits_do_not_hide_an_allocation() {
    assert_eq!(alloc(0x40, 2 * MIB).returned(0x0030_002b), allocation(2 * MIB));
}

#[test]
fn the_transfer_wrapper_does_not_hide_a_call() {
    let free = Fake::default().with(INNER, &[(0, 1), (8, 3)]).with_u64(OUTER + 8, INNER);
    let call = free.with(OUTER, &[(0, 0x29), (4, 16)]).returned(request(0xd3, 16));
    assert_eq!((call.effect, call.client, call.handle), (Effect::Free, 1, 3));
}

#[test]
fn what_only_looks_like_an_allocation_is_none() {
    for class in [0x71, 0x50a0, 0x70, 0xc2, 0xf8] {
        assert_eq!(alloc(class, MIB).returned(request(0x2b, 48)).effect, Effect::Nothing);
    }
    for other in [request(0x27, 56), request(0x28, 20), request(0x2b, 40)] {
        assert_eq!(alloc(0x40, MIB).returned(other).effect, Effect::Nothing);
    }
    let addresses = heap(2, &[(88, 1), (52, 0x8_0000)]);
    assert_eq!(addresses.returned(request(0x4a, 184)).effect, Effect::Nothing);
}

#[test]
fn every_route_to_host_memory_is_a_pin() {
    let pin = Call { effect: Effect::Pin, ..allocation(8192) };
    assert_eq!(alloc(0x3e, 8192).returned(request(0x2b, 48)), pin);
    for class in [0x3e, 0x71] {
        assert_eq!(alloc(class, 0).with(OUTER, &[(32, 4096)]).returned(request(0x27, 56)), pin);
    }
    for memory in [
        heap(2, &[(88, 8192), (56, 1 << 25)]),
        heap(14, &[(80, 8192), (56, 3 << 25)]),
        heap(27, &[(40, 3), (44, 0), (72, 8191)]),
    ] {
        assert_eq!(memory.returned(request(0x4a, 184)), pin);
    }
}

#[test]
fn a_device_needs_no_parameters() {
    let call = alloc(0x80, 0).with(OUTER, &[(16, 0), (20, 9)]).returned(request(0x28, 20));
    assert_eq!((call.effect, call.handle, call.index), (Effect::NewDevice, 3, 0));
}

#[test]
fn an_import_skips_the_slots_that_were_empty() {
    let memory = Fake::default().with(OUTER, &[(8, 0x3d0c)]).with_u64(OUTER + 16, INNER);
    let memory = memory.with(INNER, &[(8, 5), (12, 6), (520, 0x100), (521, 1), (648, 2)]);
    let call = memory.returned(request(0x2a, 32));
    assert_eq!([0, 1].map(|item| rm::listed(&memory, &call, item)), [Ok(0), Ok(6)]);
}

#[test]
fn a_request_is_rounded_as_the_driver_will() {
    for (size, attr, attr2, bytes) in [
        (1, 0, 0, 64 << 10),
        (2 * MIB + 1, 0, 0, 4 * MIB),
        (4096, 1 << 23, 0, 64 << 10),
        (2 * MIB + 1, 2 << 23, 0, 2 * MIB + (64 << 10)),
        (1, 3 << 23, 0, 2 * MIB),
        (1, 3 << 23, 2 << 20, 512 * MIB),
        (u64::MAX, 0, 0, !(2 * MIB - 1)),
    ] {
        let memory = alloc(0x40, size).with(INNER, &[(24, attr), (28, attr2)]);
        assert_eq!(memory.rm(595, Moment::Entry, request(0x2b, 48)), Ok(allocation(bytes)));
    }
}

#[test]
fn each_heap_function_has_its_own_offsets() {
    let heap_control = request(0x4a, 184);
    assert_eq!(heap(2, &[(88, 1 << 21)]).returned(heap_control), allocation(2 * MIB));
    assert_eq!(heap(14, &[(80, 1 << 21)]).returned(heap_control), allocation(2 * MIB));
    let tiled = heap(6, &[(56, 1024), (60, 4096), (88, 1)]);
    assert_eq!(tiled.rm(595, Moment::Entry, heap_control), Ok(allocation(4 * MIB)));
    let frees = [heap(3, &[(48, 1)]), heap(20, &[(40, 9)])].map(|m| m.returned(heap_control));
    assert_eq!(
        frees.map(|call| (call.effect, call.handle)),
        [(Effect::Free, 3), (Effect::Free, 9)]
    );
    assert_eq!(heap(3, &[]).returned(heap_control).effect, Effect::Nothing);
}

#[test]
fn a_page_that_cannot_be_read_is_not_taken_for_zero() {
    let memory = alloc(0x40, MIB).with_u64(OUTER + 16, 0x9_0000);
    assert_eq!(memory.rm(595, Moment::Entry, request(0x2b, 48)), Err(Unreadable));
}

#[test]
fn exports_and_imports_name_their_handles() {
    for (command, fields, effect, handles_at, count, index) in [
        (0x3d05, vec![(16, 7)], Effect::Export, 12, 1, 0),
        (0x3d06, vec![(0, 7)], Effect::Import, 16, 1, 0),
        (0x3d0b, vec![(0, 7), (2124, 5 << 16 | 3)], Effect::Export, 76, 3, 5),
        (0x3d0c, vec![(0, 7), (648, 5 << 16 | 3)], Effect::Import, 8, 3, 5),
    ] {
        let memory = Fake::default().with(OUTER, &[(8, command)]).with_u64(OUTER + 16, INNER);
        let call = memory.with(INNER, &fields).returned(request(0x2a, 32));
        let found = (call.effect, call.descriptor, call.address, call.count, call.index);
        assert_eq!(found, (effect, 7, INNER + handles_at, count, index));
    }
}

/// A row for each driver whose headers were compiled or read: whether it has EGM, the size of
/// `UVM_MAP_EXTERNAL_ALLOCATION_PARAMS`, and where `UVM_FREE_PARAMS` has its status.
const VERSIONS: [(u32, bool, u64, u64); 12] = [
    (535, false, 1200, 16),
    (545, false, 1200, 16),
    (550, true, 9264, 16),
    (555, true, 9264, 16),
    (560, true, 9264, 16),
    (565, true, 9264, 16),
    (570, true, 9264, 16),
    (575, true, 9264, 16),
    (580, true, 9264, 16),
    (590, true, 9264, 8),
    (595, false, 9264, 8),
    (615, false, 9264, 8),
];

#[test]
fn every_version_is_read_by_its_own_layout() {
    for (major, has_egm, map_size, free_status) in VERSIONS {
        assert!(crate::KNOWN_VERSIONS.contains(&major));
        let egm = heap(2, &[(88, 1), (144, 1 << 24)]).rm(major, Moment::Return, request(0x4a, 184));
        assert_eq!(egm.unwrap().effect == Effect::Nothing, has_egm, "{major}");

        let decode = |request, fields: &[(u64, u32)]| {
            let (memory, mut call) = (Fake::default().with(OUTER, fields), Call::default());
            uvm::decode(&memory, Layout::of(major), request, OUTER, &mut call).unwrap();
            (call.effect, call.source_client, call.source_handle)
        };
        assert_eq!(decode(33, &[(map_size - 12, 1), (map_size - 8, 3)]), (Effect::Map, 1, 3));
        assert_eq!(decode(33, &[(map_size - 4, 0x1f)]).0, Effect::Nothing, "{major}");
        assert_eq!(decode(34, &[(24 - free_status, 1)]).0, Effect::FreeRange, "{major}");
        assert_eq!(decode(34, &[(free_status, 0x1f)]).0, Effect::Nothing, "{major}");
    }
}
