//! Every way for `rc-pingpong` and `ud-pingpong` to fail.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use nix::sys::signal::Signal;
use rdma_async::{Connection, Endpoint, Mtu, Options};
use rdma_core_safe::{QueuePairNumber, SequenceNumber};

use crate::process::{Process, VARIANTS, client_of_imitation, default_gid, free_port, pair};

fn address(number: u32, sequence: u32) -> Vec<u8> {
    let gid = u128::from_be_bytes(default_gid().gid.0);
    format!("0000:{number:06x}:{sequence:06x}:{gid:032x}\0").into_bytes()
}

/// Shakes hands with a program of ours, in either role.
fn imitate_peer(mut stream: &TcpStream) -> Connection {
    let connection: Connection =
        Connection::unconnected(&Options::new().mtu(Mtu::new(1024).unwrap())).unwrap();
    let own = connection.endpoint().unwrap();
    stream.write_all(&address(own.queue_pair.get(), own.sequence.get())).unwrap();
    let mut text = [0; 52];
    stream.read_exact(&mut text).unwrap();
    let field = |at: usize| u32::from_str_radix(str::from_utf8(&text[at..at + 6]).unwrap(), 16).unwrap();
    let mut peer = Endpoint::new(own.path, QueuePairNumber::new(field(5)).unwrap());
    peer.sequence = SequenceNumber::new(field(12)).unwrap();
    connection.connect_to(&peer).unwrap();
    connection
}

#[test]
fn a_damaged_byte_fails_a_checking_server() {
    let (server, port) = Process::serve("rc-pingpong -e -c -s 100");
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let connection = imitate_peer(&stream);
    stream.write_all(b"done\0").unwrap();
    let mut message = [0x7b; 100];
    async_io::block_on(connection.send(&message)).unwrap();
    assert_eq!(*async_io::block_on(connection.recv()).unwrap(), message);
    message[99] = 0x7a;
    // The server may be gone before it acknowledges this.
    let _ = async_io::block_on(connection.send(&message));
    server.fails(&["round trip 2 of 1000: invalid data: byte 99 is 0x7a, not 0x7b"]);
}

#[test]
fn a_stale_reply_fails_a_checking_client() {
    let (client, stream) = client_of_imitation("rc-pingpong -e -c");
    let connection = imitate_peer(&stream);
    async_io::block_on(async {
        let first = connection.recv().await.unwrap();
        connection.send(&first[..]).await.unwrap();
        connection.recv().await.unwrap();
        let _ = connection.send(&first[..]).await;
    });
    client.fails(&["round trip 2 of 1000: invalid data: byte 1 "]);
}

#[test]
fn mismatched_sizes_fail_both_ends() {
    for variant in VARIANTS {
        for (ours, theirs) in [(100, 1000), (1000, 100)] {
            let (server, client) = pair(&format!("{variant} -s {ours}"), &format!("{variant} -s {theirs}"));
            server.fails(&["round trip 1 of 1000: ", "the same --size"]);
            client.fails(&["round trip 1 of 1000: ", "--size"]);
        }
    }
}

#[test]
fn the_end_with_more_iterations_fails() {
    for variant in ["rc-pingpong", "ud-pingpong -e"] {
        let (few, many) = (format!("{variant} -n 2"), format!("{variant} -n 3 --timeout 3"));
        let (server, client) = pair(&many, &few);
        client.succeeds();
        server.fails(&["round trip 3 of 3: ", "fewer --iters"]);
        let (server, client) = pair(&few, &many);
        server.succeeds();
        client.fails(&["round trip 3 of 3: ", "fewer --iters"]);
    }
}

#[test]
fn a_killed_server_fails_its_client() {
    for variant in ["rc-pingpong -e", "ud-pingpong"] {
        let line = format!("{variant} -n 4000000000");
        let (server, mut client) = pair(&line, &format!("{line} --timeout 3"));
        client.await_line("remote address");
        server.signal(Signal::SIGKILL);
        client.fails(&["round trip ", "the peer "]);
    }
}

#[test]
fn a_lost_datagram_times_out() {
    let (client, mut stream) = client_of_imitation("ud-pingpong -e --timeout 2");
    stream.write_all(&address(0xff_fff0, 0)).unwrap();
    client.fails(&["round trip 1 of 1000: timed out after 2s; a datagram was lost"]);
}

#[test]
fn a_bad_handshake_is_shown_escaped() {
    let cases: [(&[u8], &str); 4] = [
        (b"", "hung up instead of sending its address"),
        (b"\x1b[2J\n", r#"it sent only "\x1b[2J\n""#),
        (&[b'z'; 52], "which is not a pingpong's address"),
        (&[&address(0x11, 0)[..], b"nope\0"].concat(), r#""nope\x00", which is not "done""#),
    ];
    for (bytes, cause) in cases {
        let (server, port) = Process::serve("rc-pingpong");
        let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.write_all(bytes).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        server.fails(&["handshake with 127.0.0.1:", cause]);
    }
}

#[test]
fn a_silent_handshake_times_out() {
    let (client, _stream) = client_of_imitation("rc-pingpong --timeout 1");
    let (server, port) = Process::serve("ud-pingpong --timeout 1");
    let _stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    for end in [client, server] {
        end.fails(&["handshake with ", "timed out after 1s waiting for its address"]);
    }
}

#[test]
fn a_stock_peer_without_a_gid_is_told_to_use_one() {
    for transport in ["rc", "ud"] {
        let (ours, stock) = (format!("{transport}-pingpong"), format!("ibv_{transport}_pingpong -e"));
        pair(&ours, &stock).0.fails(&["connecting the queue pair: ", "-g"]);
        let (_server, client) = pair(&stock, &ours);
        client.fails(&["-g"]);
    }
}

#[test]
fn set_up_failures_name_their_cause() {
    let (_server, taken) = Process::serve("rc-pingpong");
    for (line, parts) in [
        ("rc-pingpong -d absent0", ["set-up: ", "absent0"]),
        ("rc-pingpong -i 9", ["set-up: ", "9"]),
        ("rc-pingpong -e -g 200", ["set-up: ", "usable: "]),
        ("ud-pingpong -s 4097", ["set-up: ", "limited to the MTU"]),
        (&format!("rc-pingpong -p {taken}"), ["listening on TCP port", "in use"]),
        (&format!("rc-pingpong -p {} localhost", free_port()), ["connecting to localhost", "refused"]),
    ] {
        Process::start(line).fails(&parts);
    }
}

#[test]
fn other_stock_options_and_bad_values_are_refused_by_name() {
    for option in ["-o", "--iodp", "-P", "--ts", "-j", "--new_send", "--mtu=1500", "--sl=16", "--iters=0"] {
        Process::start(&format!("rc-pingpong {option}")).refuses(option.split('=').next().unwrap());
    }
    Process::start("ud-pingpong -m 1024").refuses("-m (--mtu) is not supported");
}
