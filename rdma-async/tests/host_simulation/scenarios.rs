//! Corners of the protocol that random runs seldom reach.

use futures::future::{join, join_all, try_join};
use rdma_async::managed::{Connection, Options};
use rdma_async::{Access, Buffer, ErrorKind, Region};
use test_support::connections::managed::{options, works};
use test_support::connections::{pattern, pending, run, seed, soon, until};

use crate::run::bytes_of;
use crate::{Hosts, KIB, MIB, beside, pause};

impl Hosts {
    fn unlimited() -> Self {
        Self::new(seed(), [None; 2])
    }

    /// Runs `work` while the link passes one packet at a time.
    async fn trickle<T>(&self, work: impl Future<Output = T>) -> T {
        self.link.hold();
        let pass = async {
            loop {
                pause(20).await;
                self.link.pass(1);
            }
        };
        let output = beside(work, pass).await;
        self.link.release();
        output
    }
}

/// Starts `count` sends at once.
async fn send_all(connection: &Connection, count: u64, len: usize) {
    let send = async |salt| connection.send(&pattern(len, salt)[..]).await.unwrap();
    join_all((0..count).map(send)).await;
}

async fn receive_all(connection: &Connection, count: u64, len: usize) {
    for salt in 0..count {
        assert!(connection.recv().await.unwrap()[..] == pattern(len, salt), "message {salt} has other bytes");
    }
}

#[test]
fn credits_flow_from_their_last_reserve_in_both_directions() {
    run(async {
        // Each message fills a frame, and nobody reads, so only frames with no message can bring new credits.
        for (send_depth, len) in [(2, 4 * KIB), (64, 4 * KIB), (64, 9 * KIB)] {
            let (hosts, options) = (Hosts::unlimited(), options().raw(|raw| raw.send_depth(send_depth)));
            let [a, b] = hosts.connect([&options; 2]).await;
            hosts.trickle(join(send_all(&a, 60, len), send_all(&b, 60, len))).await;
            soon(join(receive_all(&a, 60, len), receive_all(&b, 60, len))).await;
        }
    })
}

#[test]
fn leases_pass_full_windows_in_both_directions() {
    run(async {
        let hosts = Hosts::unlimited();
        let [a, b] = hosts.connect([&options().window(1); 2]).await;
        let mut sends = pending(join(send_all(&a, 3, 100), send_all(&b, 3, 100)));
        let requests = try_join(a.request_memory(8, Access::REMOTE), b.request_memory(8, Access::REMOTE));
        let (from_b, from_a) = hosts.trickle(requests).await.unwrap();
        from_b.hand_back().unwrap();
        from_a.hand_back().unwrap();
        hosts.trickle(try_join(a.recv_handed_back(), b.recv_handed_back())).await.unwrap();
        soon(join(&mut sends, join(receive_all(&a, 3, 100), receive_all(&b, 3, 100)))).await;
    })
}

#[test]
fn receives_grow_while_busy_and_shrink_when_quiet() {
    run(async {
        let hosts = Hosts::new(seed(), [Some(8 * MIB); 2]);
        let [a, b] = hosts.connect([&options(); 2]).await;
        works(&a, &b).await;
        let idle = hosts.hosts.each_ref().map(|host| host.locked_memory());
        let growth = |end: usize| hosts.hosts[end].locked_memory().saturating_sub(idle[end]);
        // The second time shows that the credits are right after a shrink.
        for len in [64 * KIB, 300 * KIB] {
            soon(async {
                while growth(1) < 256 * KIB {
                    join(send_all(&a, 8, len), receive_all(&b, 8, len)).await;
                }
            })
            .await;
            join(send_all(&a, 32, len), receive_all(&b, 32, len)).await;
            assert!(growth(0).max(growth(1)) <= 4 * MIB, "an end has grown beyond half of the limit");
            until(|| growth(0) + growth(1) == 0).await;
            works(&a, &b).await;
        }
    })
}

#[test]
fn keeping_long_messages_draws_no_receives_beyond_the_budget() {
    const LIMIT: usize = 48 * MIB;
    run(async {
        let hosts = Hosts::new(seed(), [None, Some(LIMIT)]);
        let [a, b] = hosts.connect([&options(); 2]).await;
        let (idle, bytes) = (hosts.hosts[1].locked_memory(), pattern(300 * KIB, 0));
        let (mut kept, mut most) = (Vec::new(), 0);
        // The connection stays busy while its use of memory is judged eight times.
        for _ in 0..40 {
            kept.push(try_join(b.recv(), a.send(&bytes[..])).await.unwrap().0);
            most = most.max(hosts.hosts[1].locked_memory().saturating_sub(idle));
            pause(50_000).await;
        }
        // Ten receives that each hold a whole message take 5 MiB.
        assert!((5 * MIB..=LIMIT / 4).contains(&most), "it has grown by {most} bytes");
        assert!(kept.iter().all(|message| message[..] == bytes));
    })
}

