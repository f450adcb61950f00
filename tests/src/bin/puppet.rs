//! A program that does as it is told, a line at a time, over the socket that its argument names.
//! It knows nothing of memwarden, and finds CUDA and NVML with `dlopen` and `dlsym`.
//!
//! | Order | Reply |
//! |---|---|
//! | `call NAME ARGUMENT...` | The status, then what was written to each `@`. An argument is a number, `@`, `x` and the hex bytes to point to, or `@` and hex bytes, which all come back as words. |
//! | `libc NAME ARGUMENT...` | As `call`, for a function of the C library, with its whole result in the status's place. |
//! | `cuda ORDINAL` | The status of making that primary context current. |
//! | `fill BYTES` | The error that ended a run of `cuMemAlloc`, and the bytes that it got. |
//! | `cycle COUNT BYTES` | How many of these allocations failed. Each is freed at once. |
//! | `churn MOST_BYTES` | Allocates and frees until the next order, and at least 40 times. Then the successes, the errors other than 2, and the bytes held. |
//! | `stop` | None. It only ends a `churn`. |
//! | `open PATH`, `close FD`, `dup FD` | The call's result. |
//! | `ioctl FD REQUEST HEX [OFFSET HEX]...` | `errno`, and each struct. Each is behind a pointer at that offset in the one before. |
//! | `fork` | Nothing but 0. The child calls in as a new puppet. |
//! | `exec` | None. The new program calls in. |
#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

use std::collections::HashMap;
use std::ffi::CString;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;

use memwarden_tests::puppet::{hex, unhex};

type Function = unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, OnStack) -> u64;

/// The arguments after the sixth.
#[repr(C)]
struct OnStack([u64; 8]);

/// The rest of a register that holds an `int` is rubbish.
const STATUS_BITS: u64 = 0xffff_ffff;

