//! `rdma-bandwidth` with bad options, with options that differ, and with peers that misbehave.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;

use crate::bandwidth::pair;
use crate::process::{Process, client_of_imitation, default_gid, free_port};

/// A sound peer's version, page size, cache line and MTU.
const OPENING: &[u8; 26] = b"6.06\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x10\0\0\0\0\x405\0";

/// Starts a server, and sends it these bytes as its client.
fn server_that_hears(options: &str, bytes: &[u8]) -> (Process, TcpStream) {
    let (server, port) = Process::serve(&format!("rdma-bandwidth {options}"));
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    stream.write_all(bytes).unwrap();
    (server, stream)
}

/// A key for the port's own GID, with a queue pair that does not exist.
fn key(reads: u16) -> Vec<u8> {
    let gid = String::from_iter(default_gid().gid.0.map(|byte| format!("{byte:02x}:")));
    format!("0000:{reads:04x}:fffff0:000001:00000000:0000000000000000:{gid}00000000:\0").into()
}

/// Starts a write server, and takes it to where it waits for the end of the traffic.
fn server_awaiting_traffic(options: &str) -> (Process, TcpStream) {
    let (server, mut stream) = server_that_hears(options, &[&OPENING[..], &key(1).repeat(3)].concat());
    stream.read_exact(&mut [0; 26 + 3 * 108]).unwrap();
    (server, stream)
}

#[test]
fn bad_options_are_refused_at_once() {
    for (options, part) in [
        ("--op atomic", "write, read, send"),
        ("-s 0", "at least 1"),
        ("-s 3G", "2G"),
        ("-n 0", "at least 1"),
        ("-t 65536", "65535"),
        ("-a -s 64", "cannot be used with"),
        ("-a -D 5", "cannot be used with"),
        ("-q 0", "at least 1"),
        ("-m 1500", "1500"),
        ("-S 16", "15"),
        ("-c UD", "lacks every transport but RC"),
        ("-F --use_cuda=0", "lacks the option --use_cuda"),
        ("--run_infinitely", "lacks the option --run_infinitely"),
        ("-aI 220", "lacks the option -I"),
    ] {
        Process::start(&format!("rdma-bandwidth {options}")).refuses(part);
    }
    for (options, part) in [("-d none", "none"), ("-i 9", "port"), ("-x 200", "200"), ("-R -d none", "none")]
    {
        Process::start(&format!("rdma-bandwidth -p {} {options}", free_port())).fails(&["set-up", part]);
    }
}

#[test]
fn a_missing_server_is_named() {
    let line = format!("rdma-bandwidth -p {}", free_port());
    Process::start(&format!("{line} localhost")).fails(&["start the server first", "-R to both ends"]);
    Process::start(&format!("{line} -R {}", default_gid().gid.to_ip()))
        .fails(&["nothing listens", "-R to both ends"]);
}

#[test]
fn options_that_differ_fail_with_the_remedy() {
    for (server, client, cause) in
        [("-s 8K", "-s 16K", "REM_ACCESS_ERR"), ("--op read", "--op write", "WRITE")]
    {
        let (server, client) = pair(&format!("rdma-bandwidth {server}"), &format!("rdma-bandwidth {client}"));
        client.fails(&["message 1 of 5000", cause, "the same --op, --size"]);
        server.fails(&["hung up", "the same --op, --size"]);
    }
    let (server, _client) = pair("rdma-bandwidth --op send -s 64", "rdma-bandwidth --op send -s 32");
    server.fails(&["sent 32 bytes, not 64", "the same --op, --size"]);
    let (server, _client) =
        pair("rdma-bandwidth --op send -s 64 -n 6 --timeout 5", "rdma-bandwidth --op send -s 64 -n 5");
    server.fails(&["message 6 of 6", "timed out after 5s", "--iters"]);
}