#[test]
fn messages_that_outlive_their_connections_count_until_they_are_dropped() {
    const LIMIT: usize = 48 * MIB;
    run(async {
        let (hosts, bytes) = (Hosts::new(seed(), [None, Some(LIMIT)]), pattern(300 * KIB, 0));
        let is_pinned = |b: &Connection, buffer: &Buffer| buffer.is_in(b.resources().domain());
        let (mut kept, mut pinned) = (Vec::new(), 0);
        for _ in 0..10 {
            let [a, b] = hosts.connect([&options(); 2]).await;
            for _ in 0..16 {
                let buffer = try_join(b.recv(), a.send(&bytes[..])).await.unwrap().0.into_buffer();
                pinned += if is_pinned(&b, &buffer) { buffer.capacity() } else { 0 };
                kept.push(buffer);
            }
            try_join(a.close(), b.close()).await.unwrap();
        }
        assert!((1..=LIMIT / 4).contains(&pinned), "{pinned} bytes are pinned");
        assert!(kept.drain(..).all(|buffer| buffer[..] == bytes));

        let [a, b] = hosts.connect([&options(); 2]).await;
        let next = async || try_join(b.recv(), a.send(&bytes[..])).await.unwrap().0.into_buffer();
        soon(async { while !is_pinned(&b, &next().await) {} }).await;
        // A trim takes no spare receive, and one that is used again has nothing of its last owner's.
        let mut pinned = 0;
        for _ in 0..50 {
            b.pool().trim();
            let mut buffer = next().await;
            pinned += usize::from(is_pinned(&b, &buffer));
            assert!(buffer[..] == bytes);
            buffer.select(buffer.selection().end..buffer.capacity());
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(1);
        }
        assert!(pinned > 25, "{pinned} were not copied");
    })
}

#[test]
fn a_message_that_is_dropped_between_its_parts_never_arrives() {
    run(async {
        let hosts = Hosts::unlimited();
        // The next message has room only if the withdrawn one has been freed from both windows.
        let [a, b] = hosts.connect([&options().window(1).prefetch(1); 2]).await;
        let bytes = pattern(16 * MIB, 0);
        let region = Region::from_vec(a.resources().domain(), bytes.clone(), Access::empty()).unwrap();
        for packets in [0, 1, 2, 7, 40, 100] {
            for is_span in [false, true] {
                soon(a.drain()).await.unwrap();
                hosts.link.hold();
                let send = pending(if is_span { a.send(&region) } else { a.send(&bytes[..]) });
                for _ in 0..packets {
                    pause(20).await;
                    hosts.link.pass(1);
                }
                drop(send);
                hosts.link.release();
                soon(join(send_all(&a, 2, 20 * KIB), receive_all(&b, 2, 20 * KIB))).await;
            }
        }
    })
}

#[test]
fn both_ends_close_at_once() {
    run(async {
        for (count, len) in [(0, 0), (3, 10), (2, 20 * KIB)] {
            let hosts = Hosts::unlimited();
            let [a, b] = hosts.connect([&options(); 2]).await;
            join(send_all(&a, count, len), send_all(&b, count, len)).await;
            soon(try_join(a.drain(), b.drain())).await.unwrap();
            hosts.trickle(try_join(a.close(), b.close())).await.unwrap();
            for end in [a, b] {
                receive_all(&end, count, len).await;
                assert_eq!(end.recv().await.unwrap_err().kind(), ErrorKind::Closed);
            }
        }
    })
}

#[test]
fn work_goes_on_while_the_program_holds_all_the_locked_memory() {
    run(async {
        let shared = Options::new().shared_receive_queue(16);
        for options in [Options::new(), shared.clone(), shared.raw(|raw| raw.inline_len(0))] {
            let hosts = Hosts::new(seed(), [Some(2 * MIB), None]);
            let [a, b] = hosts.connect([&options; 2]).await;
            let target = Region::anonymous(b.resources().domain(), 8 * KIB, Access::REMOTE).unwrap();
            let foreign = a.resources().with_own_domain().unwrap().pool().zeroed(5000).unwrap();
            let page = || Region::anonymous(a.resources().domain(), 4 * KIB, Access::empty()).ok();
            let _all_the_rest = Vec::from_iter(std::iter::from_fn(page));

            let bytes = pattern(5000, 0);
            soon(join(send_all(&a, 1, 5000), receive_all(&b, 1, 5000))).await;
            assert_eq!(soon(a.fetch_and_add(target.remote(), 1)).await.unwrap(), 0);
            soon(a.write(&bytes[..], target.remote())).await.unwrap();
            assert!(bytes_of(&target, 0..5000) == bytes);
            assert!(soon(a.read(foreign, target.remote())).await.unwrap()[..] == bytes);
            soon(works(&a, &b)).await;
        }
    })
}
