//! The rows of rails. An operation is a page of 16 KiB, and a run is transfers of `PAGES` pages, one after another.

use async_io::block_on;
use futures::future::try_join;
use rdma_async::{Access, Options, Region};

use crate::ends;
use crate::link::scattered;

pub const PAGE_LEN: usize = 16 << 10;

pub fn one_connection<const PAGES: u32>() -> impl FnMut(u64) {
    let (client, server) = ends::peers(&Options::new());
    let [source, sink] = [&client, &server].map(|end| {
        Region::anonymous(end.resources().domain(), PAGES as usize * PAGE_LEN, Access::REMOTE_WRITE).unwrap()
    });
    let [ours, theirs] = scattered(PAGES);
    move |count| {
        let _connected = &server;
        for _ in 0..count / u64::from(PAGES) {
            block_on(client.write_pages(PAGE_LEN, &source, &ours, sink.remote(), &theirs)).unwrap();
        }
    }
}

pub fn one<const PAGES: u32>() -> impl FnMut(u64) {
    over(&["null1"], PAGES)
}

pub fn four<const PAGES: u32>() -> impl FnMut(u64) {
    over(&["null1", "null2", "null3", "null4"], PAGES)
}

pub fn four_with_a_slow_one<const PAGES: u32>() -> impl FnMut(u64) {
    over(&["null1", "null2", "null3", "null5"], PAGES)
}

/// Each transfer has a ticket, and lasts until both ends have heard of its end.
fn over(devices: &[&str], pages: u32) -> impl FnMut(u64) + use<> {
    let [(client, source), (server, sink)] = ends::rails(devices).map(|(rails, peer)| {
        let region =
            Region::anonymous(rails.domain(), pages as usize * PAGE_LEN, Access::REMOTE_WRITE).unwrap();
        (peer, rails.register(&region).unwrap())
    });
    let [ours, theirs] = scattered(pages);
    // As in a real program, the ticket has come before its transfer starts.
    let mut next = server.expect().unwrap();
    move |count| {
        for _ in 0..count / u64::from(pages) {
            let expected = std::mem::replace(&mut next, server.expect().unwrap());
            let transfer = client.write_pages(PAGE_LEN, &source, &ours, &sink.descriptor(), &theirs);
            block_on(try_join(transfer.ticket(expected.ticket()), expected)).unwrap();
        }
        assert!(client.stats().iter().all(|rail| rail.failures == 0), "a rail has failed");
    }
}
