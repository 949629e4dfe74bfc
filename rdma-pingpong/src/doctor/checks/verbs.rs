//! The requests of `rdma-core-safe`.

use rdma_core_safe::transport::{Connected, Rc, Ud};
use rdma_core_safe::{Access, Destination, Error, ErrorKind, QueueKey, Request, Result};

use super::data::{IMMEDIATE, LONG, expect, expect_contents, sample, wrong};
use super::rig::{Rig, expect_payload, next, run, take};
use super::target::Target;
use crate::wiring::{self, End};

pub(super) fn send<T: Connected>(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<T>()?;
    // Providers treat an empty message, a short one and one of several packets each in its own way.
    for len in [0, 1, 64] {
        far.post_receive(rig.pool.zeroed(64)?, 0)?;
        run(&near, Request::send(rig.pool.copy_from(&sample(len))?))?;
        expect_payload(next(far.receive_completions())?, &sample(len))?;
    }
    rig.exchange(&near, &far)?;
    rig.exchange(&far, &near)
}

pub(super) fn send_inline(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair::<Rc>()?;
    let most = near.capacities().inline_len;
    if most == 0 {
        return Err(Error::from_static(ErrorKind::Unsupported, "the device takes no inline data"));
    }
    for len in [1, most] {
        far.post_receive(rig.pool.zeroed(len)?, 0)?;
        run(&near, Request::send(&sample(len)))?;
        expect_payload(next(far.receive_completions())?, &sample(len))?;
    }
    Ok(())
}

pub(super) fn chains(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) =
        rig.pair_from::<Rc>(rig.builder()?.send_segments(2), rig.builder()?.receive_segments(2))?;
    // The short chain may go inline, where some providers take only the first segment.
    for len in [24, LONG] {
        let bytes = sample(len);
        let (head, tail) = bytes.split_at(len / 2);
        far.post_receive(rig.pool.zeroed(5)?.chain(rig.pool.zeroed(len - 5)?), 0)?;
        run(&near, Request::send(rig.pool.copy_from(head)?.chain(rig.pool.copy_from(tail)?)))?;
        expect_payload(next(far.receive_completions())?, &bytes)?;
    }
    Ok(())
}

pub(super) fn immediates(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let ((near, far), memory) = (rig.pair::<Rc>()?, rig.expose(&[0; 64], Access::REMOTE_WRITE)?);
    let data = || rig.pool.copy_from(&sample(64));
    for request in [Request::send(data()?), Request::write(data()?, memory.remote())] {
        let what = format!("the immediate and length of a {}", request.operation());
        far.post_receive(rig.pool.zeroed(64)?, 0)?;
        run(&near, request.immediate(IMMEDIATE))?;
        let arrival = next(far.receive_completions())?;
        expect(&what, (arrival.immediate(), arrival.received_len()), (Some(IMMEDIATE), Some(64)))?;
    }
    expect_contents(&memory, &sample(64))
}

pub(super) fn write<T: Connected>(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let ((near, far), memory) = (rig.pair::<T>()?, rig.expose(&[0; LONG], Access::REMOTE_WRITE)?);
    run(&near, Request::write(rig.pool.copy_from(&sample(LONG))?, memory.remote()))?;
    // A WRITE's completion does not prove that its data is in memory, but a message behind it does.
    rig.exchange(&near, &far)?;
    expect_contents(&memory, &sample(LONG))
}

pub(super) fn read(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, _far) = rig.pair()?;
    let memory = rig.expose(&sample(LONG), Access::REMOTE_READ)?;
    expect_payload(run(&near, Request::read(rig.pool.zeroed(LONG)?, memory.remote()))?, &sample(LONG))
}

pub(super) fn compare_and_swap(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, _far) = rig.pair()?;
    let word = rig.expose(&5_u64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    // The first comparison fails, the second swaps, and the third shows the new value.
    for (expected, new, old) in [(4, 6, 5_u64), (5, 7, 5), (0, 8, 7)] {
        let request = Request::compare_and_swap(rig.pool.zeroed(8)?, word.remote(), expected, new);
        expect_payload(run(&near, request)?, &old.to_ne_bytes())?;
    }
    Ok(())
}

