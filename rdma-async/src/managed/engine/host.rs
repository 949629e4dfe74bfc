//! All that an engine knows of the world: the kinds of memory that it holds, and what it can ask for.

use std::alloc::Layout;
use std::ops::{DerefMut, Range};
use std::time::{Duration, Instant};

use rdma_core_safe::{Access, Error, RemoteRegion, Result};

use crate::managed::protocol::Hello;

/// The memory that an engine holds for its host. It looks inside only as far as this says.
pub(crate) trait Memory {
    /// Registered memory for one message, with just that selected.
    type Buffer: DerefMut<Target = [u8]>;
    /// The bytes of a long message that is being sent.
    type Source: Clone;
    /// The right of the peer to read a range of a source.
    type Key;
    /// Memory that is lent to the peer.
    type Loan: Clone + PartialEq;
    /// A WRITE, READ, atomic or batch, with its local memory.
    type Work;

    /// `None` for memory that the CPU must not touch.
    fn bytes(source: &Self::Source) -> Option<&[u8]>;
    fn is_write(work: &Self::Work) -> bool;
    /// A READ of `region` into `buffer` at `offset`.
    fn fetch(buffer: Self::Buffer, offset: usize, region: RemoteRegion) -> Self::Work;
    /// That buffer again, unless the device has kept it.
    fn fetched(work: Self::Work) -> Option<Self::Buffer>;
}

/// What an engine asks for. No call is slow, and none calls back into the engine.
pub(crate) trait Host<M: Memory> {
    fn now(&self) -> Instant;
    /// Asks for a `tick` at this time, or sooner.
    fn tick_at(&mut self, at: Instant);

    /// Whether a frame of `len` bytes can be transmitted now. If not, [`Job::Grow`] is needed first.
    fn reserve_frame(&mut self, len: usize) -> bool;
    /// Sends the frame that was reserved. If it is `signalled`, its completion comes to `on_sent`.
    fn transmit(&mut self, head: &[u8], payload: &[u8], immediate: Option<u32>, signalled: bool);
    /// How many transmitted frames wait for room in the send queue.
    fn unposted_frames(&self) -> usize;
    /// Posts a range of the work, which comes back to `on_transferred`. Work comes back in order.
    fn post(&mut self, work: M::Work, range: Range<usize>, immediate: Option<u32>);

    /// A buffer for a message, if one is to be had without registering memory.
    fn idle_buffer(&mut self, len: usize) -> Option<M::Buffer>;
    fn start(&mut self, job: Job<M>);
    /// Says that a second has passed since the connection was used, and whether it has been used since.
    fn tidy(&mut self, is_quiet: bool);

    /// Gives the outcome of what the program started under `id`, if anybody did, with its memory.
    fn finish(&mut self, id: Option<usize>, result: Result<()>, memory: Returned<M>);
    fn wake(&mut self, topic: Topic);
    /// Adds the peer and the device to the error that has ended the connection.
    fn locate(&self, error: Error) -> Error;
    /// Names a state that the connection has entered.
    fn trace(&mut self, state: &'static str);
}

/// Slow work. The host does it elsewhere, and hands its [`Done`] to the engine.
pub(crate) enum Job<M: Memory> {
    /// Makes room for frames of this length.
    Grow(usize),
    /// Gets a buffer for the message with this number, and fills it with `contents` if there are any.
    Allocate {
        number: u64,
        len: usize,
        contents: Option<Vec<u8>>,
    },
    /// Moves unread messages to memory that is not locked.
    Unpin(Vec<(u64, M::Buffer)>),
    /// Makes a key for the range. Unless it must be `whole`, any start of it will do.
    Expose {
        body: usize,
        source: M::Source,
        range: Range<usize>,
        whole: bool,
    },
    /// Allocates zeroed memory, and makes a key for it.
    Grant {
        layout: Layout,
        access: Access,
    },

    // These three are done in the order in which they were started.
    Revoke {
        body: usize,
        key: M::Key,
    },
    EndLease {
        lease: u32,
        loan: M::Loan,
        end: LoanEnd,
    },
    Disconnect(Error),
}

/// The outcome of each kind of [`Job`].
pub(crate) enum Done<M: Memory> {
    Grown(Result<(), Shortage>),
    Allocated {
        number: u64,
        buffer: Result<M::Buffer, Shortage>,
        contents: Option<Vec<u8>>,
    },
    Unpinned(Vec<(u64, Vec<u8>)>),
    Exposed {
        body: usize,
        key: Result<(M::Key, RemoteRegion), Shortage>,
    },
    Granted(Option<(M::Loan, RemoteRegion)>),
    Revoked {
        body: usize,
    },
    /// With the buffer, if it was handed back and no `Loan` is there to take it.
    LeaseEnded {
        lease: u32,
        unclaimed: Option<M::Buffer>,
    },
    Disconnected,
}

/// Memory that could not be registered.
pub(crate) struct Shortage {
    pub(crate) error: Error,
    pub(crate) outlook: Outlook,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outlook {
    /// Transfers that use the same budget have moved on since the last attempt.
    Easing,
    Stalled,
    /// No amount of waiting would help.
    Hopeless,
}

/// Memory that an engine has finished with.
pub(crate) enum Returned<M: Memory> {
    Nothing,
    Buffer(M::Buffer),
    Source(M::Source),
    Work(M::Work),
}

/// What a task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    /// The next message, or the end of them.
    Receive,
    /// Room to write, or the end of closing.
    Send,
    /// An immediate, a lease or an answer.
    Other,
}

/// Why a [`Loan`](crate::managed::Loan) ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LoanEnd {
    /// The peer handed it back.
    HandedBack,
    /// The peer dropped it.
    Released,
    /// Its term ran out.
    Expired,
    /// The connection ended.
    Disconnected,
}

/// What is fixed for the life of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) own: Hello,
    pub(crate) peer: Hello,
    pub(crate) prefetch: usize,
    /// What the peer may do through this connection.
    pub(crate) access: Access,
    pub(crate) max_requested_bytes: usize,
    pub(crate) max_requested_access: Access,
    pub(crate) lease_term: Duration,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) timeout: Duration,
    pub(crate) send_depth: usize,
    /// The longest message whose body goes in frames by choice.
    pub(crate) eager_len: usize,
    pub(crate) carries_immediates: bool,
    /// Whether a send's completion proves that it has arrived.
    pub(crate) completes_on_delivery: bool,
    pub(crate) opening: Opening,
}

/// Which end sends the first frame, on a transport where that matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Opening {
    Either,
    Ours,
    Peers,
}

impl Settings {
    /// Whether both ends speak the bulk extension.
    pub(crate) fn is_bulk(&self) -> bool {
        self.own.byte_window.is_some() && self.peer.byte_window.is_some()
    }

    /// The longest message to send in one frame.
    pub(crate) fn small_len(&self) -> usize {
        self.own.small_len.min(self.peer.small_len).min(self.peer.max_message_len) as usize
    }
}
