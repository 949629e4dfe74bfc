//! A bad link, a dead link and a removed device.

use std::cell::Cell;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryFutureExt, join};
use rdma_async::transport::Rc;
use rdma_async::verbs::{self, Request, Status};
use rdma_async::{
    Access, AckTimeout, Connection, DatagramSocket, DeviceEventKind, Error, ErrorKind, EventSubject, Exposed,
    Listener, Options, QueuePairState, Region, Resources, RetryCount, Transition,
};
use test_support::verbs::{Rig, end, take};

use crate::support::*;

async fn works(devices: &TwoDevices, options: &Options) {
    let (a, b) = devices.pair(options).await;
    assert_eq!(&futures::try_join!(b.recv(), a.send(b"works")).unwrap().0[..], b"works");
}

#[test]
fn the_source_address_chooses_the_device() {
    let devices = TwoDevices::take();
    run(async {
        let (a, b) = devices.pair(&options()).await;
        assert_eq!([&a, &b].map(|end| end.resources().context().name()), ["rxea", "rxeb"]);
        let addresses = [a.local_addr(), a.peer_addr(), b.local_addr(), b.peer_addr()];
        let expected = [TwoDevices::A, TwoDevices::B, TwoDevices::B, TwoDevices::A];
        assert_eq!(addresses.map(|address| address.unwrap().ip()), expected);

        let elsewhere = options_on(b.resources()).source(TwoDevices::A);
        let error = Connection::connect_with((TwoDevices::B, 1), &elsewhere).await.unwrap_err();
        assert!(error.to_string().contains("resources on rxeb: the address is on rxea"), "{error}");
    });
}

#[test]
fn a_closed_port_an_unused_address_and_a_silent_peer_are_different_errors() {
    let devices = TwoDevices::take();
    run(async {
        let options = options().source(TwoDevices::A);
        let failure =
            async |ip, options| Connection::connect_with((ip, 1), options).await.unwrap_err().kind();
        assert_eq!(failure(TwoDevices::B, &options).await, ErrorKind::Refused);
        assert_eq!(failure(TwoDevices::UNUSED, &options).await, ErrorKind::Unreachable);
        devices.netem("loss 100%");
        let hasty = options.clone().timeout(Duration::from_millis(300));
        assert_eq!(failure(TwoDevices::B, &hasty).await, ErrorKind::TimedOut);
    });
}

/// How Soft-RoCE on Linux 6.12 now and then fails a healthy queue pair as it repeats a long request.
pub const BAD_REPEAT: [Status; 2] = [Status::BadResponse, Status::LocalOperation];

/// Runs numbered rounds over a damaged link, on pairs from `connect`. A round asserts that whatever
/// succeeds is intact, and returns its errors.
///
/// An `excused` status may end one round, and one in a hundred more; no other failure may.
pub async fn endure<Pair>(
    devices: &TwoDevices,
    (damage, rounds, excused): (&str, usize, &[Status]),
    connect: impl AsyncFn() -> Pair,
    mut round: impl AsyncFnMut(&Pair, u64) -> Result<(), Vec<Error>>,
) -> Pair {
    let (mut numbers, mut failures, mut has_dropped) = (0..rounds as u64, 0, false);
    let drops = || !shell("tc -s qdisc show dev va").contains("dropped 0,");
    'connection: loop {
        let pair = connect().await;
        devices.netem(damage);
        for number in &mut numbers {
            let Err(errors) = round(&pair, number).await else { continue };
            has_dropped |= drops();
            let is_excused = |error: &Error| error.status().is_some_and(|status| excused.contains(&status));
            failures += 1;
            assert!(
                errors.iter().any(is_excused) && failures <= 1 + rounds / 100,
                "round {number}: {errors:?}"
            );
            devices.netem("");
            continue 'connection;
        }
        assert_eq!(has_dropped || drops(), damage.contains("loss"));
        return pair;
    }
}

/// The errors of two steps that ran together.
pub fn both<A, B>((a, b): (Result<A, Error>, Result<B, Error>)) -> Result<(A, B), Vec<Error>> {
    match (a, b) {
        (Ok(a), Ok(b)) => Ok((a, b)),
        (a, b) => Err(a.err().into_iter().chain(b.err()).collect()),
    }
}

pub const LOSSY: &str = "delay 1ms loss 5% duplicate 5% reorder 5%";

/// Seven retries are endless here, so bad luck cannot fail the connection.
pub fn stubborn(options: Options) -> Options {
    options.ack_timeout(ack_timeout(16)).retries(RetryCount::MAX)
}

/// A pair, and memory that the second end exposes.
async fn with_memory(devices: &TwoDevices, len: usize) -> (Connection, Connection, Exposed) {
    let (a, b) = devices.pair(&stubborn(options()).send_depth(8).receive_depth(8)).await;
    b.send(b"confirmed").await.unwrap();
    let memory = b.resources().expose(b.pool().zeroed(len).unwrap(), Access::REMOTE).unwrap();
    (a, b, memory)
}

