//! The task of one rail, which posts what the state gives it until the rail fails, and then fences it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::mem;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{Fuse, FusedFuture, MaybeDone, maybe_done};

use super::plan::{Ends, Verb};
use super::session::Session;
use super::state::State;
use super::task::Slow;
use super::wire::{FRAMES_UNDER_WAY, Hello, LONGEST_FRAME};
use crate::{Access, Batch, Connection, Error, Options, Region, Result, unblock};

pub(super) struct Worker {
    id: u64,
    ends: Ends,
    connection: Slow<Connection>,
    /// A slot for each frame that can be under way, so that no shortage of locked memory holds one up.
    frames: Slow<Region>,
}

impl Worker {
    /// The memory of a rail on our NIC with this index.
    pub(super) async fn frames(session: &Session, nic: usize) -> Result<Slow<Region>> {
        let domain = session.nics.list[nic].resources.domain().clone();
        let frames = move || Region::anonymous(&domain, FRAMES_UNDER_WAY * LONGEST_FRAME, Access::empty());
        unblock(frames).await.map(Slow::new)
    }

    /// `open` connects or accepts with the options that it is given.
    pub(super) async fn new<F: Future<Output = Result<Connection>>>(
        session: &Session,
        hello: Hello,
        ends: Ends,
        frames: Slow<Region>,
        open: impl FnOnce(Options) -> F,
    ) -> Result<Self> {
        let nic = &session.nics.list[ends.ours];
        let options = session.nics.raw_options(hello).resources(&nic.resources).device(nic.name());
        // Transfers have no order among themselves, so nothing need wait for a READ.
        let connection = Slow::new(open(options.overtake_reads(true).receive_depth(FRAMES_UNDER_WAY)).await?);
        Hello::decode(connection.peer_private_data())?;
        Ok(Self { id: hello.rail, ends, connection, frames })
    }

    /// This must run to its end, since the peer's handles wait for its fence. On iWARP the client must speak first.
    pub(super) async fn run(self, session: &Session, speaks_first: bool) {
        let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
        if !session.update(|state| state.add_rail(self.id, self.ends, speaks_first, waker)) {
            return;
        }
        let (device, peer) = session.names(self.ends);
        let cause = self.carry(session, || tracing::info!(device, %peer, "rail up")).await;
        tracing::info!(device, %peer, "rail down: {cause}");
        let fenced = self.connection.fence().await;
        match &fenced {
            Ok(()) => tracing::debug!(device, %peer, "rail fenced"),
            Err(error) => tracing::error!(device, %peer, "{error}"),
        }
        session.update(|state| state.on_fenced(self.id, fenced));
    }

    /// Returns why the rail has failed.
    async fn carry(&self, session: &Session, on_up: impl Fn()) -> Error {
        let Self { id, connection, frames, .. } = self;
        let mut receiving = pin!(connection.recv());
        let mut sending = pin!(Fuse::terminated());
        let mut batches = Batches { id: *id, connection, posted: VecDeque::new() };
        let mut frame = Vec::new();
        let mut slot = 0;

        // All of a turn is under the lock. So a frame is answered before the program hears of it, and perhaps exits.
        let mut turn = |state: &mut State, context: &mut Context<'_>| {
            state.rail(*id).0.check()?;
            while let Poll::Ready(message) = receiving.as_mut().poll(context) {
                receiving.set(connection.recv());
                if let Err(violation) = state.on_frame(*id, &message?) {
                    state.end(violation);
                }
                state.rail(*id).0.check()?;
            }
            batches.poll(state, context)?;
            let (rail, control, _) = state.rail(*id);
            loop {
                if let Poll::Ready(sent) = sending.as_mut().poll(context) {
                    sent?;
                }
                rail.is_sending = !sending.is_terminated();
                if rail.is_sending || !rail.next_frame(control, &mut frame) {
                    return Ok(rail.is_live());
                }
                slot = (slot + LONGEST_FRAME) % frames.len();
                frames.write_at(&frame, slot)?;
                sending.set(connection.send(frames.span(slot..slot + frame.len())?).unsignalled().fuse());
            }
        };
        let mut was_up = false;
        poll_fn(|context| {
            let result = session.update(|state| {
                turn(state, context).inspect_err(|cause: &Error| state.fail_rail(*id, cause.clone()))
            });
            match result {
                Ok(true) if !mem::replace(&mut was_up, true) => on_up(),
                Ok(_) => {}
                Err(cause) => return Poll::Ready(cause),
            }
            Poll::Pending
        })
        .await
    }
}

struct Batches<'a> {
    id: u64,
    connection: &'a Connection,
    /// One for each slice that has been posted and has not completed.
    posted: VecDeque<MaybeDone<Batch<'a>>>,
}

impl Batches<'_> {
    /// Takes in what has completed, and posts the slices that the rail has been given.
    fn poll(&mut self, state: &mut State, context: &mut Context<'_>) -> Result<()> {
        loop {
            while let Some(result) = self.take_result(context) {
                let (rail, ..) = state.rail(self.id);
                if let Err(error) = result {
                    // Another rail would refuse it too. This one is fenced all the same, since a part may have been posted.
                    if !error.ended_connection() && self.connection.close_reason().is_none() {
                        let transfer = rail.slices[rail.completed].transfer;
                        state.transfers.fail(transfer, error.clone(), &mut state.control);
                    }
                    return Err(error);
                }
                rail.on_completed();
            }
            state.take_landed(self.id);
            state.advance();

            let (rail, _, transfers) = state.rail(self.id);
            let mut has_result = false;
            while let Some(slice) = rail.slices.get_mut(rail.posted) {
                let plan = transfers.plan(slice.transfer);
                let mut batch = maybe_done(plan.batch(self.connection, rail.ends, slice.range.clone()));
                has_result |= batch.poll_unpin(context).is_ready();
                self.posted.push_back(batch);
                rail.posted += 1;
                if plan.verb == Verb::Write {
                    slice.proof = rail.frames_sent + 1;
                }
            }
            if !has_result {
                return Ok(());
            }
        }
    }

    fn take_result(&mut self, context: &mut Context<'_>) -> Option<Result<()>> {
        let mut oldest = self.posted.pop_front_if(|oldest| oldest.poll_unpin(context).is_ready())?;
        Pin::new(&mut oldest).take_output()
    }
}
