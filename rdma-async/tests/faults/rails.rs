//! Rails between two processes, one over `rxe0` and one over the link that can be damaged. They have the default timeouts.

use std::net::SocketAddr;

use rdma_async::ErrorKind;
use rdma_async::rails::{Descriptor, Options, Peer, RailState, Rails};

use crate::kv_transfer;
use crate::setting::{server_address, start_client_of};
use crate::support::rails::{all_up, memory};
use crate::support::*;

const LEN: usize = 1 << 20;
/// A request for this many bytes never finishes.
const ENDLESS: u64 = 1 << 34;

fn open(devices: [&str; 2]) -> Rails {
    Rails::open_with(&Options::new().devices(devices)).unwrap()
}

/// Writes its memory for each ticket, and tells in a message how much the second rail has carried of that.
async fn send(address: SocketAddr) {
    let rails = open(["rxe0", "rxea"]);
    let peer = rails.connect(address).await.unwrap();
    let (_, local) = memory(&rails, &pattern(LEN, 1));
    let remote = Descriptor::from_bytes(&peer.recv().await.unwrap()).unwrap();
    while let Ok(request) = peer.recv().await {
        let [ticket, len] = [0, 1].map(|index| u64::from_le_bytes(request.as_chunks().0[index]));
        let before = peer.stats()[1].bytes_written;
        peer.write_batch(&local, &remote, (0..len / LEN as u64).map(|_| (0..LEN, 0)))
            .ticket(ticket)
            .await
            .unwrap();
        peer.send((peer.stats()[1].bytes_written - before).to_le_bytes()).await.unwrap();
    }
}

/// Runs the calling test again, and waits until that listens.
fn start_server_at(address: SocketAddr) -> Program {
    let server = start_client_of(address);
    run(until(|| shell("rdma resource show cm_id state LISTEN").contains(&address.to_string())));
    server
}

async fn request(peer: &Peer, len: u64) -> rdma_async::rails::Expected {
    let expected = peer.expect().unwrap();
    peer.send([expected.ticket().to_le_bytes(), len.to_le_bytes()].concat()).await.unwrap();
    expected
}

#[test]
fn a_stall_and_a_cut_cost_no_data_and_a_killed_senders_pages_become_quiet() {
    if let Some(address) = server_address() {
        return run(send(address));
    }
    let devices = TwoDevices::take();
    let rails = open(["rxe0", "rxeb"]);
    let (arena, target) = memory(&rails, &vec![0; LEN]);
    let poison = || arena.write_at(&vec![0xee; LEN], 0).unwrap();
    let is_poisoned = || contents(&arena) == vec![0xee; LEN];
    let listener = run(rails.listen((host(), 0))).unwrap();
    let sender = start_client_of(listener.local_addr());
    let peer = run(listener.accept()).unwrap();
    run(peer.send(target.descriptor().to_bytes())).unwrap();

    // It harms the link while the sender is at work, so that slices are caught on it.
    let transfer = async |harm: &dyn Fn()| {
        all_up(&peer, 2).await;
        let expected = request(&peer, 32 * LEN as u64).await;
        until(|| !is_poisoned()).await;
        harm();
        expected.await.unwrap();
        assert!(contents(&arena) == pattern(LEN, 1));
        poison();
        u64::from_le_bytes(peer.recv().await.unwrap().try_into().unwrap())
    };
    let failures = || peer.stats()[1].failures;
    poison();
    assert!(run(transfer(&|| {})) > 0);

    let change = |settings| _ = shell(&format!("tc qdisc change dev va root netem limit 100000 {settings}"));
    run(transfer(&|| change("delay 5s")));
    run(until(|| failures() >= 1));
    change("delay 0s");
    run(until(|| shell("tc -s qdisc show dev va").contains("backlog 0b")));
    assert!(is_poisoned());
    assert!(run(transfer(&|| {})) > 0);

    let before = failures();
    run(transfer(&|| devices.cut()));
    run(until(|| failures() > before));
    assert_eq!(peer.stats()[1].state, RailState::Down);

    let (cancelled, awaited) = run(async { (request(&peer, ENDLESS).await, peer.expect().unwrap()) });
    run(until(|| !is_poisoned()));
    drop(sender);
    assert_eq!(run(cancelled.cancel()).unwrap(), None);
    poison();
    assert!(matches!(run(awaited).unwrap_err().kind(), ErrorKind::Unreachable | ErrorKind::TimedOut));
    assert!(is_poisoned());
}

#[test]
fn a_client_soon_hears_that_its_server_was_killed() {
    if let Some(address) = server_address() {
        let listener = run(open(["rxe0", "rxe0"]).listen(address)).unwrap();
        let peer = run(listener.accept()).unwrap();
        run(peer.send("serving")).unwrap();
        panic!("{}", run(peer.closed()));
    }
    let _alone = alone();
    let address = SocketAddr::new(host(), 7471);
    let server = start_server_at(address);
    let peer = run(open(["rxe0", "rxe0"]).connect(address)).unwrap();
    assert_eq!(run(peer.recv()).unwrap(), b"serving");
    let expected = peer.expect().unwrap();
    drop(server);
    assert_eq!(run(expected).unwrap_err().kind(), ErrorKind::Disconnected);
}

#[test]
fn the_example_runs_as_two_programs_and_as_one() {
    if let Some(address) = server_address() {
        return run(kv_transfer::run(&["prefill", &address.to_string(), "rxe0", "rxea"])).unwrap();
    }
    let _devices = TwoDevices::take();
    let address = SocketAddr::new(host(), 7472);
    let prefill = start_server_at(address);
    run(kv_transfer::run(&["decode", &address.to_string(), "rxe0", "rxeb"])).unwrap();
    assert!(run(prefill.finishes_within(PATIENCE)).contains("1 passed"));
    run(kv_transfer::run(&["rxe0", "rxea:rxeb"])).unwrap();
}
