//! `cm-pingpong`, against itself and imitations of other programs.

use std::net::SocketAddr;

use async_io::block_on;
use nix::sys::signal::Signal;
use rdma_async::{Connection, ErrorKind, Listener, Options, RemoteRegion, RetryCount};
use serde_json::Value;

use crate::process::{Process, default_gid};

pub const ECHO: u32 = u32::from_be_bytes([2, 0, 0, 0]);
const MIB: usize = 1 << 20;

pub fn any_port() -> SocketAddr {
    (default_gid().gid.to_ip(), 0).into()
}

fn server(options: &str) -> (Process, String) {
    let mut server = Process::start(&format!("cm-pingpong --listen {} {options}", any_port()));
    let address = server.await_line("listening on");
    (server, address)
}

fn client(address: impl std::fmt::Display, options: &str) -> Process {
    Process::start(&format!("cm-pingpong {address} {options}"))
}

fn options(private_data: &[u8]) -> Options {
    Options::new().timeout(std::time::Duration::from_secs(90)).private_data(private_data).receive_depth(1)
}

fn connect(address: &str, private_data: &[u8]) -> rdma_async::Result<Connection> {
    block_on(Connection::connect_with(address, &options(private_data)))
}

#[test]
fn one_server_serves_every_operation_at_once_beside_a_frozen_client() {
    let (_server, address) = server("");
    let mut frozen = client(&address, "-n 4000000000");
    frozen.await_line("remote address");
    frozen.signal(Signal::SIGSTOP);
    let cases = [
        ("SEND -s 0", "send", 0),
        ("send -s 1M", "send", 6 * MIB),
        ("RDMA_WRITE -s 1", "write", 3),
        ("Write -s 1M", "write", 3 * MIB),
        ("RDMA_READ -s 1M", "read", 3 * MIB),
        ("cas", "cas", 24),
        ("fetch-add -s 8", "fetch-add", 24),
    ];
    let clients =
        cases.map(|(op, ..)| client(&address, &format!("-n 3 --json --each --histogram --op {op}")));
    for (client, (_, op, bytes)) in clients.into_iter().zip(cases) {
        let report: Value = serde_json::from_str(&client.succeeds()).unwrap();
        assert!(report["op"] == op && report["bytes"] == bytes && report["remote"] == *address, "{report}");
        assert!(report["each_nsec"].as_array().unwrap().len() == 3 && report["histogram"].is_array());
    }
}

#[test]
fn a_server_for_one_client_exits_after_it_and_both_print_its_address() {
    let (server, address) = server("--once");
    let mut client = client(&address, &format!("--source {} -n 7 --each", any_port().ip()));
    let local = client.await_line("local address:");
    assert_eq!(client.await_line("remote address:"), address);
    assert_ne!(local, address);
    assert_eq!(client.succeeds().lines().filter(|line| line.parse::<u64>().is_ok()).count(), 7);
    assert_eq!(server.succeeds(), format!("{local} connected for send\n{local} left\n"));
}

#[test]
fn the_server_echoes_to_an_rdma_client_by_plain_sends() {
    let (server, address) = server("--once");
    let options = options(&[]).receive_len(MIB).rnr_retries(RetryCount::new(1).unwrap());
    block_on(async {
        let connection = Connection::connect_with(&address, &options).await.unwrap();
        assert!(connection.peer_private_data().iter().all(|&byte| byte == 0));
        for size in [1, MIB] {
            let message: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            connection.send(&message).immediate(ECHO).await.unwrap();
            let echo = connection.recv().await.unwrap();
            assert!(*echo == *message && echo.immediate().is_none());
        }
    });
    server.succeeds();
}

#[test]
fn a_wrong_echo_fails_the_client() {
    let listener = block_on(Listener::bind_with(any_port(), &options(&[]))).unwrap();
    for (reply, cause) in [(&[0; 64][..], "invalid data: byte 1 "), (&[0; 5], "the echo has 5 bytes, not 64")]
    {
        let client = client(listener.local_addr(), "");
        let (connection, _) = block_on(listener.accept()).unwrap();
        block_on(connection.recv()).unwrap();
        // The client may be gone before it acknowledges this.
        let _ = block_on(connection.send(reply));
        client.fails(&["round trip 1 of 1000: ", cause]);
    }
}

