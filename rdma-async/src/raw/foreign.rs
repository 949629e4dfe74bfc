//! Sending a buffer of another domain, or reading into one, as though its bytes were borrowed.
//!
//! The driver copies those to a buffer of the connection's own, and keeps the request's place while it waits for one.

use std::borrow::Cow;

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, Failed, Operation};

use crate::driver::{Outcome, Request};

/// The program's buffer, while one from the connection's own pool stands in for it.
pub(super) struct Foreign {
    pub(super) buffer: Buffer,
    is_read_into: bool,
}

impl Foreign {
    /// Gives `submit` the request with its buffer's bytes borrowed. Returns that buffer, unless it is shared.
    pub(super) fn submit(
        place: &mut Option<Request<'_>>,
        submit: impl FnOnce(&mut Option<Request<'_>>),
    ) -> Option<Box<Self>> {
        let mut request = place.take().expect("it is submitted once");
        let is_read_into = request.operation() == Operation::Read;
        let is_chain = request.buffer().is_some_and(|buffer| buffer.segments().nth(1).is_some());
        if is_read_into && (is_chain || request.payload_len() == 0) {
            // The post refuses it.
            submit(&mut Some(request));
            return None;
        }
        let shared = request.shared().cloned();
        let owned = request.take_buffer();
        let buffer = owned.as_ref().or(shared.as_deref()).expect("it has a buffer");
        let bytes = match is_chain {
            true => Cow::Owned(Vec::from_iter(buffer.segments().map(|segment| &segment[..])).concat()),
            false => Cow::Borrowed(&buffer[..]),
        };
        submit(&mut Some(request.with_bytes(&bytes)));
        owned.map(|buffer| Box::new(Self { buffer, is_read_into }))
    }

    pub(super) fn restore(mut self, outcome: Outcome) -> Outcome {
        let stand_in = match outcome {
            Ok(stand_in) => stand_in,
            Err(failed) => return Err(Failed::new(failed.into(), Some(self.buffer))),
        };
        if let Some(read) = stand_in.filter(|_| self.is_read_into) {
            self.buffer.copy_from_slice(&read);
        }
        Ok(Some(self.buffer))
    }
}
