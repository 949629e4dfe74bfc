//! Managed connections on a bad link, with a dead peer or device, and their leaks.

use std::time::Duration;

use futures::future::try_join_all;
use futures::{AsyncReadExt, AsyncWriteExt, TryFutureExt, join, try_join};
use rdma_async::managed::{ByteStream, Connection, Listener, LoanEnd, Options, RemoteMemory};
use rdma_async::{Access, AckTimeout, ErrorKind};

use crate::counting::live_bytes;
use crate::leaks::cancel_after;
use crate::network::{BAD_REPEAT, LOSSY, both, endure, stubborn};
use crate::setting::{server_address, start_client_of};
use crate::support::managed::{options, pair_at, pour, works};
use crate::support::{self, *};

async fn across(options: &Options) -> (Connection, Connection) {
    let (a, b) = pair_at(TwoDevices::B, &options.clone().raw(|raw| raw.source(TwoDevices::A)), options).await;
    works(&a, &b).await;
    (a, b)
}

#[test]
fn messages_leases_and_streams_survive_loss_duplication_and_reordering() {
    let (devices, mut rng) = (TwoDevices::take(), rng());
    let options = options().raw(stubborn).window(4);
    let round = async |(a, b): &(Connection, Connection), number: u64| {
        let messages = [(); 10].map(|()| pattern(rng.usize(..=8192), rng.u64(..)));
        let read = async {
            for message in &messages {
                assert!(b.recv().await?[..] == message[..]);
            }
            Ok(())
        };
        both(join!(try_join_all(messages.iter().map(|message| a.send(message))), read))?;

        let bytes = pattern(5000, number);
        let borrow = async {
            let remote = b.request_memory(5000, Access::REMOTE).await?;
            remote.write(&bytes, 0).immediate(number as u32).await?;
            remote.hand_back()
        };
        let lend = async {
            assert_eq!(a.recv_immediate().await?, number as u32);
            assert!(a.recv_handed_back().await?[..] == bytes);
            Ok(())
        };
        both(join!(borrow, lend))?;

        let (mut from, mut to) = (ByteStream::new(a.clone()), ByteStream::new(b.clone()));
        let bytes = pattern(rng.usize(..20_000), number);
        let mut read = vec![0; bytes.len()];
        let write = async { from.write_all(&bytes).await.and(from.flush().await) };
        let (written, filled) = join!(write, to.read_exact(&mut read));
        both([written, filled].map(|result| result.map_err(|error| error.downcast().unwrap())).into())?;
        assert!(read == bytes);
        Ok(())
    };
    run(async {
        let connect = async || across(&options).await;
        let (a, b) = endure(&devices, (LOSSY, scaled(5), &BAD_REPEAT), connect, round).await;
        // Half-closing ends a stream for good, so it comes last.
        let (mut from, mut to) = (ByteStream::new(a.clone()), ByteStream::new(b.clone()));
        pour(&mut from, &mut to, &pattern(200, 0), &mut support::rng()).await;
        // Nothing is left to retry when the test ends.
        devices.stop_losing();
        try_join!(a.close(), b.close()).unwrap();
    });
}

#[test]
fn a_read_does_not_see_the_next_write_though_a_loss_repeats_it() {
    let (devices, len) = (TwoDevices::take(), grown(4096));
    let connect = async || {
        let (a, b) = across(&options().raw(stubborn)).await;
        let remote = a.request_memory(len, Access::REMOTE).await.unwrap();
        (a, b, remote)
    };
    let round = async |(a, _, remote): &(Connection, Connection, RemoteMemory), number| {
        let (old, new) = (pattern(len, 2 * number), pattern(len, 2 * number + 1));
        remote.write(&old, 0).await.map_err(|error| vec![error])?;
        let read = remote.read(a.pool().zeroed(len).unwrap(), 0).err_into();
        assert!(both(join!(read, remote.write(&new, 0)))?.0[..] == old);
        Ok(())
    };
    run(async {
        let (a, b, _remote) =
            endure(&devices, ("delay 1ms loss 5%", grown(30), &BAD_REPEAT), connect, round).await;
        devices.stop_losing();
        try_join!(a.close(), b.close()).unwrap();
    });
}

