//! Managed connections keep their promises, with no help from the program.

use futures::future::try_join_all;
use futures::{AsyncReadExt, AsyncWriteExt, try_join};
use rdma_async::managed::{ByteStream, Connection, Listener, LoanEnd};
use rdma_async::{Access, ErrorKind, RemoteKey, RemoteRegion};

use crate::rig::{contents, fails};
use crate::support::managed::{options, pair, works};
use crate::support::*;

#[test]
fn a_server_may_send_as_soon_as_it_has_accepted() {
    needs_delayed_iwarp!();
    run(async {
        let (options, listener) = (options(), Listener::bind_with((host(), 0), &options()).await.unwrap());
        let serve = async {
            let (server, _) = listener.accept().await?;
            server.send(b"first").immediate(7).await?;
            server.close().await
        };
        let visit = async { Connection::connect_with(listener.local_addr(), &options).await?.recv().await };
        let (message, ()) = try_join!(visit, serve).unwrap();
        assert_eq!((&message[..], message.immediate()), (&b"first"[..], Some(7)));
    });
}

#[test]
fn close_returns_only_once_the_peer_has_every_message() {
    needs_delayed_iwarp!();
    run(async {
        let (a, b) = pair(&options()).await;
        let messages = [0, 100, 4096, 100_000, 400_000, 1].map(|len| pattern(len, len as u64));
        for (number, message) in (0..).zip(&messages) {
            a.send(message).immediate(number).await.unwrap();
        }
        a.close().await.unwrap();
        assert_eq!(b.stats().unread, messages.len());
        drop(a);
        for (number, expected) in (0..).zip(&messages) {
            let message = b.recv().await.unwrap();
            assert!(message[..] == expected[..] && message.immediate() == Some(number));
        }
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::Closed);
    });
}

#[test]
fn close_fails_if_a_message_that_had_left_never_arrived() {
    needs_delayed_iwarp!();
    run(async {
        let (a, b) = pair(&options()).await;
        works(&a, &b).await;
        // The peer's device ends the connection at this, and takes nothing that follows.
        let refused = pending(a.write(b"refused", RemoteRegion::new(8, 8, RemoteKey(1)).unwrap()));
        a.send(b"lost").await.unwrap();
        fails(a.close().await, ErrorKind::Disconnected, "");
        fails(refused.await, ErrorKind::Disconnected, "");
        b.recv().await.unwrap_err();
    });
}

#[test]
fn a_write_has_landed_when_it_ends() {
    needs_delayed_iwarp!();
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(200_000, 1));
        let target = b.resources().expose(b.pool().zeroed(bytes.len()).unwrap(), Access::REMOTE).unwrap();
        let parts = bytes.chunks(5000).zip((0..).step_by(5000));
        try_join_all(parts.map(|(part, at)| a.write(part, target.remote().slice(at..).unwrap())))
            .await
            .unwrap();
        assert!(contents(&target) == bytes);

        let loan = b.lend(b.pool().zeroed(4).unwrap(), Access::REMOTE).await.unwrap();
        a.recv_lent().await.unwrap().write(b"mine", 0).await.unwrap();
        assert_eq!(&loan.recall().await.unwrap()[..], b"mine");
    });
}

#[test]
fn a_lease_carries_immediates_and_refuses_atomics() {
    needs_delayed_iwarp!();
    run(async {
        let (a, b) = pair(&options().window(8)).await;
        let mut loan = a.lend(a.pool().copy_from(b"the owner's").unwrap(), Access::REMOTE).await.unwrap();
        let remote = b.recv_lent().await.unwrap();
        fails(remote.fetch_and_add(0, 1).await, ErrorKind::Unsupported, "atomics");
        assert_eq!(&remote.read(b.pool().zeroed(5).unwrap(), 4).await.unwrap()[..], b"owner");
        // These are more than the window for immediates.
        let write = try_join_all((0..10).map(|number| remote.write(b"guest", 4).immediate(number)));
        let hear = async {
            for number in 0..10 {
                assert_eq!(a.recv_immediate().await?, number);
                let mut found = [0; 5];
                loan.read_at(&mut found, 4)?;
                assert_eq!(&found, b"guest");
            }
            Ok(())
        };
        try_join!(write, hear).unwrap();
        remote.hand_back().unwrap();
        let (buffer, end) = loan.ended().await.unwrap();
        assert_eq!((&buffer[..], end), (&b"the guest's"[..], LoanEnd::HandedBack));
    });
}

#[test]
fn long_messages_cross_in_both_directions_at_once() {
    needs_delayed_iwarp!();
    run(async {
        let ((a, b), bytes) = (pair(&options().raw(|raw| raw.initiator_depth(2))).await, pattern(300_000, 1));
        let talk = async |end: &Connection| {
            let sends = try_join_all((0..6).map(|_| end.send(&bytes)));
            let (_, messages) = try_join!(sends, try_join_all((0..6).map(|_| end.recv()))).unwrap();
            assert!(messages.iter().all(|message| message[..] == bytes));
        };
        futures::join!(talk(&a), talk(&b));
    });
}

#[test]
fn a_stream_that_is_closed_has_been_delivered() {
    needs_delayed_iwarp!();
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(50_000, 1));
        let watch = b.clone();
        let (mut writer, mut reader, mut read) = (ByteStream::new(a), ByteStream::new(b), Vec::new());
        for part in bytes.chunks(999) {
            writer.write_all(part).await.unwrap();
        }
        writer.close().await.unwrap();
        assert_ne!(watch.stats().unread, 0);
        drop(writer);
        reader.read_to_end(&mut read).await.unwrap();
        assert!(read == bytes);
    });
}
