//! Sending a buffer of another domain, or reading into one, through a buffer of the connection's own.

use std::io::Write;

use rdma_core_safe::internal::RequestExt;
use rdma_core_safe::{Buffer, BufferPool, Failed, Operation, Request, Result};

use crate::driver::Outcome;

/// The program's buffer, while one from the connection's own pool stands in for it.
pub(super) struct Foreign {
    pub(super) buffer: Buffer,
    is_read_into: bool,
}

impl Foreign {
    /// Gives a request a buffer of `pool`. Returns the one that it had, unless that is shared.
    pub(super) fn replace<T>(request: &mut Request<'_, T>, pool: &BufferPool) -> Result<Option<Box<Self>>> {
        let is_read_into = request.operation() == Operation::Read;
        let Some(foreign) = request.buffer() else { return Ok(None) };
        let stand_in = if !is_read_into {
            let mut copy = pool.with_capacity(request.payload_len())?;
            foreign.segments().for_each(|bytes| copy.write_all(bytes).expect("it has room for them all"));
            copy
        } else if foreign.is_empty() || foreign.segments().nth(1).is_some() {
            // The post refuses it.
            return Ok(None);
        } else {
            pool.zeroed(foreign.len())?
        };
        Ok(request.replace_buffer(stand_in).map(|buffer| Box::new(Self { buffer, is_read_into })))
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
