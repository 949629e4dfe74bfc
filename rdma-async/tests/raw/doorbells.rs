//! Tasks that are woken together share doorbells, and none depends on another for that.
//!
//! A SEND that the peer has no receive for holds up all behind it, which is how these tests keep requests in flight.

use std::pin::Pin;
use std::sync::{Arc, Mutex};

use futures::future::join_all;
use nix::libc::ENOMEM;
use rdma_async::transport::Rc;
use rdma_async::{Access, Connection, ErrorKind, Region, RemoteKey, RemoteRegion, Resources, Transfer};

use crate::imitation::needs;
use crate::stub::Stub;
use crate::support::*;

type Started<'a> = Pin<Box<Transfer<'a, Rc, ()>>>;

struct Rig {
    a: Connection,
    b: Connection,
    target: Region,
    /// The number of requests under each of `a`'s doorbells.
    doorbells: Arc<Mutex<Vec<usize>>>,
    stub: Stub,
}

impl Rig {
    fn new() -> Self {
        let resources = Resources::open().unwrap();
        let stub = Stub::new(resources.context());
        let doorbells = Arc::<Mutex<Vec<_>>>::default();
        let record = doorbells.clone();
        stub.on_post_send(move |post| {
            record.lock().unwrap().push(post.requests().count());
            post.forward()
        });
        let (a, b) = rc_pair(&options_on(&resources), &options().receive_into_regions(true));
        let target = Region::anonymous(b.resources().domain(), 16 << 10, Access::REMOTE_WRITE).unwrap();
        Self { a, b, target, doorbells, stub }
    }

    fn word(&self, index: usize) -> RemoteRegion {
        self.target.remote().slice(8 * index as u64..).unwrap()
    }

    fn read_word(&self, index: usize) -> [u8; 8] {
        let mut word = [0; 8];
        self.target.read_at(&mut word, 8 * index).unwrap();
        word
    }

    fn hold_up(&self) -> Started<'_> {
        pending(self.a.send(""))
    }

    fn let_through(&self) {
        self.b.post_receive_into(self.target.span(..0).unwrap(), 0).unwrap();
    }

    /// Returns so many transfers that have their outcomes, and have yet to be polled for them.
    async fn woken(&self, count: usize) -> Vec<Started<'_>> {
        let mut transfers = vec![self.hold_up()];
        transfers.extend((1..count).map(|_| pending(self.a.write("", self.word(0)))));
        self.let_through();
        until(|| self.a.stats().in_flight == 0).await;
        assert_eq!(self.take_doorbells(), vec![1; count]);
        transfers
    }

    fn take_doorbells(&self) -> Vec<usize> {
        std::mem::take(&mut self.doorbells.lock().unwrap())
    }

    /// Leaves one transfer uncollected, one in flight, and three WRITEs gathered behind that.
    async fn gathered(&self) -> (Vec<Started<'_>>, Started<'_>, Vec<Started<'_>>) {
        let woken = self.woken(1).await;
        let first = self.hold_up();
        let gathered = (1..4).map(|index| pending(self.a.write("gathered", self.word(index)))).collect();
        assert_eq!(self.take_doorbells(), [1]);
        (woken, first, gathered)
    }
}

#[test]
fn tasks_that_are_woken_together_share_doorbells_and_need_not_keep_their_bytes() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let mut woken = rig.woken(41).await.into_iter();
        woken.next().unwrap().await.unwrap();
        let first = rig.hold_up();
        let mut bytes;
        for (index, transfer) in woken.enumerate() {
            transfer.await.unwrap();
            bytes = [index as u8 + 1; 8];
            drop(pending(rig.a.write(&bytes, rig.word(index))));
        }
        // The last task rings for those before it as it collects, and then goes alone.
        assert_eq!(rig.take_doorbells(), [1, 32, 7, 1]);
        rig.let_through();
        first.await.unwrap();
        rig.a.drain().await.unwrap();
        assert!((0..40).all(|index| rig.read_word(index) == [index as u8 + 1; 8]));
    });
}