#[test]
fn data_survives_loss_duplication_and_reordering() {
    let (devices, mut rng) = (TwoDevices::take(), rng());
    // Each connection has a counter of its own.
    let additions = Cell::new(0);
    let connect = async || {
        additions.set(0);
        with_memory(&devices, 8 + 8192).await
    };
    let round = async |(a, b, memory): &(Connection, Connection, Exposed), number| {
        let messages = [(); 8].map(|()| pattern(rng.usize(..=4096), rng.u64(..)));
        let read = async {
            for message in &messages {
                assert!(b.recv().await?[..] == message[..]);
            }
            Ok(())
        };
        both(join!(try_join_all(messages.iter().map(|message| a.send(message))), read))?;
        let (counter, area, bytes) =
            (memory.remote(), memory.remote().slice(8..).unwrap(), pattern(8192, number));
        let one_sided = async {
            a.write(&bytes, area).await?;
            assert!(a.read(a.pool().zeroed(8192)?, area).await?[..] == bytes);
            for _ in 0..2 {
                assert_eq!(a.fetch_and_add(counter, 1).await?, additions.replace(additions.get() + 1));
            }
            Ok(())
        };
        one_sided.await.map_err(|error| vec![error])
    };
    run(endure(&devices, (LOSSY, scaled(10), &BAD_REPEAT), connect, round));
}

/// Without the driver's guard, Soft-RoCE fails about one in ten of these.
#[test]
fn a_long_read_behind_a_write_survives_reordering() {
    let devices = TwoDevices::take();
    let round = async |(a, _, memory): &(Connection, Connection, Exposed), number| {
        let bytes = pattern(3000, number);
        memory.write_at(&bytes, 0).unwrap();
        let read = a.read(a.pool().zeroed(3000).unwrap(), memory.remote()).map_err(Error::from);
        assert!(both(join!(a.write(&bytes[..1], memory.remote()), read))?.1[..] == bytes);
        Ok(())
    };
    run(endure(
        &devices,
        ("delay 1ms reorder 15%", scaled(100), &BAD_REPEAT),
        async || with_memory(&devices, 3000).await,
        round,
    ));
}

#[test]
fn reads_and_atomics_behind_a_fence_survive_its_repetition() {
    let devices = TwoDevices::take();
    run(async {
        let (a, _b, memory) = with_memory(&devices, 1000).await;
        let remote = memory.remote();
        devices.netem("loss 100%");
        a.write(&7u64.to_ne_bytes(), remote).fenced().unsignalled().await.unwrap();
        a.write(b"quiet", remote.slice(8..).unwrap()).unsignalled().await.unwrap();
        let [short, long] = [8, 1000].map(|len| pending(a.read(a.pool().zeroed(len).unwrap(), remote)));
        let atomic = pending(a.fetch_and_add(remote, 0));
        devices.stop_losing();
        let (short, long, old) = soon(async { join!(short, long, atomic) }).await;
        assert_eq!(
            (&short.unwrap()[..], &long.unwrap()[8..13], old.unwrap()),
            (&7u64.to_ne_bytes()[..], &b"quiet"[..], 7)
        );
    });
}

#[test]
fn a_dead_link_fails_every_future_and_a_new_connection_works_afterwards() {
    let devices = TwoDevices::take();
    for silently in [true, false] {
        run(async {
            let hasty = options().ack_timeout(ack_timeout(50)).send_depth(2).source(TwoDevices::A);
            let (a, b) = pair_at(TwoDevices::B, &hasty, &options()).await;
            b.send(b"earlier").await.unwrap();
            let mut events = b.resources().events();
            if silently {
                devices.netem("loss 100%");
            } else {
                devices.cut();
                let event = loop {
                    match events.next().await.unwrap() {
                        event if event.kind == DeviceEventKind::PortDown => break event,
                        _ => {}
                    }
                };
                assert_eq!(event.subject, EventSubject::Port(1));
            }
            assert_eq!(&a.recv().await.unwrap()[..], b"earlier");
            let sends = join_all((0..4).map(|_| a.send(a.pool().zeroed(1000).unwrap())));
            let (receive, sends, closed) = join!(a.recv(), sends, a.close());
            assert_eq!(
                [receive.unwrap_err().kind(), closed.unwrap_err().kind()],
                [ErrorKind::Unreachable; 2]
            );
            for (error, buffer) in sends.into_iter().map(|send| send.unwrap_err().into_parts()) {
                assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::Unreachable, true));
            }
            drop((b, events));
            devices.repair();
            works(&devices, &options()).await;
        });
    }
}

