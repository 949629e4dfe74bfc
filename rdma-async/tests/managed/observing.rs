//! What managed connections show of themselves, and the ecosystem's types.

use futures::{StreamExt, try_join};
use rdma_async::{Access, ErrorKind};

use crate::support::managed::{options, pair};
use crate::support::*;

#[test]
fn a_connection_counts_the_programs_messages_and_not_its_own_frames() {
    run(async {
        let (a, b) = pair(&options().window(2)).await;
        let remote = a.request_memory(64, Access::REMOTE).await.unwrap();
        remote.write(b"four", 0).await.unwrap();
        remote.read(a.pool().zeroed(64).unwrap(), 0).await.unwrap();
        try_join!(a.send(b"one"), a.send(&[0; 10_000])).unwrap();
        let waiting = pending(a.send(b"waits"));
        until(|| b.stats().unread == 2).await;
        assert_eq!(a.stats().waiting, 1);
        try_join!(b.recv(), b.recv(), b.recv(), waiting).unwrap();

        let (ours, theirs) = (a.stats(), b.stats());
        let counts = [ours.sent, theirs.received, ours.written, ours.read]
            .map(|traffic| (traffic.operations, traffic.bytes));
        assert_eq!(counts, [(3, 10_008), (3, 10_008), (1, 4), (1, 64)]);
        assert_eq!((ours.errors, ours.in_flight, ours.waiting, theirs.unread), (0, 0, 0, 0));
        assert_eq!(ours.registered_bytes, a.pool().registered_bytes());
        assert_eq!(
            serde_json::from_value::<rdma_async::Stats>(serde_json::to_value(ours).unwrap()).unwrap(),
            ours
        );
    });
}

#[test]
fn messages_are_a_stream_and_the_end_can_be_awaited() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (closed, messages) = (pending(b.closed()), b.messages());
        try_join!(a.send(b"one"), a.send(b"two"), a.close()).unwrap();
        assert_eq!([closed.await.kind(), a.closed().await.kind()], [ErrorKind::Closed; 2]);
        assert_eq!(
            messages.map(|message| message.unwrap().to_vec()).collect::<Vec<_>>().await,
            [b"one", b"two"]
        );
    });
}

#[test]
fn a_failure_names_its_peer_and_device() {
    run(async {
        let (peer, server) = crate::peer::Peer::with(&options()).await;
        let _ = peer.send_frame(&[0]).await;
        let error = server.closed().await;
        assert_eq!(
            (error.peer(), error.device()),
            (server.peer_addr(), Some(server.resources().context().name()))
        );
        assert_eq!(server.stats().errors, 1);
    });
}

#[test]
fn bytes_and_any_buf_are_sent_and_a_message_becomes_bytes_with_no_copy() {
    use bytes::{Buf, Bytes};
    run(async {
        let (a, b) = pair(&options()).await;
        for bytes in [10, 10_000, 1_000_000].map(|len| Bytes::from(pattern(len, 1))) {
            let (message, ()) = try_join!(b.recv(), a.send(&bytes)).unwrap();
            let address = message.as_ptr();
            let received = Bytes::from(message);
            assert!(received == bytes && received.as_ptr() == address);
        }
        a.send(a.pool().copy_from_buf(Buf::chain(&b"head"[..], &b"body"[..])).unwrap()).await.unwrap();
        assert_eq!(&b.recv().await.unwrap()[..], b"headbody");
    });
}

#[test]
fn each_change_of_state_leaves_an_event() {
    if !is_own_process() {
        return;
    }
    let log = Log::default();
    let writer = log.clone();
    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_max_level(tracing::Level::DEBUG)
        .with_writer(move || writer.clone())
        .init();
    run(async {
        let (a, b) = pair(&options()).await;
        a.close().await.unwrap();
        b.close().await.unwrap();
        let name = format!("{} to {}", a.local_addr().unwrap(), a.peer_addr().unwrap());
        let states = [
            "in INIT",
            "in RTR",
            "in RTS",
            "connected to",
            "accepting",
            "connection confirmed",
            "in ERR",
            "queue pair ended",
        ];
        let managed = ["open", "closing", "ended"]
            .map(|state| format!("managed connection {state} connection=\"{name}\""));
        let mut text = String::new();
        until(|| {
            let shown = text.len();
            text = log.text();
            print!("{}", &text[shown..]);
            states
                .into_iter()
                .chain(managed.iter().map(String::as_str))
                .chain(["closed by the peer"])
                .all(|state| text.contains(state))
        })
        .await;
    });
}
