//! Blocking on the non-blocking event descriptors.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::error::{Error, Result};

pub(crate) fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|errno| Error::os("make an event descriptor non-blocking", errno))
}

/// Calls `take` whenever `descriptor` is readable, until it yields something or `timeout` passes.
pub(crate) fn until_taken<T>(
    descriptor: BorrowedFd<'_>,
    timeout: Option<Duration>,
    mut take: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    if timeout == Some(Duration::ZERO) {
        return take();
    }
    let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut left = timeout;
    loop {
        let limit = left.map_or(PollTimeout::NONE, |left| {
            PollTimeout::try_from(left.as_nanos().div_ceil(1_000_000)).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut [PollFd::new(descriptor, PollFlags::POLLIN)], limit) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(Error::os("wait for an event", errno)),
        }
        if let Some(taken) = take()? {
            return Ok(Some(taken));
        }
        left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            return Ok(None);
        }
    }
}
