//! One step of a program, from its first poll to its outcome.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;
use std::{mem, thread};

use futures::future::{Either, select};
use rdma_async::managed::Connection;
use rdma_async::verbs::transport::Rc;
use rdma_async::{
    Access, Batch, Buffer, Cancelled, Data, Error, ErrorKind, Region, RemoteRegion, Resources, Returned,
    Transfer,
};

use crate::model::{Outcome, POISON, contents, tag_of};
use crate::pause;
use crate::plan::{ARENA_LEN, Action, Handling, Memory, Step};
use crate::run::{Run, bytes_of};

#[derive(Clone, Copy)]
pub struct Job<'a, 'plan> {
    pub run: &'a Run<'plan>,
    pub connection: &'a Connection,
    pub end: usize,
    pub index: usize,
    pub step: &'a Step,
}

/// How a transfer or a batch has ended.
enum Ended<R> {
    Done(R),
    /// Nothing more of it moves, and not all of it has.
    Stopped,
    /// It may still be moving.
    Left,
}

impl Job<'_, '_> {
    pub fn contents(self) -> Vec<u8> {
        contents(tag_of(self.index), self.step.range.clone())
    }

    pub fn settle(self, outcome: Outcome) {
        self.run.model(self.end).settle(self.index, outcome);
    }

    fn note(self, event: &'static str) {
        self.run.model(self.end).events.insert(event);
    }

    fn remote(self, range: Range<usize>) -> RemoteRegion {
        self.run.arenas[1 - self.end].remote().slice(range.start as u64..range.end as u64).unwrap()
    }

    fn resources(&self) -> &Resources {
        match self.step.memory {
            Memory::ForeignBuffer | Memory::ForeignSpan => &self.run.other_domains[self.end],
            _ => self.connection.resources(),
        }
    }

    /// Its first poll is the library's first too.
    pub async fn perform(self) {
        let link = &self.run.hosts.link;
        match self.step.action {
            Action::Add => {
                let add = self.connection.fetch_and_add(self.remote(ARENA_LEN..ARENA_LEN + 8), 1);
                if let Ended::Done(earlier) = self.follow(add).await {
                    self.run.model(self.end).added(self.index, earlier);
                }
            }
            Action::Drain => _ = self.deliver(self.connection.drain()).await,
            Action::Close => {
                self.run.is_closing.set(true);
                self.deliver(self.connection.close()).await;
            }
            Action::Cut => link.cut(),
            Action::Blink => {
                link.cut();
                // Other tasks must not delay the repair until the retries have run out.
                thread::sleep(Duration::from_micros(300));
                link.repair();
            }
            _ => {
                let is_registered = match self.step.memory {
                    Memory::Borrowed => None,
                    Memory::Span | Memory::ForeignSpan => self.move_region().await,
                    _ => self.move_buffer().await,
                };
                // The program's own memory may meet a limit. It then borrows its bytes, or goes without its READ.
                if is_registered.is_none() {
                    match self.step.action {
                        Action::Read | Action::ReadBatch(_) => self.settle(Outcome::Withdrawn(0..0)),
                        _ => _ = self.put(&self.contents()[..]).await,
                    }
                }
            }
        }
    }

    async fn deliver(self, call: impl Future<Output = rdma_async::Result<()>>) {
        if self.run.expect(call.await).is_some() {
            self.run.model(self.end).deliver(self.index);
        }
    }

    /// Returns `None` if there is no memory for the buffer.
    async fn move_buffer(self) -> Option<()> {
        let (bytes, pool) = (self.contents(), self.resources().pool());
        let (front, back) = bytes.split_at(bytes.len() / 3);
        let buffer = match self.step.memory {
            Memory::Chain => pool.copy_from(front).ok()?.chain(pool.copy_from(back).ok()?),
            _ => pool.copy_from(&bytes).ok()?,
        };
        if self.step.action == Action::Read {
            let read = self.connection.read(buffer, self.remote(self.step.range.clone()));
            if let Ended::Done(buffer) = self.follow(read).await {
                self.run.model(self.end).read(self.index, &buffer);
            }
        } else if self.step.memory == Memory::Shared {
            self.put(&buffer.freeze()).await;
        } else if let Ended::Done(mut buffer) = self.put::<Buffer>(buffer).await {
            let own = 0..buffer.len();
            assert!(buffer[..] == bytes[own.clone()], "step {} got another buffer back", self.index);
            buffer.copy_from_slice(&contents(POISON, own));
        }
        Some(())
    }

