//! The transfers and messages that this end has started, from their start to their end.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;

use super::control::{Control, Outcome, Promise};
use super::descriptor::Keys;
use super::news::tell;
use super::plan::Plan;
use super::rail::{Rail, Slice, share};
use super::task::spawn;
use super::wire::{Kind, MESSAGE_WINDOW, MOST_TICKETS, cost, violation};
use crate::{Error, ErrorKind, Result, unblock};

/// How many descriptors the peer's word is remembered for.
const MOST_CHECKED: usize = 256;
/// No notice is added to a control stream that has this much unacknowledged.
const NOTICE_BACKLOG: usize = 1 << 20;

const NO_TICKET: Error = Error::from_static(
    ErrorKind::Cancelled,
    "the peer expects no transfer with that ticket: it was cancelled or used, or is another peer's",
);
const NO_MEMORY: Error = Error::from_static(
    ErrorKind::PermissionDenied,
    "the peer has no memory with that descriptor: the memory was dropped, or the descriptor is damaged",
);

/// What the program has asked for. A message is a notice with no plan.
pub(super) struct Request {
    pub(super) plan: Option<Plan>,
    pub(super) ticket: Option<u64>,
    pub(super) notice: Option<Vec<u8>>,
    pub(super) failure: Option<Error>,
}

struct Entry {
    request: Request,
    promise: Promise,
    /// How many of its ranges are in the queue or on rails, and how many of those are on rails.
    unfinished: usize,
    on_rails: usize,
}

#[derive(Default)]
pub(super) struct Transfers {
    /// In the order of their start.
    entries: BTreeMap<u64, Entry>,
    next_id: u64,
    /// What waits for a rail, and its bytes. A failed transfer's ranges are dropped when they come to the front.
    queue: VecDeque<(u64, Range<usize>)>,
    backlog: usize,
    /// The tickets that the peer expects, each with the transfer that has taken it.
    tickets: HashMap<u64, Option<u64>>,
    /// The keys that the peer has vouched for since a rail last failed. Bad keys would fail every rail that they met.
    checked: VecDeque<Arc<Keys>>,
    /// The transfer for which the peer is being asked.
    checking: Option<u64>,
    /// The cost of our messages that the peer has not reported as read.
    unread: usize,
    /// The entries before this are messages that wait for the peer to read.
    first_unheld: u64,
}