#[test]
fn another_number_of_queue_pairs_is_named_at_both_ends() {
    for operation in ["write", "send"] {
        let line = format!("rdma-bandwidth --op {operation} -n 5");
        let (server, client) = pair(&format!("{line} -q 2"), &format!("{line} -q 3"));
        client.fails(&["the peer has -q 2, not -q 3"]);
        server.fails(&["the peer has more queue pairs", "-q"]);
    }
    let (server, _stock) = pair("rdma-bandwidth", &format!("ib_write_bw -F -q 2 -x {}", default_gid().index));
    server.fails(&["the peer has more queue pairs"]);
    let (server, _client) = pair("rdma-bandwidth -R -q 2 --timeout 5", "rdma-bandwidth -R");
    server.fails(&["the peer's next queue pair", "-q"]);
}

#[test]
fn one_direction_against_two_is_never_a_success() {
    test_support::needs!(AccessFence);
    for operation in ["write", "read"] {
        let line = format!("rdma-bandwidth --op {operation} -n 5");
        for (server, client) in [("-b", ""), ("", "-b")] {
            let (server, client) = pair(&format!("{line} {server}"), &format!("{line} {client}"));
            [client, server].into_iter().for_each(|end| end.fails(&["-q and -b"]));
        }
    }
    let (_server, client) =
        pair("rdma-bandwidth --op send -s 8 -D 0.5", "rdma-bandwidth --op send -s 8 -D 0.5 -b");
    client.fails(&["moved nothing one way", "-q and -b"]);
    let (server, _stock) =
        pair("rdma-bandwidth -n 5", &format!("ib_write_bw -F -b -n 5 -x {}", default_gid().index));
    server.fails(&["hung up instead of sending its report", "-q and -b"]);
}

#[test]
fn a_damaged_handshake_is_refused_by_its_part() {
    let changed = |at: usize, bytes: &[u8]| [&OPENING[..at], bytes, &OPENING[at + bytes.len()..]].concat();
    let then = |key: &[u8]| [&OPENING[..], key].concat();
    for (bytes, part) in [
        (changed(0, b"GET "), "not perftest's version"),
        (changed(0, b"5.60"), "5.70 or later"),
        (changed(16, &[0xff; 4]), "cycle buffer of 4294967295 bytes; the limit is 1048576"),
        (changed(20, &[0x7f; 4]), "cache line"),
        (changed(24, b"9"), "not an MTU"),
        (then(&[b'x'; 108]), "not perftest's key"),
        (then(b"0001:0001:000011:000001:00000000:0000000000000000:00000000\0"), "both ends need GIDs"),
        (then(&key(0)), "takes no READs"),
    ] {
        let (server, _stream) = server_that_hears("--op read", &bytes);
        server.fails(&["handshake with 127.0.0.1", part]);
    }
}

#[test]
fn an_impossible_report_is_refused() {
    let (server, mut stream) = server_awaiting_traffic("");
    stream.write_all(&[&key(1)[..], &[0xff; 40]].concat()).unwrap();
    server.fails(&["the peer reports", "which cannot be"]);
}

#[test]
fn no_silent_peer_is_awaited_for_ever() {
    let (client, _stream) = client_of_imitation("rdma-bandwidth --timeout 0.5");
    client.fails(&["timed out after 500ms waiting for its version"]);
    let (server, _stream) = server_awaiting_traffic("--traffic-timeout 0.2");
    server.fails(&["timed out after 200ms", "--traffic-timeout"]);
}

#[test]
fn a_peer_that_dies_in_the_traffic_is_noticed() {
    for options in ["", "-R"] {
        let line = format!("rdma-bandwidth -a -n 1000 {options}");
        let (server, mut client) = pair(&line, &line);
        client.await_line("messages/sec");
        client.signal(Signal::SIGKILL);
        server.fails(&["hung up instead of sending the end of its traffic"]);
    }
    let (server, mut client) = pair("rdma-bandwidth -a -n 1000", "rdma-bandwidth -a -n 1000");
    client.await_line("messages/sec");
    server.signal(Signal::SIGKILL);
    client.fails(&["of 1000: WRITE"]);
}
