//! The program's own memory, and the peer's plain regions.

use futures::{join, try_join};
use rdma_async::managed::LoanEnd;
use rdma_async::{Access, ErrorKind, RemoteKey, RemoteRegion};

use crate::imitation::{Need, has};
use crate::peer::{Peer, assert_denied};
use crate::support::managed::{options, pair, region, works};
use crate::support::*;

#[test]
fn any_range_of_a_region_can_be_sent_and_the_region_comes_back() {
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(400_000, 1));
        let source = region(&a, bytes.clone(), Access::empty());
        for range in [0..0, 5..6, 1000..9000, 1..400_000] {
            let sending = a.send(source.span(range.clone()).unwrap()).immediate(7);
            let (message, ()) = try_join!(b.recv(), sending).unwrap();
            assert!(message[..] == bytes[range] && message.immediate() == Some(7));
        }
        assert!(source.into_owner::<Vec<u8>>().unwrap() == bytes);
    });
}

#[test]
fn a_range_that_is_lent_has_a_key_that_reaches_nothing_else() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let source = region(&server, pattern(3000, 1), Access::empty());
        let _loan = server.lend_region(source.span(1000..2000).unwrap(), Access::REMOTE_READ).await.unwrap();
        let range = peer.lent().await.region;
        assert!(peer.read(range).await.unwrap() == pattern(3000, 1)[1000..2000]);
        let beyond = RemoteRegion::new(range.address() + 1000, 1, range.key()).unwrap();
        assert_denied(&server, peer.read(beyond).await).await;
    });
}

#[test]
fn a_range_that_is_sent_has_no_key() {
    run(async {
        let (peer, server) = Peer::with(&options()).await;
        let bytes = pattern(3000, 1);
        let address = bytes.as_ptr().addr() as u64;
        let source = region(&server, bytes, Access::empty());
        let (sent, received) = join!(server.send(source.span(1000..2000).unwrap()), peer.message());
        sent.unwrap();
        assert!(received == (pattern(3000, 1)[1000..2000].to_vec(), true));
        let range = RemoteRegion::new(address + 1000, 1000, RemoteKey(source.local_key().get())).unwrap();
        assert_denied(&server, peer.read(range).await).await;
    });
}

#[test]
fn a_lent_range_is_read_into_and_written_from_a_region() {
    run(async {
        let (a, b) = pair(&options()).await;
        let (lent, local) = (
            region(&a, b"..owner's..".to_vec(), Access::empty()),
            region(&b, b"-------guest".to_vec(), Access::empty()),
        );
        let loan = a
            .lend_region(lent.span(2..9).unwrap(), Access::REMOTE_READ | Access::REMOTE_WRITE)
            .await
            .unwrap();
        let remote = b.recv_lent().await.unwrap();
        remote.read_into(local.span(..7).unwrap(), 0).await.unwrap();
        remote.write(local.span(7..).unwrap(), 0).await.unwrap();
        assert_eq!(remote.read_into(&local, 0).await.unwrap_err().kind(), ErrorKind::LimitExceeded);
        remote.hand_back().unwrap();
        assert_eq!(loan.ended().await.unwrap(), LoanEnd::HandedBack);
        assert_eq!(local.into_owner::<Vec<u8>>().unwrap(), b"owner'sguest");
        assert_eq!(lent.into_owner::<Vec<u8>>().unwrap(), b"..guest's..");
    });
}

#[test]
fn a_plain_remote_region_is_read_and_written_singly_and_in_batches() {
    const PAGE: usize = 4096;
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(200 * PAGE, 1));
        let target = region(&b, vec![0; bytes.len()], Access::REMOTE_READ | Access::REMOTE_WRITE);
        let (source, copy) =
            (region(&a, bytes.clone(), Access::empty()), region(&a, vec![0; bytes.len()], Access::empty()));
        let (forwards, backwards) = (Vec::from_iter(0..200), Vec::from_iter((0..200).rev()));

        let writing = a.write_pages(PAGE, &source, &forwards, target.remote(), &backwards).immediate(1);
        assert_eq!(try_join!(b.recv_immediate(), writing).unwrap().0, 1);
        assert!(contents(&target).chunks(PAGE).rev().eq(bytes.chunks(PAGE)));
        a.read_pages(PAGE, &copy, &forwards, target.remote(), &backwards).await.unwrap();
        assert!(contents(&copy) == bytes);

        a.write_batch([(source.span(..).unwrap(), target.remote())]).await.unwrap();
        a.write(b"first", target.remote()).await.unwrap();
        let read = a.read(a.pool().zeroed(bytes.len()).unwrap(), target.remote()).await.unwrap();
        assert!(read[..5] == *b"first" && read[5..] == bytes[5..]);
        a.read_into(copy.span(..5).unwrap(), target.remote()).await.unwrap();
        a.read_batch([(copy.span(5..10).unwrap(), target.remote())]).await.unwrap();
        assert!(contents(&copy).starts_with(b"firstfirst"));

        // Nothing is posted of a batch with a bad entry, however late that comes.
        let foreign = region(&b, vec![0; 8], Access::empty());
        let list = [(copy.span(..).unwrap(), target.remote()), (foreign.span(..).unwrap(), target.remote())];
        assert_eq!(a.write_batch(list).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert_eq!(
            a.write_pages(PAGE, &source, &[0], target.remote(), &[200]).await.unwrap_err().kind(),
            ErrorKind::LimitExceeded
        );
        assert!(contents(&target)[5..] == bytes[5..]);
        works(&a, &b).await;
    });
}

#[test]
fn a_batchs_error_says_how_many_pages_have_moved() {
    const PAGE: usize = 4096;
    run(async {
        let (a, b) = pair(&options().raw(|raw| raw.send_depth(8))).await;
        let (local, source) = (
            region(&a, vec![0; 200 * PAGE], Access::empty()),
            region(&b, vec![0; 100 * PAGE], Access::REMOTE_READ),
        );
        let (remote, apart) = (source.remote(), Vec::from_iter((0..200).step_by(2)));
        assert_eq!(a.read_pages(PAGE, &local, &[200], remote, &[0]).await.unwrap_err().posted(), Some(0));
        // The 51st page is the first beyond the peer's region.
        let longer = RemoteRegion::new(remote.address(), 2 * remote.len(), remote.key()).unwrap();
        let error = a.read_pages(PAGE, &local, &apart, longer, &apart).await.unwrap_err();
        // On iWARP the refusal ends the connection, and with it the READs that are under way.
        let known = if has(Need::Iwarp) { 42..=50 } else { 50..=50 };
        assert!(known.contains(&error.posted().unwrap()), "{:?}", error.posted());
        assert_eq!(a.read_pages(PAGE, &local, &[0], remote, &[0]).await.unwrap_err().posted(), Some(0));
    });
}
