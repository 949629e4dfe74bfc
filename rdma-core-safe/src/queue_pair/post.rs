//! The data path of a queue pair.

use std::ops::RangeBounds;
use std::ptr;

use super::handle::QueuePair;
use crate::error::{Error, ErrorKind, Failed, Result};
use crate::memory::{
    Access, Buffer, MemoryWindow, OwnedWindow, PendingBind, RemoteKey, RemoteRegion, Span, WindowKind,
};
use crate::queue::posting::{post_error, refuse_one};
use crate::queue::ring::Kind;
use crate::queue::staging::{Link, SIGNALLED, signalled_request};
use crate::state::{CanReceive, CanSend};
use crate::status::Operation;
use crate::transport::{Connected, Transport};
use crate::work::Request;
use crate::{raw, sys};

impl<T: Transport, S: CanSend> QueuePair<T, S> {
    /// Posts a request. Its [`Completion`](crate::Completion) carries `tag` and gives its buffer back.
    ///
    /// # Errors
    ///
    /// [`QueueFull`](crate::ErrorKind::QueueFull), an invalid request, or the queue pair's earlier
    /// failure. The buffer comes back with the error. The exception is a device that fails the post
    /// and may yet run it: the buffer then comes back in a completion, at the latest after a RESET.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[doc(alias = "ibv_post_send")]
    pub fn post_send(&self, request: Request<'_, T>, tag: u64) -> Result<(), Failed<Option<Buffer>>> {
        // SAFETY: this is a send ring.
        unsafe { self.0.sends.post(request, tag) }
    }

    /// Posts `(request, tag)` pairs with one doorbell for every 32, and returns how many it took.
    ///
    /// It stops taking them when the queue is full or one fails, and the rest stay in the iterator. The
    /// iterator runs under the completion queue's lock: it must not use that queue or its queue pairs.
    ///
    /// # Errors
    ///
    /// An invalid request's buffer comes back with the error, and those before it are posted.
    /// Requests that the device refuses come back at the next poll, ahead of any still outstanding, as
    /// [`Cancelled`](crate::Status::Cancelled) completions. [`Error::posted`] says how many were posted.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn post_send_batch<'a>(
        &self,
        requests: &mut impl Iterator<Item = (Request<'a, T>, u64)>,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        // SAFETY: this is a send ring.
        unsafe { self.0.sends.post_all(requests) }
    }

    /// How many more sends it takes now.
    pub fn send_room(&self) -> usize {
        self.0.sends.with_ring(|ring| ring.room() as usize)
    }

    /// Posts `requests` as one chain, unchecked. The error comes with how many were certainly
    /// queued; if it comes with `None`, any of them may have been.
    ///
    /// # Safety
    ///
    /// - Until a request is known to have finished, by a completion or a successful RESET, its memory
    ///   and destination must stay alive. What the device reads must not be written meanwhile, and
    ///   what it writes must not be used. Inline data need only be readable now. Dropping the queue
    ///   pair proves nothing, since that cannot report a failure.
    /// - No RESET of the queue pair may run during the call: providers rewind its queues unlocked.
    /// - The verbs must suit the transport, and on UD each request must come from `send_to`.
    /// - Raw and safe requests together must never exceed the send depth, which is all the room that
    ///   the completion queue has reserved.
    #[inline]
    pub unsafe fn post_send_raw(
        &self,
        requests: &mut [raw::SendRequest<'_>],
    ) -> Result<(), Failed<Option<usize>>> {
        // SAFETY: the request type is transparent, the queue pair is alive, and the caller vouches.
        unsafe {
            self.post_raw(requests.as_mut_ptr().cast(), requests.len(), |first, bad| {
                sys::operation!(self.raw(), post_send(first, bad))
            })
        }
    }
}

impl<T: Transport, S: CanReceive> QueuePair<T, S> {
    /// Posts the whole capacity of a buffer, or of a chain, for one incoming message.
    ///
    /// On UD the first [`HEADER_LEN`](crate::transport::Ud::HEADER_LEN) bytes take the routing
    /// header, and the completion selects what follows. Errors are as for
    /// [`post_send`](Self::post_send). With a shared receive queue, this posts to that.
    #[inline]
    #[doc(alias = "ibv_post_recv")]
    pub fn post_receive(&self, buffer: Buffer, tag: u64) -> Result<(), Failed<Option<Buffer>>> {
        // SAFETY: this is a receive ring.
        unsafe { self.0.receive_ring().post(buffer, tag) }
    }

