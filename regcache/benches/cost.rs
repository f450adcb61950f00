//! What a check, a watch and a watched unmap cost, beside a bare system call.

use std::ffi::c_void;
use std::hint::black_box;
use std::time::Instant;

use memwarden_regcache::{Error, Watch};
use rustix::mm::{MapFlags, ProtFlags};

const PAGE: usize = 4096;

/// Prints the median of many short batches, which other load on the machine hardly moves.
fn measure(what: &str, mut work: impl FnMut()) {
    let mut batch = || {
        let start = Instant::now();
        (0..20).for_each(|_| work());
        start.elapsed() / 20
    };
    let mut times: Vec<_> = (0..1001).map(|_| batch()).collect();
    times.sort();
    println!("{:>8} ns  {what}", times[500].as_nanos());
}

fn with_fresh_page(work: impl FnOnce(*mut c_void)) {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses a free address, and nothing uses the page once it is unmapped.
    unsafe {
        let page =
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), PAGE, access, MapFlags::PRIVATE);
        let page = page.expect("one page can be mapped");
        work(page);
        rustix::mm::munmap(page, PAGE).expect("it is mapped");
    }
}

fn main() -> Result<(), Error> {
    measure("a bare system call", || _ = black_box(std::os::unix::process::parent_id()));
    measure("mmap and munmap", || with_fresh_page(|_| ()));
    let buffer = vec![1_u8; 1 << 20];
    let watch = Watch::new(buffer.as_ptr(), buffer.len())?;
    measure("a quiet check", || assert!(watch.is_valid()));
    measure("watch and unwatch", || assert!(Watch::new(buffer.as_ptr(), PAGE).is_ok()));
    measure("mmap, watch, unwatch and munmap", || {
        with_fresh_page(|page| assert!(Watch::new(page.cast(), PAGE).is_ok()));
    });
    Ok(())
}
