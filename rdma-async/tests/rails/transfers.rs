//! WRITEs and READs of ranges and pages.

use std::net::IpAddr;
use std::time::Duration;

use futures::future::try_join_all;
use rdma_async::rails::Rails;
use rdma_async::{PageLayout, Resources, verbs};

use crate::imitation::needs;
use crate::support::rails::*;
use crate::support::*;

#[test]
fn a_long_write_and_a_long_read_use_every_rail_and_are_counted() {
    const LEN: usize = 1 << 20;
    run(async {
        let (a, b) = peers(3).await;
        let data = pattern(LEN, 1);
        let ((ours, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; LEN]));
        a.peer.write(&local, &remote.descriptor()).await.unwrap();
        assert!(contents(&theirs) == data);

        ours.write_at(&vec![0; LEN], 0).unwrap();
        a.peer.read(&local, &remote.descriptor()).await.unwrap();
        assert!(contents(&ours) == data);

        let stats = a.peer.stats();
        assert!(stats.iter().all(|rail| rail.bytes_written > 0 && rail.failures == 0), "{stats:?}");
        assert_eq!(written(&a.peer).iter().sum::<u64>(), LEN as u64);
        assert_eq!(stats.iter().map(|rail| rail.bytes_read).sum::<u64>(), LEN as u64);
        assert_eq!(stats[0].device, verbs::Context::open().unwrap().name());
    });
}

#[test]
fn strided_pages_move_in_both_directions_and_leave_their_gaps_alone() {
    let mut random = rng();
    run(async {
        let (a, b) = peers(2).await;
        // The server starts them as well as the client.
        for (from, to, page_len) in [(&a, &b, 3000), (&b, &a, 100), (&a, &b, 600 << 10)] {
            let count = ((400 << 10) / page_len).clamp(1, 150);
            let (ours, theirs) = (page_len + 24, page_len + 100);
            let layout = PageLayout::new(page_len).local_stride(ours).remote_stride(theirs as u64);
            let [local_pages, remote_pages] = [(); 2].map(|()| {
                let mut pages = Vec::from_iter(0..count as u32);
                random.shuffle(&mut pages);
                pages
            });
            let data = pattern(7 + count * ours, 2);
            let (source, local) = from.memory(&data);
            let mut expected = vec![0; 11 + count * theirs];
            let (target, remote) = to.memory(&expected);
            let (local, remote) = (local.slice(7..).unwrap(), remote.descriptor().slice(11..).unwrap());

            from.peer.write_pages(layout, &local, &local_pages, &remote, &remote_pages).await.unwrap();
            let mut read = vec![0; data.len()];
            source.write_at(&read, 0).unwrap();
            from.peer.read_pages(layout, &local, &local_pages, &remote, &remote_pages).await.unwrap();

            for (&mine, &other) in local_pages.iter().zip(&remote_pages) {
                let page = 7 + mine as usize * ours..7 + mine as usize * ours + page_len;
                expected[11 + other as usize * theirs..][..page_len].copy_from_slice(&data[page.clone()]);
                read[page.clone()].copy_from_slice(&data[page]);
            }
            assert!(contents(&target) == expected && contents(&source) == read);
        }
    });
}

#[test]
fn lists_of_ranges_may_be_empty_or_have_empty_entries() {
    run(async {
        let (a, b) = peers(2).await;
        let ((ours, local), (theirs, remote)) = (a.memory(b"abcdefgh"), b.memory(b"........"));
        let remote = remote.descriptor();
        a.peer.write_batch(&local, &remote, []).await.unwrap();
        a.peer.write_batch(&local, &remote, [(0..2, 6), (8..8, 8), (5..8, 0)]).await.unwrap();
        assert_eq!(contents(&theirs), b"fgh...ab");
        a.peer.read_batch(&local, &remote, [(0..4, 2), (7..8, 0)]).await.unwrap();
        assert_eq!(contents(&ours), b"h...efgf");
    });
}

#[test]
fn many_short_transfers_from_several_threads_all_land() {
    const EACH: usize = 100;
    let (a, b) = run(peers(2));
    let data = pattern(4 * EACH * 64, 3);
    let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; data.len()]));
    let write =
        |index: usize| a.peer.write_pages(64, &local, &[index as u32], &remote.descriptor(), &[index as u32]);
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || run(try_join_all((thread * EACH..(thread + 1) * EACH).map(write))).unwrap());
        }
    });
    assert!(contents(&theirs) == data);
}

async fn a_transfer_is_expected(_: Executor) {
    let (a, b) = peers(2).await;
    let ((_, local), (theirs, remote)) = (a.memory(b"cache"), b.memory(b"....."));
    let expected = b.peer.expect().unwrap();
    let transfer = a.peer.write(&local, &remote.descriptor()).ticket(expected.ticket()).notice("layer 0");
    assert_eq!(futures::try_join!(transfer, expected).unwrap().1, b"layer 0");
    assert_eq!(contents(&theirs), b"cache");
}
on_every_executor!(a_transfer_is_expected);

#[test]
fn a_transfer_goes_on_though_its_future_is_forgotten_and_every_other_handle_is_dropped() {
    run(async {
        let (a, b) = peers(2).await;
        let data = pattern(600 << 10, 4);
        let ((_, local), (theirs, remote)) = (a.memory(&data), b.memory(&vec![0; data.len()]));
        let expected = b.peer.expect().unwrap();
        let mut transfer = a.peer.write(&local, &remote.descriptor()).ticket(expected.ticket());
        let _ = poll_once(&mut transfer);
        drop((a, b, local));
        expected.await.unwrap();
        assert!(contents(&theirs) == data);
        drop(transfer);
    });
}

#[test]
fn every_active_device_is_opened_by_default() {
    let rails = Rails::open().unwrap();
    let name = verbs::Context::open().unwrap().name().to_owned();
    assert!(rails.devices().any(|device| device == name));
    assert_ne!(rails.incarnation(), Rails::open().unwrap().incarnation());
}

#[test]
fn rails_take_the_address_that_the_client_came_by_whatever_the_raw_options_say() {
    run(async {
        let settings = on_default_device(1).raw(|raw| raw.spin(Duration::from_micros(10)));
        let rails = Rails::open_with(&settings).unwrap();
        let listener = rails.listen("[::]:0").await.unwrap();
        let is_routable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
        for ip in Resources::open().unwrap().port().ips().into_iter().filter(is_routable) {
            let connecting = rails.connect((ip, listener.local_addr().port()));
            let (client, _server) = futures::try_join!(connecting, listener.accept()).unwrap();
            assert_eq!(client.stats()[0].peer, ip);
        }
    });
}

#[test]
fn the_nics_nearest_to_a_pci_function_are_opened() {
    needs!(Kernel);
    // A software device has no place of its own, and is equally near to all.
    let address = verbs::Context::open().unwrap().pci_address().unwrap_or("00:00.0".parse().unwrap());
    let nearest = verbs::devices_near_pci(address).unwrap();
    let rails = Rails::open_with(&patient().near(address)).unwrap();
    assert!(
        rails.devices().count() > 0 && rails.devices().all(|name| nearest.iter().any(|near| near == name))
    );
}
