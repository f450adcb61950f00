//! Contexts, plain buffers, the lookup of entry points, and NVML.

use std::{ffi::CString, io::Read};

use crate::harness::{
    MIB, ask, at, attempt, call, context, count, get, inside, must, read, symbol, used,
};

#[test]
fn a_card_fills_up_and_a_context_takes_its_buffers_with_it() {
    inside("--gpu 1G", || {
        assert_eq!(attempt("cuMemAlloc_v2", &[1]), Err(3));
        let context = context();
        assert_eq!(used(), 162);
        let small = [1024, 64 << 10, MIB].map(|bytes| get("cuMemAlloc_v2", &[bytes]));
        let large = get("cuMemAlloc_v2", &[858 * MIB + 1]);
        assert_eq!((used(), large % (2 * MIB)), (1024, 0));
        assert_eq!(attempt("cuMemAlloc_v2", &[MIB]), Err(2));
        assert_eq!(attempt("cuMemAlloc_v2", &[u64::MAX]), Err(2));

        must("cuMemsetD16_v2", &[large, 0x0201, 400 * MIB]);
        must("cuMemcpyHtoD_v2", &[large + 1001, at(&mut [9u8]), 1]);
        must("cuMemcpyDtoD_v2", &[small[0], large + 999, 4]);
        assert_eq!(read(small[0]), [2, 1, 9, 1]);
        assert_eq!(call("cuMemsetD8_v2", &[small[0], 0, 1025]), 1);

        for (address, left) in small.into_iter().zip([1024, 1024, 1022]) {
            must("cuMemFree_v2", &[address]);
            assert_eq!(used(), left);
        }
        assert_eq!(call("cuMemFree_v2", &[small[0]]), 1);
        must("cuCtxDestroy_v2", &[context]);
        assert_eq!(used(), 0);
    });
}

#[test]
fn a_context_has_exactly_its_size_or_takes_nothing() {
    inside(
        "--gpu 1G --gpu 100M --instances 1,0 --context 600.5M --driver-version 535.54.03",
        || {
            must("cuInit", &[0]);
            assert_eq!(attempt("cuDevicePrimaryCtxRetain", &[1]), Err(2));
            assert_eq!(count(1)["used_bytes"], 0);
            must("cuCtxSetCurrent", &[get("cuDevicePrimaryCtxRetain", &[0])]);
            assert_eq!(ask("cuMemGetInfo_v2", &[0]), 1024 * MIB);
            assert_eq!(count(0)["used_bytes"], 600 * MIB + MIB / 2);
            must("cuDevicePrimaryCtxReset_v2", &[0]);
            assert_eq!((used(), attempt("cuMemAlloc_v2", &[1])), (0, Err(709)));
        },
    );
}

#[test]
fn lookups_give_the_addresses_of_exports() {
    inside("", || {
        for (name, version, flags, export, status) in [
            ("cuMemAlloc", 2000, 0, "cuMemAlloc", 0),
            ("cuMemAlloc", 12000, 2, "cuMemAlloc_v2", 0),
            ("cuMemAllocAsync", 11020, 2, "cuMemAllocAsync_ptsz", 0),
            ("cuCtxCreate", 11040, 0, "cuCtxCreate_v3", 0),
            ("cuMemAllocAsync", 11010, 0, "none", 2),
            ("cuMemAlloc_v2", 12000, 0, "none", 1),
        ] {
            let (name, mut address) = (CString::new(name).unwrap(), 1u64);
            let found = ask(
                "cuGetProcAddress_v2",
                &[name.as_ptr() as u64, at(&mut address), version, flags],
            );
            assert_eq!((address, found), (symbol(export), status), "{name:?} {version}");
        }
        assert_ne!(symbol("cuCtxDestroy"), symbol("cuCtxDestroy_v2"));
        assert_eq!(symbol("nvmlDeviceSetMemoryLimits_v1"), 0);
    });
}

#[test]
fn nvml_lists_a_process_until_the_last_copy_of_its_file_is_gone() {
    inside("--driver-limits", || {
        assert_ne!(symbol("nvmlDeviceSetMemoryLimits_v1"), 0);
        assert_ne!(symbol("cuInit"), 0);
        must("nvmlInit_v2", &[]);
        let device = ask("nvmlDeviceGetHandleByIndex_v2", &[0]);
        let listed = || {
            let (mut room, mut records) = (2u32, [[0u64; 3]; 2]);
            must(
                "nvmlDeviceGetComputeRunningProcesses_v3",
                &[device, at(&mut room), at(&mut records)],
            );
            records[..room as usize]
                .iter()
                .map(|record| (record[0] & 0xffff_ffff, record[1]))
                .collect::<Vec<_>>()
        };
        let (mut reader, writer) = std::io::pipe().unwrap();
        // SAFETY: no other thread of this process holds a lock that the children need, and both
        // leave by `_exit`. Only children of this process are waited for.
        unsafe {
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1);
            let holder = libc::fork();
            if holder == 0 {
                drop(writer);
                context();
                if libc::fork() == 0 {
                    drop(reader.read(&mut [0]));
                    libc::_exit(call("cuInit", &[0]).cast_signed());
                }
                libc::_exit(0);
            }
            let mut status = 0;
            libc::waitpid(holder, &raw mut status, 0);
            assert_eq!(listed(), [(holder.cast_unsigned().into(), 162 * MIB)]);
            drop(writer);
            libc::wait(&raw mut status);
            assert_eq!(libc::WEXITSTATUS(status), 3);
        }
        assert_eq!(listed(), []);
    });
}