impl Transfers {
    pub(super) fn start(&mut self, mut request: Request, promise: Promise, control: &mut Control) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        let failure = request.failure.take();
        let len = request.plan.as_ref().map_or(0, |plan| plan.len);
        take_ticket(&mut self.tickets, id, &request);
        self.entries.insert(id, Entry { request, promise, unfinished: 1, on_rails: 0 });
        self.backlog += len;
        self.queue.push_back((id, 0..len));
        if let Some(error) = failure {
            self.fail(id, error, control);
        }
        id
    }

    /// The plan of a transfer that has a slice on a rail.
    pub(super) fn plan(&self, id: u64) -> &Plan {
        self.entries[&id].request.plan.as_ref().expect("only a plan has slices")
    }

    /// The transfer that gets the next slice.
    pub(super) fn current(&self) -> Option<u64> {
        self.queue.front().map(|&(id, _)| id)
    }

    /// Gives slices to the rails that have room, oldest transfer first.
    pub(super) fn schedule(&mut self, rails: &mut [Rail], stall_timeout: Duration, control: &mut Control) {
        while let Some((id, range)) = self.queue.front_mut() {
            let Some(entry) = self.entries.get_mut(id).filter(|entry| entry.request.failure.is_none()) else {
                self.backlog -= range.len();
                self.queue.pop_front();
                continue;
            };
            if let Some(plan) = &entry.request.plan {
                // A ticket may have come by another way, ahead of its `Expect`. The verdict comes behind that.
                if !take_ticket(&mut self.tickets, *id, &entry.request)
                    || !self.checked.contains(&plan.remote.keys)
                {
                    if self.checking.is_none() {
                        self.checking = Some(*id);
                        let mut keys = Vec::new();
                        plan.remote.keys.encode(&mut keys);
                        control.push(Kind::Check, 0, &keys);
                    }
                    return;
                }
                if range.start < range.end {
                    let Some((rail, len)) = share(rails, self.backlog, stall_timeout) else { return };
                    let len = plan.round_up(len).min(range.len());
                    rail.assign(*id, range.start..range.start + len);
                    range.start += len;
                    self.backlog -= len;
                    entry.unfinished += 1;
                    entry.on_rails += 1;
                    continue;
                }
            }
            entry.unfinished -= 1;
            let id = *id;
            self.queue.pop_front();
            self.settle(id, control);
        }
    }

    pub(super) fn on_landed(&mut self, slice: &Slice, control: &mut Control) {
        let entry = self.entries.get_mut(&slice.transfer).expect("it stays while it has slices");
        entry.unfinished -= 1;
        entry.on_rails -= 1;
        self.settle(slice.transfer, control);
    }

    /// Takes back a slice of a rail that both ends have fenced.
    pub(super) fn on_lost(&mut self, slice: Slice, control: &mut Control) {
        self.entries.get_mut(&slice.transfer).expect("it stays while it has slices").on_rails -= 1;
        self.backlog += slice.range.len();
        self.queue.push_front((slice.transfer, slice.range));
        self.settle(slice.transfer, control);
    }

    /// The cause may have been memory that the peer has dropped.
    pub(super) fn on_rail_failed(&mut self) {
        self.checked.clear();
    }

    /// Gives it no more slices. It ends when those that it has are quiet.
    pub(super) fn fail(&mut self, id: u64, error: Error, control: &mut Control) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.request.failure.get_or_insert(error);
            self.settle(id, control);
        }
    }

    /// Ends a transfer if it has failed and is quiet, or has finished and has nothing to tell.
    fn settle(&mut self, id: u64, control: &mut Control) {
        let Entry { request, unfinished, on_rails, .. } = &self.entries[&id];
        let outcome = match &request.failure {
            Some(error) if *on_rails == 0 => Outcome::Failed(error.clone()),
            None if *unfinished == 0 && request.ticket.is_none() && request.notice.is_none() => {
                Outcome::Done(Vec::new())
            }
            _ => return,
        };
        if let Some(ticket) = request.ticket {
            if take_ticket(&mut self.tickets, id, request) {
                self.tickets.remove(&ticket);
                control.push(Kind::Stopped, ticket, &[]);
            } else if !self.tickets.contains_key(&ticket) {
                control.push(Kind::Abandon, ticket, &[]);
            }
        }
        let entry = self.entries.remove(&id).expect("it was just seen");
        control.finished.push((entry.into_promise(), outcome));
    }

    /// Sends the notices and messages before which all has finished. A message that waits for the peer to read holds back
    /// no ticket's end, since the peer may await that before it reads.
    pub(super) fn announce(&mut self, control: &mut Control) {
        while control.backlog() < NOTICE_BACKLOG {
            let is_full = self.unread >= MESSAGE_WINDOW;
            let next = self.entries.range(if is_full { self.first_unheld } else { 0 }..).next();
            let Some((&id, Entry { request, unfinished: 0, .. })) = next else { return };
            if is_full && request.ticket.is_none() {
                self.first_unheld = id + 1;
                continue;
            }
            let notice = request.notice.as_deref().unwrap_or_default();
            if let Some(ticket) = request.ticket {
                self.tickets.remove(&ticket);
                control.push(Kind::Done, ticket, notice);
            } else {
                self.unread += cost(notice);
                control.push(Kind::Message, 0, notice);
            }
            control.await_receipt(self.entries.remove(&id).expect("it was just seen").into_promise());
        }
    }

    pub(super) fn on_read(&mut self, cost: u64) -> Result<()> {
        let left = (self.unread as u64).checked_sub(cost);
        self.unread = left.ok_or_else(|| violation("it has read more messages than were sent"))? as usize;
        Ok(())
    }

    pub(super) fn on_expect(&mut self, ticket: u64) -> Result<()> {
        if self.tickets.len() >= MOST_TICKETS || self.tickets.contains_key(&ticket) {
            return Err(violation(format_args!("it repeats a ticket, or has more than {MOST_TICKETS}")));
        }
        self.tickets.insert(ticket, None);
        Ok(())
    }

    pub(super) fn on_cancel(&mut self, ticket: u64, control: &mut Control) {
        const CANCELLED: Error =
            Error::from_static(ErrorKind::Cancelled, "the peer has cancelled the transfer");
        match self.tickets.get(&ticket) {
            Some(&Some(id)) => self.fail(id, CANCELLED, control),
            Some(None) => {
                self.tickets.remove(&ticket);
                control.push(Kind::Stopped, ticket, &[]);
            }
            // Its end is on the way.
            None => {}
        }
    }

    /// Returns whether that was all that its transfer waited for.
    pub(super) fn on_verdict(&mut self, is_live: bool, control: &mut Control) -> Result<bool> {
        let id = self.checking.take().ok_or_else(|| violation("it answers a check that was not made"))?;
        let Some(Entry { request, .. }) = self.entries.get(&id) else { return Ok(true) };
        let Plan { remote, len, .. } = request.plan.as_ref().expect("only a plan is checked");
        if is_live && !self.checked.contains(&remote.keys) {
            self.checked.push_front(remote.keys.clone());
            self.checked.truncate(MOST_CHECKED);
        }
        if is_live && take_ticket(&mut self.tickets, id, request) {
            return Ok(*len == 0);
        }
        self.fail(id, if is_live { NO_TICKET } else { NO_MEMORY }, control);
        Ok(true)
    }

    /// Ends them all, once no rail is left.
    pub(super) fn fail_all(&mut self, outcome: &Outcome, control: &mut Control) {
        let entries = std::mem::take(self).entries.into_values();
        control.finished.extend(entries.map(|entry| (entry.into_promise(), outcome.clone())));
    }
}

/// Gives a transfer its ticket, if that is free. Returns whether it has it, or needs none.
fn take_ticket(tickets: &mut HashMap<u64, Option<u64>>, id: u64, request: &Request) -> bool {
    request
        .ticket
        .is_none_or(|ticket| tickets.get_mut(&ticket).is_some_and(|user| *user.get_or_insert(id) == id))
}

impl Entry {
    /// Its memory is let go first, so that a program that hears of the end finds that free.
    fn into_promise(self) -> Promise {
        let last = self.request.plan.and_then(|plan| Arc::into_inner(plan.local.registered));
        let Some(memory) = last else { return self.promise };
        let (promise, outcome) = oneshot::channel();
        let free_and_tell = async move {
            unblock(|| drop(memory)).await;
            if let Ok(outcome) = outcome.await {
                tell(self.promise, outcome);
            }
        };
        spawn(free_and_tell).detach();
        promise
    }
}