#[derive(Default)]
struct Libraries(HashMap<&'static str, Function>);

impl Libraries {
    fn find(name: &str) -> Function {
        let library = match name.as_bytes() {
            [b'n', b'v', ..] => c"libnvidia-ml.so.1",
            [b'c', b'u', ..] => c"libcuda.so.1",
            _ => c"libc.so.6",
        };
        let name = CString::new(name).unwrap();
        // SAFETY: the names are terminated, and these functions take only integers and pointers.
        unsafe {
            let handle = libc::dlopen(library.as_ptr(), libc::RTLD_NOW);
            assert!(!handle.is_null(), "no {library:?}");
            std::mem::transmute::<*mut libc::c_void, Option<Function>>(libc::dlsym(
                handle,
                name.as_ptr(),
            ))
            .unwrap()
        }
    }

    fn invoke(function: Function, given: &[u64]) -> u64 {
        let at = |index| given.get(index).copied().unwrap_or(0);
        let rest = OnStack(std::array::from_fn(|index| at(6 + index)));
        // SAFETY: the test vouches for the arguments.
        unsafe { function(at(0), at(1), at(2), at(3), at(4), at(5), rest) }
    }

    fn call(&mut self, name: &'static str, given: &[u64]) -> u64 {
        Self::invoke(*self.0.entry(name).or_insert_with(|| Self::find(name)), given) & STATUS_BITS
    }

    fn alloc(&mut self, bytes: u64) -> Result<u64, u64> {
        let mut address = 0_u64;
        match self.call("cuMemAlloc_v2", &[&raw mut address as u64, bytes]) {
            0 => Ok(address),
            error => Err(error),
        }
    }

    fn start(&mut self, ordinal: u64) -> u64 {
        let mut context = 0_u64;
        self.call("cuInit", &[0]);
        match self.call("cuDevicePrimaryCtxRetain", &[&raw mut context as u64, ordinal]) {
            0 => self.call("cuCtxSetCurrent", &[context]),
            error => error,
        }
    }

    fn fill(&mut self, bytes: u64) -> Vec<u64> {
        let mut got = 0;
        loop {
            match self.alloc(bytes) {
                Ok(_) => got += bytes,
                Err(error) => return vec![error, got],
            }
        }
    }

    fn churn(&mut self, most: u64, orders: &UnixStream) -> Vec<u64> {
        let (mut held, mut successes, mut odd_errors) = (Vec::<(u64, u64)>::new(), 0, 0);
        let (mut seed, mut watch) = (
            u64::from(std::process::id()),
            libc::pollfd { fd: orders.as_raw_fd(), events: libc::POLLIN, revents: 0 },
        );
        for step in 0_u64.. {
            // SAFETY: there is one entry.
            if unsafe { libc::poll(&raw mut watch, 1, 1) } != 0 && step >= 40 {
                break;
            }
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let bytes = if seed >> 62 == 0 { 4096 } else { (seed >> 20) % most + 1 };
            let outcome = self.alloc(bytes).map(|address| held.push((address, bytes)));
            successes += u64::from(outcome.is_ok());
            odd_errors += u64::from(outcome.is_err_and(|error| error != 2));
            if !held.is_empty() && (outcome.is_err() || seed >> 59 & 1 == 0) {
                let (address, _) = held.swap_remove((seed >> 40) as usize % held.len());
                odd_errors += u64::from(self.call("cuMemFree_v2", &[address]) != 0);
            }
        }
        vec![successes, odd_errors, held.iter().map(|(_, bytes)| bytes).sum()]
    }
}

fn call(name: &str, words: &[&str], result_bits: u64) -> Vec<u64> {
    let mut buffers: Vec<Vec<u8>> = words
        .iter()
        .map(|word| {
            word.strip_prefix(['x', '@']).filter(|hex| !hex.is_empty()).map_or(vec![0; 64], unhex)
        })
        .collect();
    let argument =
        |(word, buffer): (&&str, &mut Vec<u8>)| word.parse().unwrap_or(buffer.as_mut_ptr() as u64);
    let status = Libraries::invoke(
        Libraries::find(name),
        &words.iter().zip(&mut buffers).map(argument).collect::<Vec<_>>(),
    );
    let written = words.iter().zip(&buffers).flat_map(|(word, buffer)| match *word {
        "@" => &buffer.as_chunks().0[..1],
        _ if word.starts_with('@') => buffer.as_chunks().0,
        _ => &[],
    });
    [status & result_bits].into_iter().chain(written.copied().map(u64::from_le_bytes)).collect()
}

fn ioctl(file: i32, request: u64, words: &[&str]) -> String {
    let mut structs: Vec<_> = words.iter().step_by(2).map(|word| unhex(word)).collect();
    for (index, offset) in words.iter().skip(1).step_by(2).enumerate() {
        let (offset, address) =
            (offset.parse::<usize>().unwrap(), structs[index + 1].as_mut_ptr() as u64);
        structs[index][offset..offset + 8].copy_from_slice(&address.to_le_bytes());
    }
    // SAFETY: the test vouches for the structs.
    let failed = unsafe { libc::ioctl(file, request, structs[0].as_mut_ptr()) } < 0;
    let errno = if failed { std::io::Error::last_os_error().raw_os_error().unwrap() } else { 0 };
    format!("{errno} {}", structs.iter().map(|bytes| hex(bytes)).collect::<Vec<_>>().join(" "))
}

fn main() {
    let address = std::env::args_os().nth(1).unwrap();
    let connect = || BufReader::new(UnixStream::connect(&address).unwrap());
    let (mut orders, mut libraries, mut line) = (connect(), Libraries::default(), String::new());
    while orders.read_line(&mut line).is_ok_and(|length| length > 0) {
        let order = std::mem::take(&mut line);
        let words: Vec<_> = order.split_whitespace().collect();
        let number = |index: usize| words[index].parse::<u64>().unwrap();
        let file = || words[1].parse::<i32>().unwrap();
        let result = |result: i32| vec![result.cast_unsigned().into()];
        let numbers = match words[0] {
            "call" => call(words[1], &words[2..], STATUS_BITS),
            "libc" => call(words[1], &words[2..], u64::MAX),
            "cuda" => vec![libraries.start(number(1))],
            "fill" => libraries.fill(number(1)),
            "cycle" => {
                let mut once = || {
                    libraries
                        .alloc(number(2))
                        .map(|address| libraries.call("cuMemFree_v2", &[address]))
                };
                vec![(0..number(1)).map(|_| u64::from(once() != Ok(0))).sum()]
            }
            "churn" => libraries.churn(number(1), orders.get_ref()),
            "stop" => continue,
            "open" => {
                let opened =
                    std::fs::File::options().read(true).write(true).open(words[1]).unwrap();
                result(std::os::fd::IntoRawFd::into_raw_fd(opened))
            }
            // SAFETY: it takes a number.
            "close" => result(unsafe { libc::close(file()) }),
            // SAFETY: it takes a number.
            "dup" => result(unsafe { libc::dup(file()) }),
            "ioctl" => {
                orders
                    .get_mut()
                    .write_all((ioctl(file(), number(2), &words[3..]) + "\n").as_bytes())
                    .unwrap();
                continue;
            }
            // SAFETY: this process has one thread.
            "fork" if unsafe { libc::fork() } == 0 => {
                orders = connect();
                continue;
            }
            "fork" => vec![0],
            "exec" => {
                panic!("{}", std::process::Command::new("/proc/self/exe").arg(&address).exec())
            }
            other => panic!("unknown order {other}"),
        };
        let reply: Vec<_> = numbers.iter().map(u64::to_string).collect();
        let _ = orders.get_mut().write_all((reply.join(" ") + "\n").as_bytes());
    }
}
