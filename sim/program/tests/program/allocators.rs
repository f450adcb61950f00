//! The other ways to get memory, each held against the driver's count. Contexts take nothing here.

use crate::harness::{MIB, ask, at, attempt, call, context, get, inside, must, read, used};

const CARD: &str = "--gpu 256M --context 0";

#[test]
fn pitched_buffers_arrays_and_modules_count_but_host_memory_does_not() {
    inside(CARD, || {
        let (context, mut pitch) = (context(), 0u64);
        get("cuMemAllocPitch_v2", &[at(&mut pitch), 4, 8192, 4]);
        assert_eq!((pitch, used()), (512, 4));
        assert_eq!(get("cuMemAlloc", &[4 * MIB]) % MIB, 0);
        let floats = 0x20 | 1 << 32;
        let array = get("cuArrayCreate_v2", &[at(&mut [1024u64, 1024, floats])]);
        get("cuMipmappedArrayCreate", &[at(&mut [1024u64, 1024, 0, floats, 0]), 99]);
        let module = get("cuModuleLoadData", &[c"// module-bytes: 10485760\n".as_ptr() as u64]);
        assert_eq!(used(), 4 + 4 + 4 + 6 + 10);
        must("cuArrayDestroy", &[array]);
        must("cuModuleUnload", &[module]);

        for address in [get("cuMemAllocManaged", &[512 * MIB, 1]), get("cuMemHostAlloc", &[MIB, 0])]
        {
            must("cuMemsetD8_v2", &[address + 1, 5, 2]);
            assert_eq!(read(address), [0, 5, 5, 0]);
        }
        assert_eq!(used(), 14);
        must("cuCtxDestroy_v2", &[context]);
        assert_eq!(used(), 0);
    });
}

#[test]
fn a_pool_keeps_what_its_threshold_allows() {
    inside(CARD, || {
        context();
        let pool = get("cuDeviceGetDefaultMemPool", &[0]);
        must("cuMemPoolSetAttribute", &[pool, 4, at(&mut (64 * MIB))]);
        let address = get("cuMemAllocAsync", &[100 * MIB, 0]);
        assert_eq!(attempt("cuMemAllocAsync_ptsz", &[200 * MIB, 0]), Err(2));
        assert_eq!((used(), ask("cuMemPoolGetAttribute", &[pool, 7])), (128, 100 * MIB));
        assert_eq!(get("cuPointerGetAttribute", &[17, address + 50 * MIB]), pool);
        must("cuMemsetD8_v2", &[address, 3, 100 * MIB]);
        assert_eq!(read(address + 32 * MIB - 2), [3; 4]);
        must("cuMemFree_v2", &[address]);
        assert_eq!(used(), 128);
        must("cuStreamSynchronize", &[0]);
        assert_eq!((used(), ask("cuMemPoolGetAttribute", &[pool, 5])), (64, 64 * MIB));
        must("cuMemPoolTrimTo", &[pool, 0]);

        let explicit = get("cuMemPoolCreate", &[at(&mut [1u64, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0])]);
        let address = get("cuMemAllocFromPoolAsync", &[1, explicit, 0]);
        must("cuMemPoolDestroy", &[explicit]);
        assert_eq!(used(), 32);
        must("cuMemFreeAsync", &[address, 0]);
        assert_eq!(used(), 0);
    });
}

#[test]
fn a_graph_takes_its_peak_at_launch_and_keeps_it_until_a_trim() {
    inside(CARD, || {
        context();
        let stream = get("cuStreamCreate", &[0]);
        must("cuStreamBeginCapture_v2", &[stream, 0]);
        must("cuMemFreeAsync", &[get("cuMemAllocAsync", &[192 * MIB, stream]), stream]);
        let kept = get("cuMemAllocAsync", &[96 * MIB, stream]);
        must("cuMemsetD8Async", &[kept, 8, 4, stream]);
        let graph = ask("cuStreamEndCapture", &[stream]);
        let executable = get("cuGraphInstantiateWithFlags", &[graph, 0]);
        assert_eq!((used(), ask("cuGraphGetNodes", &[graph, 0])), (0, 4));
        must("cuGraphDestroy", &[graph]);

        let in_the_way = get("cuMemAlloc_v2", &[100 * MIB]);
        assert_eq!((call("cuGraphLaunch", &[executable, stream]), used()), (2, 100));
        must("cuMemFree_v2", &[in_the_way]);
        must("cuGraphLaunch", &[executable, stream]);
        must("cuStreamSynchronize", &[stream]);
        assert_eq!((used(), read(kept)), (192, [8; 4]));
        assert_eq!(call("cuGraphLaunch", &[executable, stream]), 1);
        must("cuDeviceGraphMemTrim", &[0]);
        assert_eq!(ask("cuDeviceGetGraphMemAttribute", &[0, 2]), 96 * MIB);
        must("cuMemFree_v2", &[kept]);
        must("cuDeviceGraphMemTrim", &[0]);
        assert_eq!(used(), 0);
    });
}

#[test]
fn vmm_memory_lives_while_it_is_mapped_or_bound() {
    inside(CARD, || {
        must("cuInit", &[0]);
        let (bytes, device, host) = (8 * MIB, 1u64, 2u64);
        get("cuMemCreate", &[bytes, at(&mut [1, host, 0, 0]), 0]);
        let handle = get("cuMemCreate", &[bytes, at(&mut [1, device, 0, 0]), 0]);
        let address = get("cuMemAddressReserve", &[bytes, 0, 0, 0]);
        must("cuMemMap", &[address, bytes, 0, handle, 0]);
        must("cuMemRelease", &[handle]);
        assert_eq!((used(), call("cuMemRelease", &[handle])), (8, 1));
        assert_eq!(get("cuMemRetainAllocationHandle", &[address + 1]), handle);
        must("cuMemRelease", &[handle]);

        let team = get("cuMulticastCreate", &[at(&mut [1, bytes, 0, 0])]);
        must("cuMulticastAddDevice", &[team, 0]);
        must("cuMulticastBindAddr", &[team, 0, address, bytes, 0]);
        must("cuMemUnmap", &[address, bytes]);
        assert_eq!(used(), 8);
        must("cuMulticastUnbind", &[team, 0, 0, bytes]);
        assert_eq!(used(), 0);
    });
}
