//! The program's own memory, singly and in batches.

use std::mem;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

use futures::future::{Either, select};
use futures::try_join;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};
use rdma_async::{Access, Connection, ErrorKind, Region, RemoteKey, RemoteRegion, Resources};

use crate::imitation::{self, needs, needs_no};
use crate::stub::Stub;
use crate::support::*;

const PAGE: usize = 512;

fn region(on: &Connection, bytes: Vec<u8>, access: Access) -> Region {
    Region::from_vec(on.resources().domain(), bytes, access).unwrap()
}

/// Pages that are no neighbours: 0, 2, 4 and so on.
fn apart(count: u32) -> Vec<u32> {
    (0..count).map(|index| 2 * index).collect()
}

/// The length of each request and whether it is signalled, for each doorbell.
type Chains = Arc<Mutex<Vec<Vec<(u32, bool)>>>>;

/// A pair whose first end's posts are recorded.
fn recorded(depth: usize) -> (Connection, Connection, Chains, Stub) {
    let (resources, chains) = (Resources::open().unwrap(), Chains::default());
    let (stub, record) = (Stub::new(resources.context()), chains.clone());
    stub.on_post_send(move |post| {
        let describe = |request: &rdma_sys::ibv_send_wr| {
            // SAFETY: a request with a segment points to it.
            let len = if request.num_sge == 0 { 0 } else { unsafe { (*request.sg_list).length } };
            (len, request.send_flags & rdma_sys::ibv_send_flags::IBV_SEND_SIGNALED.0 != 0)
        };
        record.lock().unwrap().push(post.requests().map(describe).collect());
        post.forward()
    });
    let (a, b) = rc_pair(&options_on(&resources).send_depth(depth), &options());
    (a, b, chains, stub)
}

#[test]
fn random_pages_land_in_their_places_in_both_directions() {
    needs!(Immediates);
    let mut rng = rng();
    run(async {
        for round in 0..scaled(12) as u32 {
            let (depth, page_len, pages) =
                ([1, 2, 5, 64][round as usize % 4], rng.usize(1..1500), rng.u32(1..120));
            let (a, b) = rc_pair(&options().send_depth(depth), &options());
            let [from, to] = [(); 2].map(|()| {
                // Some runs stay in order, to be merged.
                let mut list = Vec::from_iter(0..pages);
                rng.shuffle(&mut list[pages as usize / 3..]);
                list
            });
            let (len, used) = (page_len * pages as usize, rng.usize(..=pages as usize));
            let (source, mut expected) = (pattern(len, round.into()), vec![0; len]);
            for (&from, &to) in from.iter().zip(&to).take(used) {
                expected[to as usize * page_len..][..page_len]
                    .copy_from_slice(&source[from as usize * page_len..][..page_len]);
            }
            let (from, to, mut arrivals) = (&from[..used], &to[..used], b.count_immediates(round).unwrap());

            let (ours, theirs) =
                (region(&a, source.clone(), Access::empty()), region(&b, vec![0; len], Access::REMOTE_WRITE));
            let arrived = async { arrivals.wait(1).await.map(|()| contents(&theirs)) };
            let sent = a.write_pages(page_len, &ours, from, theirs.remote(), to).immediate(round);
            assert!(try_join!(arrived, sent).unwrap().0 == expected);
            assert!(ours.into_owner::<Vec<u8>>().unwrap() == source);

            let (ours, theirs) =
                (region(&a, vec![0; len], Access::empty()), region(&b, source, Access::REMOTE_READ));
            let arrived = async { arrivals.wait(1).await.map(|()| contents(&ours)) };
            let read = a.read_pages(page_len, &ours, to, theirs.remote(), from).immediate(round);
            assert!(try_join!(arrived, read).unwrap().0 == expected);
        }
    });
}

