//! The process whose calls are timed, and the benchmark's end of it. It answers each order with
//! nanoseconds.

use std::ffi::{CStr, c_void};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use memwarden_tests::{MIB, serve};

use crate::samples::Samples;

/// The first argument of this program, when it is a client.
pub const WORD: &str = "client";

const SMALL_BYTES: u64 = 512;
/// Short, so that the rivals' turns meet the same machine.
const TURN: Duration = Duration::from_millis(4);

pub struct Client(Child, BufReader<ChildStdout>);

impl Client {
    pub fn start(prepare: impl FnOnce(&mut Command) -> &mut Command) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(WORD).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = prepare(&mut command).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        Self(child, replies)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn tell(&mut self, order: &str) {
        self.0.stdin.as_ref().unwrap().write_all(format!("{order}\n").as_bytes()).unwrap();
    }

    pub fn reply(&mut self) -> f64 {
        let mut line = String::new();
        self.1.read_line(&mut line).unwrap();
        line.trim().parse().unwrap_or_else(|_| panic!("a client has died, or said {line:?}"))
    }

    pub fn ask(&mut self, order: &str) -> f64 {
        self.tell(order);
        self.reply()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the names are terminated.
    let found = unsafe {
        libc::dlsym(libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr())
    };
    assert!(!found.is_null(), "no {name:?}");
    found
}

/// One of libcuda's functions that takes at most two integers or pointers, and must succeed.
fn function(name: &'static CStr) -> impl Fn(u64, u64) + Copy + Sync {
    type Pair = extern "C" fn(u64, u64) -> u32;
    // SAFETY: the callers name only such functions.
    let function = unsafe { std::mem::transmute::<*mut c_void, Pair>(find(name)) };
    move |first, second| assert_eq!(function(first, second), 0, "{name:?}")
}

fn launcher() -> impl Fn() {
    type Launch = extern "C" fn(u64, u32, u32, u32, u32, u32, u32, u32, u64, u64, u64) -> u32;
    // SAFETY: this is its signature.
    let launch = unsafe { std::mem::transmute::<*mut c_void, Launch>(find(c"cuLaunchKernel")) };
    move || assert_eq!(launch(1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0), 0)
}

fn start_cuda() {
    let mut context = 0_u64;
    function(c"cuInit")(0, 0);
    function(c"cuDevicePrimaryCtxRetain")(&raw mut context as u64, 0);
    function(c"cuCtxSetCurrent")(context, 0);
}

fn allocator() -> impl Fn(u64) -> u64 + Copy {
    let allocate = function(c"cuMemAlloc_v2");
    move |bytes| {
        let mut address = 0_u64;
        allocate(&raw mut address as u64, bytes);
        address
    }
}

fn cycler(bytes: u64) -> impl Fn() {
    let (allocate, free) = (allocator(), function(c"cuMemFree_v2"));
    move || free(allocate(bytes), 0)
}

fn nanoseconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1e9
}

/// The median time of a call, over batches that are long enough to hide the clock.
fn turn(batch: u32, call: impl Fn()) -> f64 {
    let (started, mut times) = (Instant::now(), Samples::default());
    while started.elapsed() < TURN {
        times.0.push(nanoseconds(|| (0..batch).for_each(|_| call())) / f64::from(batch));
    }
    times.percentile(50)
}

fn in_two_threads() -> f64 {
    let mut context = 0_u64;
    function(c"cuCtxGetCurrent")(&raw mut context as u64, 0);
    let barrier = std::sync::Barrier::new(2);
    let work = |cpu| {
        pin_to(cpu);
        function(c"cuCtxSetCurrent")(context, 0);
        let cycle = cycler(SMALL_BYTES);
        barrier.wait();
        turn(1000, cycle)
    };
    std::thread::scope(|scope| {
        let other = scope.spawn(|| work(1));
        f64::midpoint(work(0), other.join().unwrap())
    })
}

/// Moves a thread to the first or the second of the CPUs that the benchmark may use.
pub fn pin(thread: Option<rustix::process::Pid>, place: usize) {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
    static ALLOWED: std::sync::LazyLock<Vec<usize>> = std::sync::LazyLock::new(|| {
        let allowed = sched_getaffinity(None).unwrap();
        (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect()
    });
    let mut one = CpuSet::new();
    one.set(ALLOWED[place % ALLOWED.len()]);
    // The thread may have ended.
    let _ = sched_setaffinity(thread, &one);
}

fn pin_to(place: usize) {
    pin(None, place);
}

/// Never ends. It keeps 30 connections full of queries, and reads the answers.
fn flood() -> f64 {
    let packet = |words: [u64; 5]| words.map(u64::to_le_bytes).concat();
    let (hello, query) = (packet([1 << 32 | 1, 0, 0, u64::MAX, 0]), packet([2, 1, 0, u64::MAX, 0]));
    let connect = |_| {
        let mut connection = serve::connect("clients/socket").unwrap();
        connection.write_all(&hello).unwrap();
        connection
    };
    let mut connections: Vec<_> = (0..30).map(connect).collect();
    loop {
        for connection in &mut connections {
            (0..50).for_each(|_| connection.write_all(&query).unwrap());
        }
        for connection in &mut connections {
            (0..50).for_each(|_| assert_ne!(connection.read(&mut [0; 64]).unwrap(), 0));
        }
    }
}

/// Never ends. It connects, sends rubbish and hangs up.
fn pester() -> f64 {
    loop {
        let _ = serve::connect("clients/socket").unwrap().write_all(b"{rubbish");
    }
}

pub fn obey() {
    for order in std::io::stdin().lines().map(Result::unwrap) {
        let (verb, number) = order.split_once(' ').unwrap_or((&order, "0"));
        let number: u32 = number.parse().unwrap();
        let time = match verb {
            "ready" => 0.0,
            "pin" => nanoseconds(|| pin_to(number as usize)),
            "cuda" => nanoseconds(start_cuda),
            "hold" => {
                let allocate = allocator();
                nanoseconds(|| (0..number).for_each(|_| _ = allocate(SMALL_BYTES)))
            }
            "small" => turn(number, cycler(SMALL_BYTES)),
            "threads" => in_two_threads(),
            "large" => turn(1, cycler(u64::from(number) * MIB)),
            "launch" => turn(1000, launcher()),
            "info" => {
                let (info, mut words) = (function(c"cuMemGetInfo_v2"), [0_u64; 2]);
                let [free, total] = words.each_mut().map(|word| std::ptr::from_mut(word) as u64);
                turn(1, || info(free, total))
            }
            "getppid" => turn(100, || _ = rustix::process::getppid()),
            "ioctl" => turn(100, || _ = rustix::io::ioctl_fionread(std::io::stdin())),
            "flood" => flood(),
            "pester" => pester(),
            other => panic!("unknown order {other}"),
        };
        println!("{time}");
    }
}
