//! How futures reach the [`Protocol`] of a pair.

use std::any::Any;

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, BufferPool, Failed, Operation};

use super::Locked;
use super::handle::Handle;
use super::protocol::{Io, Protocol, Terms};
use super::table::{Key, Request};

/// The most borrowed bytes that a protocol is given to copy under the lock.
const LONGEST_BORROWED: usize = 256 << 10;

impl Locked<'_> {
    /// Runs `work` on the protocol of a pair, which must be a `P`.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(crate) fn with_protocol<P: Protocol, R>(
        &mut self,
        index: usize,
        work: impl FnOnce(&mut P, &mut Io<'_>) -> R,
    ) -> R {
        let (pair, mut scope) = self.pair(index);
        pair.with_protocol(&mut scope, |protocol, io| {
            work((protocol as &mut dyn Any).downcast_mut().expect("it has that protocol"), io)
        })
    }
}

impl Handle {
    /// Hands its pair to a protocol for good. Long borrowed bytes reach that as a copy from `staging`.
    pub(crate) fn start_protocol(&self, protocol: Box<dyn Protocol>, staging: BufferPool) {
        self.staging.get_or_init(|| staging);
        self.with(|pair, scope| {
            pair.protocol = Some(protocol);
            let ending = pair.health.ending();
            pair.with_protocol(scope, |protocol, io| {
                for completion in io.take_over() {
                    let is_send = completion.operation() == Operation::Receive;
                    let buffer = completion.into_buffer().expect("a receive has its buffer");
                    protocol.on_received(io, buffer, is_send);
                }
                match ending {
                    Some(cause) => protocol.on_end(io, cause),
                    None => protocol.advance(io),
                }
            });
        });
    }

    #[inline]
    pub(crate) fn has_protocol(&self) -> bool {
        self.staging.get().is_some()
    }

    /// Returns as [`Protocol::submit`] does. With `needs_entry`, even one that has finished gets an entry.
    #[inline]
    pub(crate) fn submit_to_protocol(
        &self,
        request: &mut Request<'_>,
        terms: &Terms,
        needs_entry: bool,
    ) -> Option<Key> {
        if request.borrowed().len() > LONGEST_BORROWED {
            match self.staging.get().expect("it has a protocol").copy_from(request.borrowed()) {
                Ok(copy) => drop(request.replace_buffer(copy)),
                Err(error) => return Some(self.refused_entry(Failed::new(error, None))),
            }
        }
        self.driver().with(|locked| {
            let (pair, mut scope) = locked.pair(self.index());
            let (key, wants_poll) = pair.with_protocol(&mut scope, |protocol, io| {
                let key = protocol.submit(io, request, terms);
                let key =
                    key.or_else(|| needs_entry.then(|| io.finished_entry(Ok(()), request.take_buffer())));
                (key, protocol.wants_poll())
            });
            if wants_poll {
                // A task that only sends has no other occasion to poll.
                locked.poll_queue();
            }
            key
        })
    }

    /// Makes an entry that has failed, for a pair with a protocol.
    #[cold]
    pub(crate) fn refused_entry(&self, refused: Failed<Option<Buffer>>) -> Key {
        let (error, buffer) = refused.into_parts();
        self.with(|pair, scope| pair.with_protocol(scope, |_, io| io.finished_entry(Err(error), buffer)))
    }
}