    /// Returns `None` if there is no memory for the region.
    async fn move_region(self) -> Option<()> {
        let (range, len) = (&self.step.range, self.step.range.len());
        let region = Region::anonymous(self.resources().domain(), len + 1, Access::empty()).ok()?;
        region.write_at(&self.contents(), 0).unwrap();
        let entries = |entry_len| {
            let starts = (0..len).step_by(entry_len).rev();
            Vec::from_iter(starts.map(|start| {
                let end = len.min(start + entry_len);
                (region.span(start..end).unwrap(), self.remote(range.start + start..range.start + end))
            }))
        };
        let (connection, span) = (self.connection, region.span(..len).unwrap());
        let ended = match self.step.action {
            Action::Read => self.follow(connection.read_into(span, self.remote(range.clone()))).await,
            Action::ReadBatch(entry_len) => {
                self.follow_batch(connection.read_batch(entries(entry_len)), entry_len).await
            }
            Action::WriteBatch(entry_len) => {
                self.follow_batch(connection.write_batch(entries(entry_len)), entry_len).await
            }
            _ => self.put(span).await,
        };
        let is_read = matches!(self.step.action, Action::Read | Action::ReadBatch(_));
        match ended {
            Ended::Done(()) if is_read => {
                self.run.model(self.end).read(self.index, &bytes_of(&region, 0..len))
            }
            Ended::Left if self.step.handling == Handling::Forget => return Some(()),
            Ended::Left if self.run.expect(connection.drain().await).is_none() => return Some(()),
            _ => {}
        }
        region.write_at(&contents(POISON, range.clone()), 0).unwrap();
        if is_read && self.step.handling != Handling::Await {
            self.run.poisoned.borrow_mut().push((region, range.clone()));
        }
        Some(())
    }

    /// Sends or WRITEs.
    async fn put<'a, D: Data<'a>>(&'a self, data: D) -> Ended<D::Returned> {
        let mut transfer = match self.step.action {
            Action::Send => self.connection.send(data),
            _ => self.connection.write(data, self.remote(self.step.range.clone())),
        };
        if self.step.has_immediate {
            transfer = transfer.immediate(self.index as u32);
        }
        self.follow(transfer).await
    }

    async fn follow<R: Returned>(self, mut transfer: Transfer<'_, Rc, R>) -> Ended<R> {
        if self.step.handling == Handling::Unsignalled {
            self.conclude(transfer.unsignalled().await);
            return Ended::Left;
        }
        if let Some(result) = self.wait(&mut transfer).await {
            return self.conclude(result);
        }
        if !matches!(self.step.handling, Handling::CancelAfter(_)) {
            return self.leave(transfer);
        }
        match transfer.cancel().await {
            Ok(Cancelled::Withdrawn(_)) => {
                self.note("a transfer was withdrawn");
                self.settle(Outcome::Withdrawn(0..0));
                Ended::Stopped
            }
            Ok(Cancelled::Finished(returned)) => {
                self.note("a cancelled transfer finished");
                self.conclude(Ok::<R, Error>(returned))
            }
            Err(error) => self.conclude(Err(error)),
        }
    }

    async fn follow_batch(self, mut batch: Batch<'_>, entry_len: usize) -> Ended<()> {
        if self.step.has_immediate {
            batch = batch.immediate(self.index as u32);
        }
        if let Some(result) = self.wait(&mut batch).await {
            return self.conclude(result);
        }
        if !matches!(self.step.handling, Handling::CancelAfter(_)) {
            return self.leave(batch);
        }
        match batch.cancel().await {
            Ok(moved) if !moved.is_complete => {
                let range = &self.step.range;
                if moved.bytes > 0 {
                    self.note("a batch stopped part of the way");
                }
                // The entries go from the last to the first, and the one after the whole ones may have begun.
                let start = (range.len() - moved.bytes) / entry_len * entry_len;
                let start = if moved.bytes == 0 { range.end } else { range.start + start };
                self.settle(Outcome::Withdrawn(start..range.end));
                Ended::Stopped
            }
            result => self.conclude(result.map(drop)),
        }
    }

    /// Waits for as long as the step's handling says.
    async fn wait<F: Future + Unpin>(self, future: &mut F) -> Option<F::Output> {
        match self.step.handling {
            Handling::Await | Handling::Unsignalled => Some(future.await),
            Handling::Forget => race(future, 0).await,
            Handling::DropAfter(time) | Handling::CancelAfter(time) => race(future, time).await,
        }
    }

    fn leave<R>(self, future: impl Future) -> Ended<R> {
        if self.step.handling == Handling::Forget {
            mem::forget(future);
        }
        Ended::Left
    }

    fn conclude<R>(self, result: Result<R, impl Into<Error>>) -> Ended<R> {
        let result: Result<R, Error> = result.map_err(Into::into);
        let is_short = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfResources);
        if is_short && self.run.model(self.end).may_fail_alone(self.index) {
            self.settle(Outcome::Withdrawn(0..0));
            return Ended::Stopped;
        }
        let returned = self.run.expect(result);
        self.settle(if returned.is_some() { Outcome::Done } else { Outcome::Failed });
        returned.map_or(Ended::Stopped, Ended::Done)
    }
}

/// Polls `future` first, and gives up on it after a pause.
async fn race<F: Future + Unpin>(future: &mut F, microseconds: u64) -> Option<F::Output> {
    match select(future, pin!(pause(microseconds))).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