#[test]
fn a_list_may_mix_regions_and_lengths() {
    run(async {
        let (a, b) = rc_pair(&options(), &options());
        let long = pattern(5 << 19, 1);
        let sources = [b"abcd".to_vec(), long.clone()].map(|bytes| region(&a, bytes, Access::empty()));
        let targets =
            [4, long.len()].map(|len| region(&b, vec![0; len], Access::REMOTE_WRITE | Access::REMOTE_READ));
        let list = [
            (sources[0].span(2..).unwrap(), targets[0].remote()),
            ((&sources[1]).into(), targets[1].remote()),
            (sources[0].span(..0).unwrap(), targets[0].remote()),
            (sources[0].span(..2).unwrap(), targets[0].remote().slice(2..).unwrap()),
        ];
        a.write_batch(list).await.unwrap();
        assert!(contents(&targets[0]) == b"cdab" && contents(&targets[1]) == long);
        // On Soft-RoCE the READs must wait for this, which leaves no completion.
        a.write("!", targets[0].remote()).unsignalled().await.unwrap();
        a.read_batch([((&sources[0]).into(), targets[0].remote())]).await.unwrap();
        assert_eq!(sources.map(|source| source.into_owner::<Vec<u8>>().unwrap())[0], b"!dab");
        a.write_batch([]).await.unwrap();
    });
}

#[test]
fn neighbours_are_merged_and_the_rest_share_doorbells_and_completions() {
    needs!(Unsignalled);
    run(async {
        let (a, b, chains, _stub) = recorded(64);
        let (ours, theirs) = (
            region(&a, vec![1; 640 * PAGE], Access::empty()),
            region(&b, vec![0; 640 * PAGE], Access::REMOTE_WRITE),
        );
        a.write_pages(PAGE, &ours, &[4, 5, 6, 7, 9], theirs.remote(), &[0, 1, 2, 8, 9]).await.unwrap();
        let page = PAGE as u32;
        assert_eq!(
            mem::take(&mut *chains.lock().unwrap()),
            [[(3 * page, false), (page, false), (page, true)]]
        );

        a.write_pages(PAGE, &ours, &apart(320), theirs.remote(), &apart(320)).await.unwrap();
        let chain = Vec::from_iter((1..=32).map(|number| (page, number == 32)));
        assert_eq!(*chains.lock().unwrap(), vec![chain; 10]);
    });
}