pub(super) fn fetch_and_add(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, _far) = rig.pair()?;
    let word = rig.expose(&255_u64.to_ne_bytes(), Access::REMOTE_ATOMIC)?;
    // The sum carries into the next byte, so that a wrong byte order shows.
    for old in [255_u64, 258] {
        let request = Request::fetch_and_add(rig.pool.zeroed(8)?, word.remote(), 3);
        expect_payload(run(&near, request)?, &old.to_ne_bytes())?;
    }
    Ok(())
}

pub(super) fn unsignalled(target: &Target) -> Result<()> {
    let rig = Rig::open(target)?;
    let (near, far) = rig.pair_from::<Rc>(rig.builder()?.send_depth(8), rig.builder()?)?;
    let (memory, bytes) = (rig.expose(&[0; 256], Access::REMOTE_WRITE)?, sample(256));
    // These fill the queue many times over, so its slots must come back without a completion each.
    for (round, part) in bytes.chunks(4).enumerate() {
        for (index, byte) in part.iter().enumerate() {
            let remote = memory.remote().slice((4 * round + index) as u64..)?;
            let request = Request::write(rig.pool.copy_from(&[*byte])?, remote);
            near.post_send(if index < 3 { request.unsignalled() } else { request }, 0)?;
        }
        take(near.send_completions(), 4)?.iter().try_for_each(|done| done.result())?;
    }
    rig.exchange(&near, &far)?;
    expect_contents(&memory, &bytes)
}

pub(super) fn batches(target: &Target) -> Result<()> {
    const COUNT: usize = 40;
    let rig = Rig::open(target)?;
    let (near, far) =
        rig.pair_from::<Rc>(rig.builder()?.send_depth(COUNT), rig.builder()?.receive_depth(COUNT))?;
    let mut receives = Vec::new();
    let mut sends = Vec::new();
    for tag in 0..COUNT as u64 {
        receives.push((rig.pool.zeroed(8)?, tag));
        sends.push((Request::send(rig.pool.copy_from(&tag.to_be_bytes())?), tag));
    }
    expect("the number of receives posted", far.post_receive_batch(&mut receives.into_iter())?, COUNT)?;
    expect("the number of sends posted", near.post_send_batch(&mut sends.into_iter())?, COUNT)?;
    for queue in [near.send_completions(), far.receive_completions()] {
        for (done, tag) in take(queue, COUNT)?.into_iter().zip(0_u64..) {
            expect("the tag of the next completion", done.tag(), tag)?;
            expect_payload(done, &tag.to_be_bytes())?;
        }
    }
    Ok(())
}

pub(super) fn datagrams(target: &Target) -> Result<()> {
    const KEY: QueueKey = QueueKey(0x1234);
    let rig = Rig::open(target)?;
    let bytes = sample(rig.port.mtu().bytes());
    let ready = || -> Result<End<Ud>> {
        let end = rig.builder()?.build()?.erase();
        wiring::bind(&end, &rig.port, KEY)?;
        wiring::start(&end)?;
        end.post_receive(rig.pool.zeroed(Ud::HEADER_LEN + bytes.len())?, 0)?;
        Ok(end)
    };
    let near = ready()?;
    let far = ready()?;
    // The answer goes to the sender that the first datagram's completion names.
    let mut peer = far.endpoint()?;
    for (from, to) in [(&near, &far), (&far, &near)] {
        let destination = Destination::new(&rig.domain, &rig.port, &peer)?;
        run(from, Request::send_to(rig.pool.copy_from(&bytes)?, &destination))?;
        let arrival = next(to.receive_completions())?;
        peer = arrival.sender(KEY).ok_or_else(|| wrong("a datagram came with no sender"))?;
        expect_payload(arrival, &bytes)?;
    }
    Ok(())
}