    /// Posts `(buffer, tag)` pairs, as [`post_send_batch`](Self::post_send_batch) does requests.
    #[inline]
    pub fn post_receive_batch(
        &self,
        buffers: &mut impl Iterator<Item = (Buffer, u64)>,
    ) -> Result<usize, Failed<Option<Buffer>>> {
        // SAFETY: this is a receive ring.
        unsafe { self.0.receive_ring().post_all(buffers) }
    }

    /// Posts a [`Span`] or a whole [`Region`](crate::Region) for one incoming message, on RC or UC.
    ///
    /// The completion has no buffer, and [tells the length](crate::Completion::received_len).
    ///
    /// # Errors
    ///
    /// The providers of mlx5 and hns copy small messages with the CPU. There, a region that an `unsafe`
    /// call made is [`Unsupported`](ErrorKind::Unsupported), unless `MLX5_SCATTER_TO_CQE=0` turns that off. They also
    /// need its real address, so the first receive into a region that has a remote right registers it once more.
    pub fn post_receive_into<'a>(&self, span: impl Into<Span<'a>>, tag: u64) -> Result<()> {
        // SAFETY: this is a receive ring.
        Ok(unsafe { self.0.receive_ring().post(span.into(), tag) }?)
    }

    /// How many more receives it takes now.
    pub fn receive_room(&self) -> usize {
        self.0.receive_ring().with_ring(|ring| ring.room() as usize)
    }