#[test]
fn long_transfers_on_a_slow_link_outlast_every_deadline() {
    let devices = TwoDevices::take();
    run(async {
        let period = Duration::from_secs(1);
        let (a, b) =
            across(&options().keep_alive(Some(period)).raw(|raw| raw.ack_timeout(ack_timeout(4000)))).await;
        let (remote, bytes) = (a.request_memory(2 << 20, Access::REMOTE).await.unwrap(), pattern(2 << 20, 1));
        // Each transfer takes over four periods, and keep-alive allows three of silence.
        devices.netem("rate 4mbit");
        remote.write(&bytes, 0).await.unwrap();
        let (sent, received) = join!(a.send(&bytes), b.recv());
        assert!(sent.and(received).unwrap()[..] == bytes);
        try_join!(a.close(), b.close()).unwrap();
    });
}

/// Starts every kind of future on a connection whose window is 1, and whose peer never reads. After
/// `fault`, each must fail with `kind` and give its buffer back.
async fn everything_fails<T>(connection: Connection, kind: ErrorKind, fault: impl FnOnce() -> T) -> T {
    let buffer = |len| connection.pool().zeroed(len).unwrap();
    let remote = connection.request_memory(8, Access::REMOTE).await.unwrap();
    let mut loan = connection.lend(buffer(8), Access::REMOTE).await.unwrap();
    connection.send(b"fills the window").await.unwrap();
    let sends = [8, 5000].map(|len| pending(connection.send(buffer(len))));
    let (mut stream, mut byte) = (ByteStream::new(connection.clone()), [0]);
    let waits = (
        pending(connection.recv()),
        pending(connection.recv_lent()),
        pending(connection.recv_immediate()),
        pending(connection.recv_handed_back()),
        pending(stream.read(&mut byte)),
    );
    let fault = fault();
    let errors = soon(async { join!(waits.0, waits.1, waits.2, waits.3, waits.4) }).await;
    let mut errors = vec![
        errors.0.unwrap_err(),
        errors.1.unwrap_err(),
        errors.2.unwrap_err(),
        errors.3.unwrap_err(),
        errors.4.unwrap_err().downcast().unwrap(),
        stream.write(b"late").await.unwrap_err().downcast().unwrap(),
        remote.renew().await.unwrap_err(),
        remote.write(b"late", 0).await.unwrap_err(),
        connection.drain().await.unwrap_err(),
        connection.close().await.unwrap_err(),
    ];
    for send in sends {
        let (error, buffer) = send.await.unwrap_err().into_parts();
        assert!(buffer.is_some());
        errors.push(error);
    }
    assert!(errors.iter().all(|error| error.kind() == kind), "{errors:?}");
    assert_eq!(loan.ended().await.unwrap().1, LoanEnd::Disconnected);
    fault
}

#[test]
fn keep_alive_notices_a_dead_link_and_a_new_connection_works_afterwards() {
    let devices = TwoDevices::take();
    // The ping's retries run out, or else our patience does.
    for (silently, timeout, kind) in [
        (true, ack_timeout(30), ErrorKind::Unreachable),
        (false, ack_timeout(30), ErrorKind::Unreachable),
        (true, AckTimeout::NEVER, ErrorKind::TimedOut),
    ] {
        run(async {
            let watchful = options().window(1).keep_alive(Some(Duration::from_secs(1)));
            let watchful = watchful.raw(|raw| raw.ack_timeout(timeout).source(TwoDevices::A));
            let (a, b) =
                pair_at(TwoDevices::B, &watchful, &options().keep_alive(Some(Duration::from_secs(1)))).await;
            everything_fails(a, kind, || if silently { devices.netem("loss 100%") } else { devices.cut() })
                .await;
            b.recv_handed_back().await.unwrap_err();
            drop(b);
            devices.repair();
            let (a, b) = across(&options()).await;
            try_join!(a.close(), b.close()).unwrap();
        });
    }
}

