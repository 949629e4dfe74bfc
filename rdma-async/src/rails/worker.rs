//! The task of one rail, which posts what the state gives it until the rail fails, and then fences it.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{Fuse, FusedFuture, MaybeDone, maybe_done};

use super::plan::Ends;
use super::rail::Stage;
use super::session::Session;
use super::state::State;
use super::task::Slow;
use crate::{Batch, Connection, Error, Result};

/// This must run to its end, since the peer's handles wait for its fence.
pub(super) async fn run(
    session: &Session,
    id: u64,
    ends: Ends,
    connection: Slow<Connection>,
    is_client: bool,
) {
    // On iWARP the client must speak first.
    let add = |context: &mut Context<'_>| {
        session.update(|state| state.add_rail(id, ends, is_client, context.waker()))
    };
    if !poll_fn(|context| Poll::Ready(add(context))).await {
        return;
    }
    let (device, peer) = (session.nics.list[ends.ours].name(), session.theirs.nics[ends.theirs].ip());
    let cause = carry(session, id, &connection, || tracing::info!(device, %peer, "rail up")).await;
    tracing::info!(device, %peer, "rail down: {cause}");
    let fenced = connection.fence().await;
    match &fenced {
        Ok(()) => tracing::debug!(device, %peer, "rail fenced"),
        Err(error) => tracing::error!(device, %peer, "{error}"),
    }
    session.update(|state| state.on_fenced(id, fenced));
}

async fn carry(session: &Session, id: u64, connection: &Connection, on_up: impl Fn()) -> Error {
    let send = async |frame: Vec<u8>| connection.send(&frame).unsignalled().await.map(|()| frame);
    let mut receiving = pin!(connection.recv());
    let mut sending = pin!(Fuse::terminated());
    let mut frame = Vec::new();
    let mut batches = Batches { id, connection, posted: VecDeque::new() };

    // All of a turn is under the lock. So the answer to a frame is posted before the program hears of that frame, and exits.
    let mut turn = |state: &mut State, context: &mut Context<'_>| loop {
        if let Stage::Failed(cause) = &state.rail(id).0.stage {
            return Err(cause.clone());
        }
        let Poll::Ready(message) = receiving.as_mut().poll(context) else {
            batches.poll(state, context)?;
            let (rail, control, _) = state.rail(id);
            if let Stage::Failed(cause) = &rail.stage {
                return Err(cause.clone());
            }
            loop {
                if let Poll::Ready(sent) = sending.as_mut().poll(context) {
                    frame = sent?;
                }
                rail.is_sending = !sending.is_terminated();
                if rail.is_sending || !rail.next_frame(control, &mut frame) {
                    return Ok(rail.is_live());
                }
                sending.set(send(std::mem::take(&mut frame)).fuse());
            }
        };
        receiving.set(connection.recv());
        if let Err(violation) = state.on_frame(id, &message?) {
            state.end(violation);
        }
    };
    let mut was_up = false;
    poll_fn(|context| {
        let turn =
            |state: &mut State| turn(state, context).inspect_err(|cause| state.fail_rail(id, cause.clone()));
        match session.update(turn) {
            Ok(true) if !std::mem::replace(&mut was_up, true) => on_up(),
            Ok(_) => {}
            Err(cause) => return Poll::Ready(cause),
        }
        Poll::Pending
    })
    .await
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
        let needs_proof = self.connection.resources().context().quirks().sends_complete_before_delivery();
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
                rail.completed += 1;
            }
            state.take_landed(self.id);
            state.advance();

            let (rail, _, transfers) = state.rail(self.id);
            let mut has_result = false;
            while let Some(slice) = rail.slices.get_mut(rail.posted) {
                let batch =
                    transfers.plan(slice.transfer).batch(self.connection, rail.ends, slice.range.clone());
                let mut batch = maybe_done(batch);
                has_result |= batch.poll_unpin(context).is_ready();
                self.posted.push_back(batch);
                rail.posted += 1;
                if needs_proof {
                    // The answer to a frame that follows it proves that it has landed.
                    slice.proof = rail.frames_sent + 1;
                    rail.frames_needed = slice.proof;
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
