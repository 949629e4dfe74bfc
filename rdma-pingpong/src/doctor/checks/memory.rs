//! Regions of the program's own memory, batches of pages, and rails.

use std::convert::identity;

use futures::try_join;
use rdma_async::rails::{self, Rails};
use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Access, Region, Request, Result};

use super::data::{LONG, expect, expect_bytes, expect_region, sample};
use super::rig::{Rig, next, run};
use super::target::Target;

const PAGE: usize = 1000;
/// More than one chain takes.
const PAGES: u32 = 70;
const LEN: usize = PAGE * PAGES as usize;
const BOTH_WAYS: Access = Access::REMOTE_WRITE.union(Access::REMOTE_READ);

pub(super) fn regions(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<Rc>()?;
    let source = Region::from_vec(&rig.domain, sample(LONG), Access::empty())?;
    let [written, read, received] = [(); 3].map(|()| Region::anonymous(&rig.domain, LONG, BOTH_WAYS));
    let (written, read, received) = (written?, read?, received?);
    run(&near, Request::write(&source, written.remote()))?;
    run(&near, Request::read_into(&read, written.remote()))?;
    far.post_receive_into(&received, 0)?;
    run(&near, Request::send(&read))?;
    next(far.receive_completions())?;
    [written, read, received].iter().try_for_each(|region| expect_region(region, &sample(LONG)))
}

/// The numbers of all pages in order, and in reverse, and what the sample is with its pages reversed.
fn reversal() -> (Vec<u32>, Vec<u32>, Vec<u8>) {
    let bytes = sample(LEN).rchunks(PAGE).flatten().copied().collect();
    ((0..PAGES).collect(), (0..PAGES).rev().collect(), bytes)
}

pub(super) async fn pages(target: &Target) -> Result<()> {
    let (near, far) = target.pair(identity).await?;
    let source = Region::from_vec(near.resources().domain(), sample(LEN), Access::empty())?;
    let arena = Region::anonymous(far.resources().domain(), LEN, BOTH_WAYS)?;
    let copy = Region::anonymous(near.resources().domain(), LEN, BOTH_WAYS)?;
    let (forwards, backwards, reversed) = reversal();
    near.write_pages(PAGE, &source, &forwards, arena.remote(), &backwards).await?;
    near.read_pages(PAGE, &copy, &forwards, arena.remote(), &backwards).await?;
    expect_region(&arena, &reversed)?;
    expect_region(&copy, &sample(LEN))
}

pub(super) async fn rails(target: &Target) -> Result<()> {
    let (ip, _) = target.addressed()?;
    let options = rails::Options::new().devices([&target.device]);
    let (here, there) = (Rails::open_with(&options)?, Rails::open_with(&options)?);
    let listener = there.listen((ip, 0)).await?;
    let (client, server) = try_join!(here.connect(listener.local_addr()), listener.accept())?;
    let source = here.register(&Region::from_vec(here.domain(), sample(LEN), Access::empty())?)?;
    let arena = Region::anonymous(there.domain(), LEN, Access::REMOTE_WRITE)?;
    let memory = there.register(&arena)?;

    let (forwards, backwards, reversed) = reversal();
    let expected = server.expect()?;
    let transfer = client.write_pages(PAGE, &source, &forwards, &memory.descriptor(), &backwards);
    let ((), notice) = try_join!(transfer.ticket(expected.ticket()).notice("done"), expected)?;
    expect_bytes("the notice", &notice, b"done")?;
    expect_region(&arena, &reversed)?;
    expect("the notice of a transfer that was cancelled", server.expect()?.cancel().await?, None)?;
    client.close().await
}