#[test]
fn a_lone_request_a_long_one_and_an_unsignalled_one_go_at_once() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let long = rig.a.pool().zeroed(5000).unwrap();
        let (_woken, _first, _gathered) = rig.gathered().await;
        let _long = pending(rig.a.write(long, rig.word(4)));
        assert_eq!(rig.take_doorbells(), [3, 1]);
        let _gathered = pending(rig.a.write("gathered", rig.word(1)));
        rig.a.write("promised", rig.word(2)).unsignalled().await.unwrap();
        assert_eq!(rig.take_doorbells(), [1, 1]);
        // No completion is sure to come for an unsignalled one.
        let _behind = pending(rig.a.write("behind", rig.word(3)));
        assert_eq!(rig.take_doorbells(), [1]);
        rig.let_through();
        rig.a.drain().await.unwrap();
    });
}

#[test]
fn what_was_gathered_goes_at_the_next_completion_though_no_future_is_polled_again() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        std::mem::forget(rig.gathered().await);
        rig.let_through();
        until(|| rig.read_word(3) == *b"gathered").await;
        assert_eq!(rig.take_doorbells(), [3]);
    });
}

#[test]
fn dropping_the_last_woken_future_rings_too() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let (woken, _first, gathered) = rig.gathered().await;
        drop(woken);
        assert_eq!(rig.take_doorbells(), [3]);
        rig.let_through();
        assert!(join_all(gathered).await.iter().all(Result::is_ok));
    });
}

#[test]
fn a_fence_ends_what_was_gathered() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let (_woken, _first, gathered) = rig.gathered().await;
        rig.a.fence().await.unwrap();
        for result in soon(join_all(gathered)).await {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::Closed);
        }
        assert_eq!(rig.read_word(1), [0; 8]);
    });
}

#[test]
fn a_failure_ahead_of_what_was_gathered_fails_that_with_its_buffer() {
    needs!(LateReceives, Acknowledgements);
    run(async {
        let rig = Rig::new();
        let buffer = rig.a.pool().copy_from(b"mine").unwrap();
        let _woken = rig.woken(1).await;
        rig.stub.on_poll(|_| 0);
        let nowhere = RemoteRegion::new(4096, 8, RemoteKey(0x00ff_ff00)).unwrap();
        let refused = pending(rig.a.write("refused", nowhere));
        let gathered = pending(rig.a.write(buffer, rig.word(1)));
        assert_eq!(rig.take_doorbells(), [1]);
        rig.stub.on_poll(|poll| poll.forward());
        assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        let (error, buffer) = soon(gathered).await.unwrap_err().into_parts();
        assert_eq!((error.kind(), &buffer.unwrap()[..]), (ErrorKind::PermissionDenied, &b"mine"[..]));
        assert_eq!(rig.read_word(1), [0; 8]);
    });
}

#[test]
fn a_refused_doorbell_fails_what_was_gathered() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let (woken, _first, gathered) = rig.gathered().await;
        rig.stub.on_post_send(|post| post.refuse_from(0, ENOMEM));
        drop(woken);
        rig.stub.clear();
        for result in soon(join_all(gathered)).await {
            assert_eq!(result.unwrap_err().kind(), ErrorKind::OutOfResources);
        }
    });
}

#[test]
fn an_invalid_request_among_gathered_ones_fails_alone_and_at_once() {
    needs!(LateReceives);
    run(async {
        let rig = Rig::new();
        let (_woken, _first, gathered) = rig.gathered().await;
        let error = rig.a.write("too long", rig.word(0).slice(..4).unwrap()).await.unwrap_err();
        assert_eq!((error.kind(), error.ended_connection()), (ErrorKind::LimitExceeded, false));
        rig.let_through();
        assert!(join_all(gathered).await.iter().all(Result::is_ok));
    });
}
