//! Keeping receives posted: small ones that a connection always has, or a ring of long ones while it is busy.

use rdma_core_safe::Buffer;
use rdma_core_safe::internal::{BufferExt, Tether};

use crate::driver::Io;
use crate::managed::engine::{Claim, FlowControl, SPARE_RECEIVES, pooled};

pub(super) struct PostedReceives {
    /// Whether they are those of a shared queue, which are all small.
    is_shared: bool,
    small_len: usize,
    /// The small ones that are not posted.
    small: Vec<Buffer>,
    long: Option<Ring>,
    /// A ring that is no longer wanted. The peer has yet to use up those of its receives that are posted.
    retired: Option<Ring>,
}

struct Ring {
    len: usize,
    posted: usize,
    /// Those for which the queue has had no room yet.
    unposted: Vec<Buffer>,
    /// Those that stand by to replace one that the program is handed, and those that it has been handed.
    spares: Vec<Buffer>,
    handed: Vec<Tether>,
    claim: Claim,
}

impl Ring {
    fn new(mut unposted: Vec<Buffer>, claim: Claim) -> Self {
        let spares = unposted.split_off(unposted.len() - SPARE_RECEIVES);
        Self { len: unposted[0].capacity(), posted: 0, unposted, spares, handed: Vec::new(), claim }
    }

    /// One that the program has just dropped comes first, since the cache has it.
    fn take_spare(&mut self) -> Option<Buffer> {
        let free = self.handed.iter().rposition(Tether::is_free);
        free.and_then(|index| self.handed.remove(index).reclaim()).or_else(|| self.spares.pop())
    }

    /// Gives up all that is not posted.
    fn retire(&mut self, io: &mut Io<'_>) {
        for tether in self.handed.drain(..) {
            self.claim.extend_to(tether.watch(), pooled(self.len));
            io.wakeups().recycle(tether.reclaim());
        }
        self.unposted
            .drain(..)
            .chain(self.spares.drain(..))
            .for_each(|buffer| io.wakeups().recycle(Some(buffer)));
    }
}

impl PostedReceives {
    pub(super) fn new(small_len: usize, is_shared: bool) -> Self {
        Self { is_shared, small_len, small: Vec::new(), long: None, retired: None }
    }

    /// Whether it can start a new ring.
    #[inline]
    pub(super) fn may_grow(&self) -> bool {
        self.retired.is_none()
    }

    fn long_len(&self) -> Option<usize> {
        self.long.as_ref().map(|ring| ring.len)
    }

    /// Takes a long receive for the program, if a spare one can be left in its place.
    pub(super) fn hand_out(&mut self, receive: &mut Buffer) -> Option<Buffer> {
        let ring = self.long.as_mut().filter(|ring| ring.len == receive.capacity())?;
        let mut handed = std::mem::replace(receive, ring.take_spare()?);
        ring.handed.push(handed.tether());
        Some(handed)
    }

    /// Takes back a receive that has been read, and posts it or another.
    #[inline]
    pub(super) fn replace(&mut self, io: &mut Io<'_>, flow: &mut FlowControl, buffer: Buffer) {
        let wanted = self.long_len().unwrap_or(self.small_len);
        if buffer.capacity() == wanted || self.is_shared {
            // A shared queue may have been filled by others, which serves as well.
            if io.post_receive(buffer) || self.is_shared {
                flow.grants.on_posted(wanted);
            }
        } else {
            self.set_aside(io, buffer);
            self.fill(io, flow);
        }
    }

    fn set_aside(&mut self, io: &mut Io<'_>, buffer: Buffer) {
        if buffer.capacity() == self.small_len {
            return self.small.push(buffer);
        }
        io.wakeups().recycle(Some(buffer));
        self.retired.take_if(|ring| {
            ring.posted -= 1;
            ring.posted == 0
        });
    }

    fn fill(&mut self, io: &mut Io<'_>, flow: &mut FlowControl) {
        while io.receive_room() != 0
            && let Some(buffer) = self.long.as_mut().map_or(&mut self.small, |ring| &mut ring.unposted).pop()
        {
            let len = buffer.capacity();
            if io.post_receive(buffer) {
                flow.grants.on_posted(len);
            }
            if let Some(ring) = &mut self.long {
                ring.posted += 1;
            }
        }
    }

    /// Uses these long receives from now on, or with none, the small ones. Only the former needs [`may_grow`](Self::may_grow).
    pub(super) fn resize(
        &mut self,
        io: &mut Io<'_>,
        flow: &mut FlowControl,
        long: Option<(Vec<Buffer>, Claim)>,
    ) {
        if let Some(mut old) = self.long.take() {
            old.retire(io);
            // An earlier ring that is still posted is older, and so is gone by the time that this one is.
            old.posted += self.retired.as_ref().map_or(0, |older| older.posted);
            self.retired = Some(old).filter(|old| old.posted != 0);
        }
        self.long = long.map(|(buffers, claim)| Ring::new(buffers, claim));
        self.fill(io, flow);
    }

    /// Gives up all that it holds, for a connection that has ended.
    pub(super) fn clear(&mut self, io: &mut Io<'_>) {
        if let Some(mut ring) = self.long.take() {
            ring.retire(io);
        }
        self.small.drain(..).for_each(|buffer| io.wakeups().recycle(Some(buffer)));
        self.retired = None;
    }
}