#[test]
fn another_program_cannot_serve_one_sided_operations_and_a_silent_one_times_out() {
    let listener = block_on(Listener::bind_with(any_port(), &options(&[]))).unwrap();
    for (options, cause) in
        [("--op read", "not cm-pingpong"), ("--timeout 4", "1 of 1000: timed out after 4s")]
    {
        let client = client(listener.local_addr(), options);
        let _connection = block_on(listener.accept()).unwrap();
        client.fails(&[cause]);
    }
}

#[test]
fn a_wrong_immediate_or_silence_ends_a_connection() {
    let (strict, address) = server("--once");
    let connection = connect(&address, &[]).unwrap();
    let _ = block_on(connection.send(b"x").immediate(2));
    strict.fails(&["serving ", "immediate is 0x00000002, not 0x02000000"]);

    let (impatient, address) = server("--once --timeout 2");
    let _connection = connect(&address, &[]).unwrap();
    impatient.fails(&["serving ", "timed out after 2s"]);
}

#[test]
fn requests_beyond_the_limits_are_rejected_with_a_reason() {
    let (_server, address) = server("");
    for (request, reason) in [
        (&b"CMPP\x01\x01\x00\x10\x00\x01"[..], "from 1 to 1048576"),
        (b"CMPP\x02\x01\x00\x00\x00\x01", "version 2"),
        (b"CMPP\x01\x09\x00\x00\x00\x01", "operation 9"),
        (b"hello", "another protocol"),
    ] {
        let error = connect(&address, request).unwrap_err();
        assert!(error.kind() == ErrorKind::Rejected && error.to_string().contains(reason), "{error}");
    }
    client(&address, "-n 1").succeeds();
}

#[test]
fn the_client_after_the_256th_is_rejected() {
    let (_server, address) = server("");
    let options = options(b"CMPP\x01\x04\0\0\0\x08");
    let connect = |_| block_on(Connection::connect_with(&address, &options)).unwrap();
    let _held: Vec<_> = (0..256).map(connect).collect();
    client(&address, "").fails(&["connecting: ", "has its 256 clients"]);
}

#[test]
fn a_client_cannot_reach_the_memory_of_another() {
    let (_server, address) = server("");
    let [owner, other] = [(); 2].map(|()| connect(&address, b"CMPP\x01\x04\0\0\0\x08").unwrap());
    block_on(async {
        let region = RemoteRegion::from_bytes(&owner.recv().await.unwrap()).unwrap();
        other.recv().await.unwrap();
        assert!(other.fetch_and_add(region, 1).await.is_err());
        assert_eq!(owner.fetch_and_add(region, 1).await.unwrap(), 0);
    });
}

#[test]
fn a_quiet_one_sided_client_outlives_the_probes() {
    let (_server, address) = server("--timeout 2");
    let quiet = connect(&address, b"CMPP\x01\x04\0\0\0\x08").unwrap();
    let region = RemoteRegion::from_bytes(&block_on(quiet.recv()).unwrap()).unwrap();
    // Each of these is dropped after a timeout's silence.
    for _ in 0..2 {
        assert_eq!(
            block_on(connect(&address, &[]).unwrap().recv()).unwrap_err().kind(),
            ErrorKind::Disconnected
        );
    }
    assert_eq!(block_on(quiet.fetch_and_add(region, 1)).unwrap(), 0);
}

#[test]
fn a_killed_server_fails_its_client() {
    let (server, address) = server("");
    let mut client = client(&address, "--op cas -n 4000000000");
    client.await_line("remote address");
    server.signal(Signal::SIGKILL);
    client.fails(&["round trip "]);
}

#[test]
fn bad_addresses_and_options_name_their_cause() {
    client(SocketAddr::new(any_port().ip(), 9), "").fails(&["connecting: ", ":9"]);
    Process::start("cm-pingpong --listen 192.0.2.1").fails(&["listening: "]);
    client("192.0.2.1:9", "-s 2M").refuses("1048576");
    client("192.0.2.1:9", "--op cas -s 64").refuses("always 8");
    client("192.0.2.1:9", "--op swap").refuses("fetch-add");
    client("192.0.2.1:9", "--once").refuses("--once");
}