#[test]
fn a_bad_range_or_region_posts_nothing_and_the_connection_lives() {
    needs!(Immediates);
    run(async {
        let (a, b, chains, _stub) = recorded(64);
        let (ours, theirs) = (
            region(&a, vec![1; 4 * PAGE + 1], Access::empty()),
            region(&b, vec![0; 4 * PAGE], Access::REMOTE),
        );
        let (remote, foreign) = (theirs.remote(), region(&b, vec![0; PAGE], Access::empty()));
        static CONSTANT: [u8; 8] = *b"constant";
        // SAFETY: it is static, and with no right to write nothing changes it.
        let constant = unsafe {
            Region::from_raw(a.resources().domain(), CONSTANT.as_ptr().cast_mut(), 8, (), Access::empty())
        }
        .unwrap();
        let good = (ours.span(..8).unwrap(), remote);
        for (batch, kind, words) in [
            (
                a.write_pages(PAGE, &ours, &[0, 4], remote, &[0, 1]),
                ErrorKind::LimitExceeded,
                "local page 4 is out of bounds",
            ),
            (
                a.read_pages(PAGE, &ours, &[0, 1], remote, &[0, u32::MAX]),
                ErrorKind::LimitExceeded,
                "remote page 4294967295",
            ),
            (a.write_pages(usize::MAX, &ours, &[1], remote, &[1]), ErrorKind::LimitExceeded, "has 0 pages"),
            (a.write_pages(PAGE, &ours, &[0], remote, &[]), ErrorKind::InvalidInput, "1 local with 0 remote"),
            (a.write_pages(0, &ours, &[0], remote, &[0]), ErrorKind::InvalidInput, "of 0 bytes"),
            (
                a.write_batch([good, ((&ours).into(), remote)]),
                ErrorKind::LimitExceeded,
                "entry 1 has 2049 bytes",
            ),
            (
                a.write_batch([good, ((&foreign).into(), remote)]),
                ErrorKind::InvalidInput,
                "another protection domain",
            ),
            (
                a.read_batch([good, ((&constant).into(), remote)]),
                ErrorKind::InvalidInput,
                "lacks LOCAL_WRITE",
            ),
        ] {
            let error = batch.immediate(1).await.unwrap_err();
            assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
        }
        assert_eq!(a.send(&foreign).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(chains.lock().unwrap().is_empty());
        assert_eq!(&try_join!(b.recv(), a.send(&constant)).unwrap().0[..], b"constant");
        foreign.into_owner::<Vec<u8>>().and(ours.into_owner::<Vec<u8>>()).unwrap();
    });
}

#[test]
fn a_batch_that_the_peer_refuses_gives_its_memory_back() {
    needs!(Acknowledgements);
    run(async {
        let (a, _b) = rc_pair(&options(), &options());
        let ours = region(&a, vec![1; 400 * PAGE], Access::empty());
        let nowhere = RemoteRegion::new(4096, 1 << 30, RemoteKey(0xdead)).unwrap();
        let error = a.write_pages(PAGE, &ours, &apart(200), nowhere, &apart(200)).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        ours.into_owner::<Vec<u8>>().unwrap();
    });
}

#[test]
fn a_refused_batch_tells_how_many_pages_have_moved() {
    needs!(Acknowledgements);
    run(async {
        // With neighbours, the first 200 are one request. With none, the refusal comes in the middle of a chain.
        for mut pages in [Vec::from_iter(0..256), apart(256)] {
            let (a, b) = rc_pair(&options(), &options());
            let ours = region(&a, vec![1; 512 * PAGE], Access::empty());
            let theirs = region(&b, vec![0; 512 * PAGE], Access::REMOTE_WRITE);
            let too_long =
                RemoteRegion::new(theirs.remote().address(), 1 << 30, theirs.remote().key()).unwrap();
            let from = pages.clone();
            pages[200] = 1000;
            let error = a.write_pages(PAGE, &ours, &from, too_long, &pages).await.unwrap_err();
            let moved = contents(&theirs).iter().filter(|&&byte| byte == 1).count() / PAGE;
            assert_eq!((error.kind(), error.posted(), moved), (ErrorKind::PermissionDenied, Some(200), 200));
        }
    });
}

#[test]
fn a_send_that_is_started_during_a_batch_is_posted_after_it() {
    run(async {
        let (a, b, chains, stub) = recorded(8);
        stub.on_poll(|_| 0);
        let (ours, theirs) = (
            region(&a, vec![1; 800 * PAGE], Access::empty()),
            region(&b, vec![0; 800 * PAGE], Access::REMOTE_WRITE),
        );
        let batch = pending(a.write_pages(PAGE, &ours, &apart(400), theirs.remote(), &apart(400)));
        let other = pending(a.send("urgent"));
        stub.on_poll(|poll| poll.forward());
        try_join!(other, batch).unwrap();
        // The batch takes 100 chains of four pages.
        assert_eq!(chains.lock().unwrap().iter().position(|chain| chain == &[(6, true)]), Some(100));
    });
}

#[test]
fn a_dropped_batch_stops_and_a_forgotten_one_finishes() {
    needs!(Immediates);
    run(async {
        let (a, b, chains, stub) = recorded(8);
        let (ours, theirs) = (
            region(&a, vec![1; 200 * PAGE], Access::empty()),
            region(&b, vec![0; 200 * PAGE], Access::REMOTE_WRITE),
        );
        let start = |immediate| {
            pending(
                a.write_pages(PAGE, &ours, &apart(100), theirs.remote(), &apart(100)).immediate(immediate),
            )
        };
        stub.on_poll(|_| 0);
        drop(start(1));
        assert_eq!(chains.lock().unwrap().len(), 2);
        mem::forget(start(2));
        let ours = ours.into_owner::<Vec<u8>>().unwrap_err().into_parts().1;
        let mut arrived = pending(b.recv());
        stub.clear();
        // The stub may have hidden the completions of an event that has been taken. This one raises another.
        b.send("").await.unwrap();

        // The forgotten one's completions are taken by whoever else uses the queue.
        let message = loop {
            if let Either::Left((message, _)) = select(&mut arrived, a.write("", theirs.remote())).await {
                break message.unwrap();
            }
        };
        assert_eq!(message.immediate(), Some(2));
        a.write("", theirs.remote()).await.unwrap();
        ours.into_owner::<Vec<u8>>().unwrap();
    });
}

#[test]
fn a_counter_takes_only_its_immediate_and_never_holds_the_peer_back() {
    needs!(Immediates);
    run(async {
        let (a, b) = pair(&options().receive_depth(4)).await;
        let notify = |immediate| a.write("", RemoteRegion::default()).immediate(immediate);
        try_join!(notify(7), notify(8), a.send("data").immediate(7)).unwrap();
        let mut sevens = b.count_immediates(7).unwrap();
        assert_eq!(b.count_immediates(7).unwrap_err().kind(), ErrorKind::InvalidState);
        for _ in 0..20 {
            notify(7).await.unwrap();
        }
        drop(pending(sevens.wait(22)));
        sevens.wait(20).await.and(sevens.wait(1).await).unwrap();
        assert_eq!(b.recv().await.unwrap().immediate(), Some(8));
        assert_eq!(&b.recv().await.unwrap()[..], b"data");
        let waiting = pending(sevens.wait(1));
        drop(a);
        assert_eq!(waiting.await.unwrap_err().kind(), ErrorKind::Disconnected);
    });
}

/// Memory that the CPU cannot touch once it is registered, as a GPU's.
fn untouchable(on: &Connection, bytes: &[u8], access: Access) -> Region {
    let (len, protection) =
        (NonZeroUsize::new(bytes.len()).unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new, is never unmapped, and no reference to it is made.
    unsafe {
        let start = mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE).unwrap();
        start.cast::<u8>().as_ptr().copy_from(bytes.as_ptr(), bytes.len());
        let region =
            Region::from_raw(on.resources().domain(), start.as_ptr().cast(), bytes.len(), (), access);
        mprotect(start, bytes.len(), ProtFlags::PROT_NONE).unwrap();
        region.unwrap()
    }
}

#[test]
fn the_cpu_never_touches_a_region() {
    needs!(Kernel);
    needs_no!(Iwarp);
    run(async {
        let (a, b) = rc_pair(&options(), &options());
        let bytes = pattern(8192, 3);
        let (ours, theirs) =
            (untouchable(&a, &bytes, Access::LOCAL_WRITE), untouchable(&b, &[0; 8192], Access::REMOTE));
        assert_eq!(ours.read_at(&mut [0], 0).unwrap_err().kind(), ErrorKind::Unsupported);
        // The short ones would go inline, and the long READs would get a canary.
        a.write(ours.span(..8).unwrap(), theirs.remote()).unsignalled().await.unwrap();
        a.write_pages(8, &ours, &Vec::from_iter(1..512), theirs.remote(), &Vec::from_iter(1..512))
            .await
            .unwrap();
        a.read_into(ours.span(4096..6144).unwrap(), theirs.remote()).await.unwrap();
        a.read_pages(2048, &ours, &[3], theirs.remote(), &[1]).await.unwrap();
        for range in [4096..4100, 4096..8192] {
            let (message, ()) = try_join!(b.recv(), a.send(ours.span(range.clone()).unwrap())).unwrap();
            assert!(message[..] == bytes[..range.len()]);
        }

        let (a, b) = rc_pair(&options(), &options().receive_into_regions(true));
        let target = untouchable(&b, &[0; 4096], Access::REMOTE_READ | Access::LOCAL_WRITE);
        let posted = b.post_receive_into(&target, 0);
        if b.resources().context().quirks().receives_by_cpu() {
            return assert_eq!(posted.unwrap_err().kind(), ErrorKind::Unsupported);
        }
        posted.unwrap();
        try_join!(b.recv_placed(), a.send("tiny")).unwrap();
        assert_eq!(&a.read(a.pool().zeroed(4).unwrap(), target.remote()).await.unwrap()[..], b"tiny");
    });
}

#[test]
fn a_connection_can_receive_into_regions() {
    needs!(Immediates);
    run(async {
        let (a, b) =
            pair_at(host(), &options(), &options().receive_into_regions(true).receive_depth(3)).await;
        let target = region(&b, vec![b'.'; 12], Access::empty());
        for tag in 0..3 {
            b.post_receive_into(target.span(4 * tag as usize..).unwrap(), tag).unwrap();
        }
        assert_eq!(b.post_receive_into(&target, 3).unwrap_err().kind(), ErrorKind::QueueFull);
        assert_eq!(b.recv().await.unwrap_err().kind(), ErrorKind::InvalidState);
        assert_eq!(a.recv_placed().await.unwrap_err().kind(), ErrorKind::InvalidState);

        drop(pending(b.recv_placed()));
        a.send("one").immediate(9).await.and(a.send("two!").await).unwrap();
        for expected in [(0, 3, Some(9)), (1, 4, None)] {
            let placed = b.recv_placed().await.unwrap();
            assert_eq!((placed.tag, placed.len, placed.immediate), expected);
        }
        let target = target.into_owner::<Vec<u8>>().unwrap_err().into_parts().1;
        drop((a, b));
        let mut target = Some(target);
        until(|| {
            let taken = target.take().unwrap().into_owner::<Vec<u8>>();
            taken
                .map(|bytes| assert_eq!(bytes, b"one.two!...."))
                .map_err(|busy| target = Some(busy.into_parts().1))
                .is_ok()
        })
        .await;
    });
}

#[test]
fn a_batch_registers_nothing() {
    needs!(Imitation);
    run(async {
        let (a, b) = rc_pair(&options(), &options());
        let (ours, theirs) = (
            region(&a, vec![1; 200 * PAGE], Access::empty()),
            region(&b, vec![0; 200 * PAGE], Access::REMOTE_WRITE),
        );
        let before = imitation::thread_count("reg_mr");
        a.write_pages(PAGE, &ours, &apart(100), theirs.remote(), &apart(100)).await.unwrap();
        assert_eq!(imitation::thread_count("reg_mr"), before);
    });
}

#[test]
fn each_end_has_its_own_stride() {
    run(async {
        let (a, b) = pair(&options()).await;
        let ours = region(&a, b"aa.bb.cc".to_vec(), Access::empty());
        let theirs = region(&b, vec![b'_'; 12], Access::REMOTE_WRITE | Access::REMOTE_READ);
        let layout = rdma_async::PageLayout::new(2).local_stride(3).remote_stride(5);
        a.write_pages(layout, &ours, &[0, 1, 2], theirs.remote(), &[1, 2, 0]).await.unwrap();
        a.read_pages(layout, &ours, &[0, 1, 2], theirs.remote(), &[0, 1, 2]).await.unwrap();
        for (layout, page) in [(layout, 3), (layout.remote_stride(1), 0)] {
            let error = a.write_pages(layout, &ours, &[0], theirs.remote(), &[page]).await.unwrap_err();
            assert!(!error.ended_connection(), "{error}");
        }
        assert_eq!(ours.into_owner::<Vec<u8>>().unwrap(), b"cc.aa.bb");
        assert_eq!(theirs.into_owner::<Vec<u8>>().unwrap(), b"cc___aa___bb");
    });
}

#[test]
fn counters_outlive_their_handle_in_a_table_and_can_be_read() {
    needs!(Immediates);
    run(async {
        let (a, b) = pair(&options()).await;
        let mut table = Vec::from_iter((0..3).map(|request| b.count_immediates(request).unwrap()));
        drop(b);
        for request in [2, 0, 2, 1] {
            a.write("", rdma_async::RemoteRegion::default()).immediate(request).await.unwrap();
        }
        table[1].wait(1).await.unwrap();
        let counts = table.iter().map(|counter| (counter.immediate(), counter.count()));
        assert_eq!(Vec::from_iter(counts), [(0, 1), (1, 0), (2, 2)]);
        drop(table);
        assert_eq!(a.closed().await.kind(), ErrorKind::Disconnected);
    });
}