#[test]
fn a_removed_device_fails_all_that_uses_it_and_works_when_it_is_back() {
    let devices = TwoDevices::take();
    let options = options().ack_timeout(AckTimeout::NEVER).send_depth(1).receive_depth(1);
    run(async {
        let wildcard = Listener::bind_with((Ipv4Addr::UNSPECIFIED, 0), &options).await.unwrap();
        let (a, b) = devices.pair(&options).await;
        let listener = Listener::bind_with((TwoDevices::B, 0), &options).await.unwrap();
        let socket = DatagramSocket::bind_with((TwoDevices::B, 0), &options).await.unwrap();
        let member = DatagramSocket::unbound(&options_on(b.resources())).unwrap();
        let membership = member.join_multicast([239, 1, 2, 4].into()).await.unwrap();
        b.send(b"fills it").await.unwrap();
        let sends = [(); 2].map(|()| pending(b.send(b.pool().zeroed(1000).unwrap())));

        let removal = devices.remove("rxeb");
        let (receive, accept, datagram, multicast) =
            soon(async { join!(b.recv(), listener.accept(), socket.recv_from(), member.recv_from()) }).await;
        for error in
            [receive.unwrap_err(), accept.unwrap_err(), datagram.unwrap_err(), multicast.unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::DeviceRemoved, "{error}");
        }
        for (error, buffer) in join_all(sends).await.into_iter().map(|send| send.unwrap_err().into_parts()) {
            assert_eq!((error.kind(), buffer.is_some()), (ErrorKind::DeviceRemoved, true));
        }
        drop((a, b, listener, socket, member, membership));
        removal.finishes().await;

        devices.repair();
        works(&devices, &options).await;
        let (address, client) =
            ((TwoDevices::B, wildcard.local_addr().port()), options.source(TwoDevices::A));
        futures::try_join!(Connection::connect_with(address, &client), wildcard.accept()).unwrap();
    });
}

#[test]
fn one_listener_holds_a_thousand_connections_with_traffic_on_all() {
    let _alone = alone();
    run_while_progressing(async |progress| {
        let small = || options().send_depth(2).receive_depth(2).receive_len(64);
        let shared = small().resources_from(Resources::builder().shared_receive_queue(256, 64));
        let (listener, options) = (Listener::bind_with((host(), 0), &shared).await.unwrap(), small());
        // Few connect at a time, so that none waits out its own timeout behind the others.
        let connect = |_| Connection::connect_with(listener.local_addr(), &options);
        let clients = futures::stream::iter(0..1000).map(connect).buffer_unordered(8).map(Result::unwrap);
        let servers = listener.incoming().take(1000).map(Result::unwrap).inspect(|_| progress.note());
        let (clients, servers): (Vec<_>, Vec<_>) = join!(clients.collect(), servers.collect());
        let echo = servers.iter().map(async |server| {
            for _ in 0..3 {
                server.send(server.recv().await.unwrap().into_buffer()).await.unwrap();
            }
        });
        let ask = clients.iter().zip(0u32..).map(async |(client, number)| {
            for round in 0..3 {
                let question = (number * 3 + round).to_be_bytes();
                client.send(&question).await.unwrap();
                assert_eq!(client.recv().await.unwrap()[..], question);
                progress.note();
            }
        });
        join!(join_all(echo), join_all(ask));
        progress.drop_each(clients);
        let ends = servers.iter().map(async |server| {
            assert_eq!(server.recv().await.unwrap_err().kind(), ErrorKind::Disconnected);
            progress.note();
        });
        join_all(ends).await;
        progress.drop_each(servers);
    });
}

#[test]
fn a_read_into_a_region_is_whole_or_fails_however_the_link_mangles_it() {
    const LEN: usize = 8192;
    let devices = TwoDevices::take();
    let rigs = ["rxea", "rxeb"].map(|name| Rig::on(verbs::Context::open_named(name).unwrap()));
    let connect = || {
        let ends = rigs.each_ref().map(|rig| end(rig.builder::<Rc>()));
        for (end, rig) in ends.iter().zip(&rigs) {
            end.modify(Transition::reset_to_init(&rig.port, Access::REMOTE)).unwrap();
        }
        for (end, peer) in ends.iter().zip(ends.iter().rev()) {
            end.modify(Transition::init_to_rtr(&peer.endpoint().unwrap())).unwrap();
            end.modify(Transition::rtr_to_rts().ack_timeout(ack_timeout(8)).retries(RetryCount::MAX))
                .unwrap();
        }
        ends
    };
    let theirs = Region::anonymous(&rigs[1].domain, LEN, Access::REMOTE).unwrap();
    let ours = Region::anonymous(&rigs[0].domain, LEN, Access::empty()).unwrap();
    let (mut ends, mut whole, mut found) = (connect(), 0, vec![0; LEN]);
    devices.netem("delay 1ms loss 5% duplicate 5% reorder 25%");
    for round in 0..scaled(150) as u64 {
        let bytes = pattern(LEN, round);
        ends[0].post_send(Request::write(rigs[0].bytes(&bytes), theirs.remote()), 0).unwrap();
        ends[0].post_send(Request::read_into(&ours, theirs.remote()), 1).unwrap();
        if take(ends[0].send_completions(), 2)[1].is_success() {
            ours.read_at(&mut found, 0).unwrap();
            assert!(found == bytes, "round {round} succeeded with the wrong bytes");
            whole += 1;
        }
        if ends.iter().any(|end| end.query().unwrap().state != QueuePairState::Rts) {
            ends = connect();
        }
    }
    assert!(whole > scaled(100), "only {whole} succeeded");
}
