//! Memory that two processes or two GPUs share: it has one set of contents, and one owner.

use std::process;

use serde_json::json;

use crate::harness::{
    MIB, at, call, context, count, get, inside, message, must, read, second_process, symbol, used,
};

const BYTES: u64 = 8 * MIB;

fn map(handle: u64) -> u64 {
    let address = get("cuMemAddressReserve", &[BYTES, 0, 0, 0]);
    must("cuMemMap", &[address, BYTES, 0, handle, 0]);
    must("cuMemSetAccess", &[address, BYTES, at(&mut [1u32, 0, 3]), 1]);
    address
}

#[test]
fn an_exported_descriptor_carries_memory_to_another_process() {
    inside("--context 0", || {
        context();
        if let Some(descriptor) = message() {
            let handle = get("cuMemImportFromShareableHandle", &[descriptor.parse().unwrap(), 1]);
            must("cuMemsetD8_v2", &[map(handle), 6, BYTES]);
            let owner = std::os::unix::process::parent_id();
            assert_eq!(count(0)["processes"], json!([{"pid": owner, "used_bytes": BYTES}]));
            return;
        }
        let handle = get("cuMemCreate", &[BYTES, at(&mut [1u32, 1, 1, 0, 0, 0, 0, 0]), 0]);
        let descriptor =
            i32::try_from(get("cuMemExportToShareableHandle", &[handle, 1, 0])).unwrap();
        // SAFETY: the descriptor is this test's own. It is made one that a child inherits.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, 0) };
        second_process(&descriptor.to_string());
        let address = map(handle);
        assert_eq!(read(address), [6; 4]);
        must("cuMemUnmap", &[address, BYTES]);
        must("cuMemRelease", &[handle]);
        assert_eq!(used(), 8);
        // SAFETY: nothing uses the descriptor after this.
        unsafe { libc::close(descriptor) };
        assert_eq!(used(), 0);
    });
}

#[test]
fn ipc_and_peers_take_no_new_memory() {
    #[repr(C)]
    struct IpcHandle([u64; 8]);
    type Open = extern "C" fn(&mut u64, IpcHandle, u32) -> u32;

    inside("--gpu 1G --gpu 1G --context 0", || {
        let owner = context();
        if let Some(handle) = message() {
            let (handle, mut address) = (IpcHandle(serde_json::from_str(&handle).unwrap()), 0);
            // SAFETY: this is the function's signature in cuda.h.
            let open = unsafe {
                std::mem::transmute::<u64, Option<Open>>(symbol("cuIpcOpenMemHandle_v2"))
            };
            assert_eq!(open.unwrap()(&mut address, handle, 1), 0);
            must("cuMemsetD8_v2", &[address, 4, 4]);
            assert_eq!(used(), 2);
            return must("cuIpcCloseMemHandle", &[address]);
        }
        let ([_, address], mut handle) = ([0; 2].map(|_| get("cuMemAlloc_v2", &[1024])), [0u64; 8]);
        must("cuIpcGetMemHandle", &[at(&mut handle), address]);
        second_process(&json!(handle).to_string());

        get("cuCtxCreate_v2", &[0, 1]);
        assert_eq!([0; 2].map(|_| call("cuCtxEnablePeerAccess", &[owner, 0])), [0, 704]);
        assert_eq!((read(address), &count(1)["used_bytes"]), ([4; 4], &json!(0)));
        assert_eq!(count(0)["processes"], json!([{"pid": process::id(), "used_bytes": 2 * MIB}]));
        must("cuCtxDestroy_v2", &[owner]);
        assert_eq!(used(), 0);
    });
}
