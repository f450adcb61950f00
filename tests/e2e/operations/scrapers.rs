//! The monitor's HTTP port, with callers that are slow, many or mistaken.

use std::io::{Read, Write};
use std::net::TcpStream;

use memwarden_tests::serve::get;
use memwarden_tests::{MIB, PATIENCE, assert_contains};

use crate::harness::{Case, World, case};

pub fn cases() -> Vec<Case> {
    vec![
        case!(idle_connections_are_bounded_and_keep_no_one_out),
        case!(many_scrapers_at_once_each_get_a_whole_answer),
        case!(a_wrong_request_is_told_so),
    ]
}

fn send(address: &str, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    // The server may hang up on a request before it has all of it.
    let _ = stream.write_all(request.as_bytes());
    stream
}

/// All that comes until the server hangs up, which it must.
fn rest(mut stream: TcpStream) -> String {
    let mut text = String::new();
    if let Err(error) = stream.read_to_string(&mut text) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    text
}

fn idle_connections_are_bounded_and_keep_no_one_out(world: &World) {
    let (serve, mut job) = (world.serve(), world.job("--gpu-memory 1G"));
    let descriptors =
        || std::fs::read_dir(format!("/proc/{}/fd", serve.process.id())).unwrap().count();
    let before = descriptors();
    let mut idle: Vec<_> =
        (0..120).map(|_| send(&serve.address, "GET /metrics HTTP/1.1\r\nHost: ")).collect();
    assert_eq!(get(&serve.address, "/healthz"), "ok\n");
    assert!(descriptors() < before + 75, "{} after {before}", descriptors());
    assert!(job.cuda().alloc(100 * MIB).is_ok());
    assert_contains(&serve.scrape(), "memwarden_gpu_memory_limit_bytes{");
    // The first was pushed out. The last is closed only by its time limit.
    assert_eq!([idle.remove(0), idle.pop().unwrap()].map(rest), ["", ""]);
}

fn many_scrapers_at_once_each_get_a_whole_answer(world: &World) {
    let serve = world.serve();
    let request = "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n";
    // These hang up before their answer.
    (0..20).for_each(|_| drop(send(&serve.address, request)));
    let scrapers: Vec<_> = (0..40).map(|_| send(&serve.address, request)).collect();
    for answer in scrapers.into_iter().map(rest) {
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        assert_contains(&answer, "\nprocess_start_time_seconds ");
    }
}

fn a_wrong_request_is_told_so(world: &World) {
    let serve = world.serve();
    let ask = |request: &str| rest(send(&serve.address, request));
    assert_contains(&ask("GET / HTTP/1.1\r\n\r\n"), "404 Not Found");
    assert_contains(&ask("GET /metric HTTP/1.1\r\n\r\n"), "serves /metrics and /healthz");
    assert_contains(&ask("POST /metrics HTTP/1.1\r\n\r\n"), "405 Method Not Allowed");
    assert_contains(&ask("hello\r\n\r\n"), "400 Bad Request");
    let endless = ask(&format!("GET /metrics HTTP/1.1\r\nCookie: {}\r\n\r\n", "x".repeat(1 << 16)));
    assert!(!endless.contains("200 OK"), "{endless}");
    assert!(ask("HEAD /healthz HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
    assert_contains(&get(&serve.address, "/metrics?x=1"), "memwarden_build_info");
}