#[test]
fn a_removed_device_fails_every_future_and_is_let_go() {
    let devices = TwoDevices::take();
    run(async {
        let client = options().window(1).raw(|raw| raw.source(TwoDevices::A).timeout(Duration::from_secs(5)));
        let (a, b) = pair_at(TwoDevices::B, &client, &options()).await;
        everything_fails(b, ErrorKind::DeviceRemoved, || devices.remove("rxeb")).await.finishes().await;
        a.close().await.unwrap_err();
        devices.repair();
        let (a, b) = across(&options()).await;
        try_join!(a.close(), b.close()).unwrap();
    });
}

#[test]
fn a_killed_peer_fails_every_future() {
    if let Some(address) = server_address() {
        return run(async {
            let connection = Connection::connect_with(address, &options()).await.unwrap();
            connection.recv_handed_back().await.unwrap_err();
        });
    }
    let _alone = alone();
    run(async {
        let listener = Listener::bind_with((host(), 0), &options().window(1)).await.unwrap();
        let peer = start_client_of(listener.local_addr());
        everything_fails(listener.accept().await.unwrap().0, ErrorKind::Disconnected, || drop(peer)).await;
    });
}

const WAYS: usize = 8;

async fn cycle(way: usize, options: &Options) {
    let listener = Listener::bind_with((host(), 0), options).await.unwrap();
    let connecting = Connection::connect_with(listener.local_addr(), options);
    match way % WAYS {
        way @ (0 | 1) => cancel_after(2 + way, async { join!(connecting, listener.accept()) }).await,
        2 => {
            let too_deep = options.clone().raw(|raw| raw.send_depth(usize::MAX));
            let (a, b) = join!(connecting, async { listener.next_request().await?.accept(&too_deep) });
            assert!(a.is_err() && b.is_err());
        }
        3 => {
            let (raw, own) = (rdma_async::Listener::bind((host(), 0)).await.unwrap(), support::options());
            let accepting = async { raw.next_request().await?.accept(&own) };
            join!(Connection::connect_with(raw.local_addr(), options), accepting).0.unwrap_err();
        }
        way => {
            let (a, (b, _)) = try_join!(connecting, listener.accept()).unwrap();
            let remote = a.request_memory(5000, Access::REMOTE).await.unwrap();
            let loan = a.lend(a.pool().zeroed(5000).unwrap(), Access::REMOTE).await.unwrap();
            a.send(&[0; 5000]).await.unwrap();
            // The peer answers this one by itself, and may have done so before the first poll is over.
            let mut request = Box::pin(b.request_memory(1, Access::REMOTE));
            drop((pending(a.send(b"waits")), pending(a.recv()), poll_once(&mut request), request));
            match way {
                4 => drop((a, b, remote, loan)),
                5 => drop((b, loan, remote.hand_back(), a)),
                6 => try_join!(a.close(), b.close()).map(drop).unwrap(),
                _ => {
                    let lent = b.recv_lent().await.unwrap();
                    let _ = poll_once(&mut lent.write(&[0; 5000], 0));
                    loan.recall().await.unwrap();
                }
            }
        }
    }
}

#[test]
fn connecting_lending_and_dropping_leaves_nothing_behind() {
    let _alone = alone();
    run(async {
        let options = options().window(1).small_message_len(64).keep_alive(Some(PATIENCE));
        // One lasting id keeps librdmacm's own device open.
        let _keeper = Listener::bind((host(), 0)).await.unwrap();
        let (idle, mut heap) = (Usage::now(), Vec::with_capacity(2));
        for cycles in [WAYS, scaled(10).max(2 * WAYS)] {
            for way in 0..cycles {
                cycle(way, &options).await;
            }
            idle.is_restored().await;
            heap.push(live_bytes());
        }
        // The slack is for the reactor's tables, and the test harness's other thread.
        assert!(heap[1] < heap[0] + 8192, "{heap:?}");
    });
}
