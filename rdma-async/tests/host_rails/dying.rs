//! Peers that die, go silent or restart.

use std::time::Duration;

use rdma_async::ErrorKind;
use rdma_async::rails::Options;
use test_support::connections::rails::*;
use test_support::connections::{contents, pending, run};

use crate::{Machine, Two, impatient};

const LEN: usize = 256 << 10;

fn short() -> Options {
    impatient().timeout(Duration::from_secs(3))
}

#[test]
fn each_ends_cancel_makes_its_pages_quiet_though_the_other_never_answers() {
    run(async {
        let two = Two::new(2, 2);
        let (a, b) = two.join(&short(), 2).await;
        let ((ours, local), (theirs, remote)) = (a.memory(&[1; 2 * LEN]), b.memory(&[2; 2 * LEN]));
        let remote = remote.descriptor();
        let [written, read] = [(); 2].map(|()| b.peer.expect().unwrap());
        a.peer.write_batch(&local, &remote, []).await.unwrap();
        b.peer.send("the tickets have come").await.unwrap();

        let links = [two.link(0, 0), two.link(1, 1)];
        links.iter().for_each(|link| link.hold());
        let mut write = a.peer.write_batch(&local, &remote, [(0..LEN, 0)]).ticket(written.ticket());
        let mut reading =
            a.peer.read_batch(&local, &remote, [(LEN..2 * LEN, LEN as u64)]).ticket(read.ticket());
        assert!(futures::poll!(&mut write).is_pending() && futures::poll!(&mut reading).is_pending());
        let ends =
            futures::try_join!(write.cancel(), reading.cancel(), written.cancel(), read.cancel()).unwrap();
        assert_eq!(ends, (false, false, None, None));

        ours.write_at(&[0xaa; 2 * LEN], 0).unwrap();
        theirs.write_at(&[0xbb; 2 * LEN], 0).unwrap();
        assert_ne!(links[0].pass(usize::MAX), 0);
        links.iter().for_each(|link| link.release());
        assert!(contents(&ours) == [0xaa; 2 * LEN] && contents(&theirs) == [0xbb; 2 * LEN]);
    });
}

#[test]
fn all_fails_as_unreachable_when_the_peers_host_dies() {
    run(async {
        let case = async |kills_server| {
            let two = Two::new(2, 2);
            let (a, b) = two.join(&short(), 2).await;
            let (alive, dead, host) =
                if kills_server { (a, b, &two.server.host) } else { (b, a, &two.client.host) };
            let ((_, local), (_, remote)) = (alive.memory(&[1; LEN]), dead.memory(&[0; LEN]));
            let expected = alive.peer.expect().unwrap();
            host.kill();
            let error = alive.peer.write(&local, &remote.descriptor()).await.unwrap_err();
            assert!(
                error.kind() == ErrorKind::Unreachable && error.to_string().contains("for 3s; on sim"),
                "{error}"
            );
            assert_eq!(expected.await.unwrap_err().kind(), ErrorKind::Unreachable);
            assert_eq!(alive.peer.closed().await.kind(), ErrorKind::Unreachable);
        };
        futures::join!(case(true), case(false));
    });
}

#[test]
fn a_restarted_server_is_told_from_the_old_one() {
    run(async {
        let mut two = Two::new(2, 2);
        let (a, b) = two.join(&impatient(), 2).await;
        assert_eq!(
            (a.peer.incarnation(), b.peer.incarnation()),
            (b.rails.incarnation(), a.rails.incarnation())
        );
        let ((_, local), (_, old)) = (a.memory(b"new"), b.memory(b"old"));
        let expected = b.peer.expect().unwrap();
        two.server.host.kill();
        two.server = Machine::new(&two.network, 2, 2);
        let rails = two.server.open(&impatient());
        let listener = two.server.host.scope(rails.listen("10.0.0.2:7000")).await.unwrap();
        let (theirs, new) = memory(&rails, b"old");

        let error = a.peer.write(&local, &old.descriptor()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Disconnected && error.to_string().contains("restarted"),
            "{error}"
        );
        let connecting = two.client.host.scope(a.rails.connect("10.0.0.2:7000"));
        let (again, _accepted) = futures::try_join!(connecting, listener.accept()).unwrap();
        assert_ne!(again.incarnation(), a.peer.incarnation());
        let error = again.write(&local, &old.descriptor()).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::PermissionDenied && error.to_string().contains("restarted"),
            "{error}"
        );
        let error = again.write(&local, &new.descriptor()).ticket(expected.ticket()).await.unwrap_err();
        assert_eq!((error.kind(), contents(&theirs)), (ErrorKind::Cancelled, b"old".into()));
    });
}

#[test]
fn closing_fences_a_peer_that_cannot_be_told() {
    run(async {
        let two = Two::new(1, 1);
        let (a, b) = two.join(&impatient(), 1).await;
        let ((_, local), (theirs, remote)) = (a.memory(b"new"), b.memory(b"old"));
        a.peer.write_batch(&local, &remote.descriptor(), []).await.unwrap();
        two.link(0, 0).hold();
        let transfer = pending(a.peer.write(&local, &remote.descriptor()));
        b.peer.close().await.unwrap();
        two.link(0, 0).release();
        assert!(matches!(transfer.await.unwrap_err().kind(), ErrorKind::Closed | ErrorKind::Disconnected));
        assert_eq!(contents(&theirs), b"old");
    });
}
