//! The settings of managed connections.

use std::time::Duration;

use rdma_core_safe::{Access, Error, ErrorKind, Result};

use super::engine::Settings;
use super::wire::{FIRST_CREDITS, Hello, SLACK};
use crate::Reactor;
use crate::raw::Managed;

/// The settings of a managed [`Connection`](super::Connection) or [`Listener`](super::Listener).
///
/// ```
/// use rdma_async::{Access, managed::Options};
///
/// // The peer may only read, and may not ask for memory at all.
/// let options = Options::new().raw(|raw| raw.access(Access::REMOTE_READ)).max_requested_bytes(0);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) raw: crate::Options,
    own_domain: Option<bool>,
    shared_receives: Option<usize>,
    /// The limits that this end announces. One that is too large for its field is kept as the largest, which `for_raw` refuses.
    hello: Hello,
    lease_term: Duration,
    max_requested_bytes: usize,
    max_requested_access: Access,
    keep_alive: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The default settings.
    pub fn new() -> Self {
        Self {
            raw: crate::Options::new(),
            own_domain: None,
            shared_receives: None,
            hello: Hello {
                small_len: 4096,
                max_message_len: 64 << 20,
                message_window: 1024,
                max_leases: 256,
                byte_window: 4 << 20,
            },
            lease_term: Duration::MAX,
            max_requested_bytes: 64 << 20,
            max_requested_access: Access::REMOTE,
            keep_alive: Some(Duration::from_secs(10)),
        }
    }

    /// Changes the settings of the raw connection beneath: its resources, access, timeout, retries
    /// and so on. The managed layer chooses the private data, the receives and the keep-alive, so setting those
    /// there is [`InvalidInput`](ErrorKind::InvalidInput).
    pub fn raw(mut self, change: impl FnOnce(crate::Options) -> crate::Options) -> Self {
        self.raw = change(self.raw);
        self
    }

    /// As [the raw option](crate::Options::device).
    pub fn device(self, name: &str) -> Self {
        self.raw(|raw| raw.device(name))
    }

    /// As [the raw option](crate::Options::reactor).
    pub fn reactor(self, reactor: Reactor) -> Self {
        self.raw(|raw| raw.reactor(reactor))
    }

    /// As [the raw option](crate::Options::spin).
    pub fn spin(self, budget: Duration) -> Self {
        self.raw(|raw| raw.spin(budget))
    }

    /// Whether each connection gets a protection domain and pool of its own, so that its peer cannot
    /// reach what was lent to another. The default is yes, unless it is given
    /// [`resources`](crate::Options::resources). Only those can be shared.
    pub fn own_domain(mut self, own: bool) -> Self {
        self.own_domain = Some(own);
        self
    }

    /// Keeps `depth` receives posted for all of a listener's connections, or for all the clients that have equal
    /// settings, instead of some for each. An idle connection then keeps 64 bytes of its pool. 256 is enough for most servers.
    ///
    /// Each keeps its own domain, unless [the device demands](crate::verbs::Quirks::shares_within_domain) one for all,
    /// as Soft-RoCE does. There, one that asks for its [own domain](Self::own_domain) keeps its own
    /// receives. So do those on a device that has no shared receive queues, and those on iWARP, which cannot make a
    /// sender wait for a receive.
    #[doc(alias = "SRQ")]
    pub fn shared_receive_queue(mut self, depth: usize) -> Self {
        self.shared_receives = Some(depth);
        self
    }

    /// The longest message to receive, up to 1 GiB. The default is 64 MiB.
    pub fn max_message_len(mut self, bytes: usize) -> Self {
        self.hello.max_message_len = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// The longest message that fits the receives which an idle connection has, from 64 bytes to 1 MiB. The default is 4 KiB.
    /// The connection keeps 24 buffers of this size.
    pub fn small_message_len(mut self, bytes: usize) -> Self {
        self.hello.small_len = bytes.try_into().unwrap_or(u32::MAX);
        self
    }

    /// How many messages the peer may send before we read any, from 1 to 4,096. So many immediates may wait too, and at
    /// least 8. The default is 1,024, and the smaller of the two ends' values applies. Room is given back half a window at
    /// a time, so a sender may wait once more than half a window is unread.
    pub fn window(mut self, messages: usize) -> Self {
        self.hello.message_window = messages.try_into().unwrap_or(u16::MAX);
        self
    }

    /// How many bytes of messages that are not small may be unread before the next has to wait, up to 1 GiB. It is also the
    /// window of a stream, which is at least 64 KiB, and no receive is longer. The default is 4 MiB, and the smaller of the
    /// two ends' values applies.
    pub fn prefetch(mut self, bytes: usize) -> Self {
        self.hello.byte_window = bytes.min(Hello::LARGEST as usize) as u32;
        self
    }

    /// How long the peer may use memory of ours before it must renew. By default a lease has no term.
    pub fn lease_term(mut self, term: Duration) -> Self {
        self.lease_term = term;
        self
    }

    /// The most leases to hold, and the most to grant on request, up to 4,096. The default is 256.
    pub fn max_leases(mut self, count: usize) -> Self {
        self.hello.max_leases = count.try_into().unwrap_or(u16::MAX);
        self
    }

    /// The most memory that the peer may have from us on request at once. The default is 64 MiB.
    pub fn max_requested_bytes(mut self, bytes: usize) -> Self {
        self.max_requested_bytes = bytes;
        self
    }

    /// The rights that the peer may ask for. The default is all that the connection allows.
    pub fn max_requested_access(mut self, access: Access) -> Self {
        self.max_requested_access = access;
        self
    }

    /// How often to check on the peer. After a whole period of silence it is pinged, and after three
    /// or four the connection fails. The default is 10 seconds; `None` never checks.
    pub fn keep_alive(mut self, period: Option<Duration>) -> Self {
        self.keep_alive = period;
        self
    }

    /// Checks them, and returns the options of the raw connection beneath.
    pub(super) fn for_raw(&self) -> Result<crate::Options> {
        let invalid = |cause| Error::from_static(ErrorKind::InvalidInput, cause);
        if self.keep_alive.unwrap_or(Duration::MAX).min(self.lease_term) < Duration::from_millis(1) {
            return Err(invalid("the lease term and the keep-alive period must be at least 1 ms"));
        }
        if self.shared_receives == Some(0) {
            return Err(invalid("a shared receive queue's depth must be at least 1"));
        }
        self.hello.check().map_err(invalid)?;
        if self.own_domain == Some(false) && self.raw.resources.given.is_none() {
            let message = "cannot apply `own_domain(false)`: only `Resources` share a domain; pass some to the raw options";
            return Err(invalid(message));
        }
        let managed = Managed {
            // Long receives are posted behind the small ones.
            receive_depth: 2 * FIRST_CREDITS,
            receive_len: self.hello.small_len as usize + SLACK,
            first_receives: FIRST_CREDITS,
            frames: Settings::FRAMES,
            tiny_frame_len: Settings::TINY_FRAME_LEN,
            shared_depth: self.shared_receives,
        };
        let mut raw = self.raw.for_managed(&self.hello.encode(), managed)?;
        raw.resources.keeps_apart = self.own_domain == Some(true);
        Ok(raw)
    }

    pub(super) fn settings(&self, peer: Hello) -> Settings {
        Settings {
            own: self.hello,
            peer,
            access: self.raw.access,
            max_requested_bytes: self.max_requested_bytes,
            max_requested_access: self.max_requested_access,
            lease_term: self.lease_term,
            keep_alive: self.keep_alive,
            timeout: self.raw.timeout,
            overtakes_reads: self.raw.overtakes_reads,
        }
    }
}