    /// Posts receives as one chain, unchecked.
    ///
    /// # Safety
    ///
    /// As for [`post_send_raw`](Self::post_send_raw), with the receive depth. The queue pair must
    /// have no shared receive queue.
    #[inline]
    pub unsafe fn post_receive_raw(
        &self,
        requests: &mut [raw::ReceiveRequest<'_>],
    ) -> Result<(), Failed<Option<usize>>> {
        // SAFETY: the request type is transparent, the queue pair is alive, and the caller vouches.
        unsafe {
            self.post_raw(requests.as_mut_ptr().cast(), requests.len(), |first, bad| {
                sys::operation!(self.raw(), post_recv(first, bad))
            })
        }
    }
}

impl<T: Transport, S> QueuePair<T, S> {
    /// # Safety
    ///
    /// `first` must point to `len` requests that nothing else uses.
    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn post_raw<Raw: Link>(
        &self,
        first: *mut Raw,
        len: usize,
        post: impl FnOnce(*mut Raw, &mut *mut Raw) -> i32,
    ) -> Result<(), Failed<Option<usize>>> {
        self.0.check_process().map_err(|error| Failed::new(error, Some(0)))?;
        let Some(last) = len.checked_sub(1) else { return Ok(()) };
        // SAFETY: the caller's promise.
        unsafe {
            for index in 0..last {
                (*first.add(index)).set_next(first.add(index + 1));
            }
            (*first.add(last)).set_next(ptr::null_mut());
        }
        let mut bad = ptr::null_mut();
        match post(first, &mut bad) {
            0 => Ok(()),
            code => {
                let queued = (0..len).find(|&index| first.wrapping_add(index) == bad);
                Err(Failed::new(
                    post_error::<Raw>(self.0.number.0, code).with_device(self.0.context()),
                    queued,
                ))
            }
        }
    }
}

impl<T: Connected, S: CanSend> QueuePair<T, S> {
    /// Posts a request that binds `window` to a range of its memory, with the remote rights of `access`.
    ///
    /// Returns the description for the peer, which holds once the request has completed. A SEND
    /// posted after this may carry it.
    ///
    /// # Errors
    ///
    /// On Soft-RoCE a window opens all of its memory, so any smaller range is [`Unsupported`](ErrorKind::Unsupported).
    /// On mlx5 a range of over 2 GiB is [`LimitExceeded`](ErrorKind::LimitExceeded).
    #[doc(alias = "ibv_bind_mw", alias = "IBV_WR_BIND_MW")]
    pub fn bind_window(
        &self,
        window: &MemoryWindow,
        range: impl RangeBounds<u64>,
        access: Access,
        tag: u64,
    ) -> Result<RemoteRegion> {
        let context = self.domain().context();
        context.process().check()?;
        if window.memory().domain() != self.domain() {
            return Err(Error::invalid(
                "cannot bind a window of another protection domain than the queue pair's",
            ));
        }
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let len = window.memory().remote().slice(range)?.len;
        if context.quirks().ignores_window_bounds && len != 0 && len != window.memory().len() as u64 {
            let message = "cannot bind a window to a part of its memory: Soft-RoCE would open all of it; \
                           register that part with `Span::register_at_fresh_address`";
            return Err(context.error(ErrorKind::Unsupported, message));
        }
        if let Some(limit) = context.quirks().max_window_len {
            context.check_limit("a window length", len as usize, limit)?;
        }

        let mut binding = window.lock();
        let Some(raw_window) = binding.raw.filter(|_| binding.owner.is_none_or(|owner| owner == self.0.raw))
        else {
            return Err(Error::invalid("cannot bind a type 2 window of another queue pair; make a new one"));
        };
        if window.is_spoilt() {
            let message = "cannot bind a window whose last bind failed or was cancelled; make a new one";
            return Err(Error::from_static(ErrorKind::InvalidState, message));
        }
        let raw_window = raw_window.as_ptr();
        // SAFETY: the window is alive, and we hold the lock of its key.
        let key = unsafe { (*raw_window).rkey };
        // Only the low 8 bits of a key change. For type 1, every provider counts them up like this.
        let rkey = key & !0xff | key.wrapping_add(1) & 0xff;
        let registration = window.registration_for(&mut binding, rkey)?;
        let mut remote = registration.remote().slice(range)?;
        let info = sys::ibv_mw_bind_info {
            mr: registration.as_raw().cast(),
            addr: remote.address,
            length: remote.len,
            mw_access_flags: (access & Access::REMOTE).bits(),
        };
        let claims = window.kind() == WindowKind::Type2 && binding.owner.is_none();
        let control = claims.then(|| self.0.control.lock());
        let mut table = self.0.sends.queue.lock();
        let ring = table.ring(self.0.sends.index);
        if ring.room() == 0 {
            return Err(ring.refusal());
        }
        if let Some(mut control) = control {
            binding.owner = Some(self.0.raw);
            control.windows.retain(OwnedWindow::is_alive);
            control.windows.push(window.owned());
        }
        let id = ring.push(Kind::Send, tag, Operation::BindWindow, None);
        ring.kept(id).bind = PendingBind::new(window);
        // SAFETY: all three objects are alive and of one domain, the range is within the memory, and
        // the window keeps that registered. We hold the lock of its key.
        let (code, named, new_key) = unsafe {
            if window.kind() == WindowKind::Type1 {
                let mut bind = sys::ibv_mw_bind { wr_id: id, send_flags: SIGNALLED, bind_info: info };
                // This call cannot name the request. Only Soft-RoCE fails one that it has queued.
                let named = !context.attributes().is_soft_roce();
                (sys::operation!(self.raw(), bind_mw(raw_window, &mut bind)), named, (*raw_window).rkey)
            } else {
                let mut request = signalled_request(id, sys::ibv_wr_opcode::IBV_WR_BIND_MW);
                let mut bad = ptr::null_mut();
                request.bind_mw_tso_union.bind_mw = sys::bind_mw_t { mw: raw_window, rkey, bind_info: info };
                (sys::operation!(self.raw(), post_send(&mut request, &mut bad)), !bad.is_null(), rkey)
            }
        };
        if code != 0 {
            return Err(refuse_one::<sys::ibv_send_wr>(ring, id, named, code).into());
        }
        // SAFETY: we hold the lock of its key. Providers name the window by it in the next bind.
        unsafe { (*raw_window).rkey = new_key };
        binding.posted += 1;
        remote.key = RemoteKey(new_key);
        Ok(remote)
    }
}
