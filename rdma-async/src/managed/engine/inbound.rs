//! Messages that wait to be read, and the fetching of large ones.

use std::collections::VecDeque;
use std::task::Waker;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{Buffer, RemoteRegion, Request, Result};

use crate::Message;
use crate::raw::Queue;
use crate::wake::Wakeups;

/// The most to fetch with one READ. Soft-RoCE on Linux 6.1 allows no more, and each finished piece
/// shows that the peer is alive.
const PIECE: usize = 8 << 20;

enum Entry {
    Small(Message),
    Announced(RemoteRegion, Option<u32>),
    Fetching(Fetch),
    Fetched(Message),
    /// The connection failed first.
    Lost,
}

/// A large message whose latest READ is under way.
#[derive(Clone, Copy)]
struct Fetch {
    region: RemoteRegion,
    immediate: Option<u32>,
    /// That READ's key, and where its piece ends.
    key: usize,
    end: usize,
}

impl Fetch {
    /// Starts to read the next piece into its place in `buffer`.
    fn next(
        self,
        mut buffer: Buffer,
        queue: &Queue<Rc>,
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Result<Self> {
        let end = (self.end + PIECE).min(self.region.len() as usize);
        buffer.select(self.end..end);
        let request = Request::read(buffer, self.region.slice(self.end as u64..)?);
        let mut driver = queue.driver().lock();
        let key = driver.submit(&queue.sender, request, wakeups);
        driver.watch_or_wake(key, waker, wakeups);
        Ok(Self { key, end, ..self })
    }
}

/// Its length is bounded by the message window.
pub(super) struct Inbound {
    entries: VecDeque<Entry>,
    /// How many are announced or being fetched.
    unfetched: usize,
    /// The bytes of those that are being fetched, or are fetched.
    buffered: usize,
    prefetch: usize,
}

impl Inbound {
    pub(super) fn new(window: usize, prefetch: usize) -> Self {
        Self { entries: VecDeque::with_capacity(window), unfetched: 0, buffered: 0, prefetch }
    }

    #[inline]
    pub(super) fn push(&mut self, message: Message) {
        self.entries.push_back(Entry::Small(message));
    }

    pub(super) fn announce(&mut self, region: RemoteRegion, immediate: Option<u32>) {
        self.entries.push_back(Entry::Announced(region, immediate));
        self.unfetched += 1;
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline]
    pub(super) fn has_unfetched(&self) -> bool {
        self.unfetched != 0
    }

    /// Whether a reader would not wait: the oldest message is here, or there is no memory for it.
    #[inline]
    pub(super) fn has_news(&self) -> bool {
        !matches!(self.entries.front(), None | Some(Entry::Fetching(..)))
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Option<Message> {
        match self.entries.pop_front_if(|entry| matches!(entry, Entry::Small(_) | Entry::Fetched(_)))? {
            Entry::Small(message) => Some(message),
            Entry::Fetched(message) => {
                self.buffered -= message.len();
                Some(message)
            }
            _ => None,
        }
    }

    /// Starts READs in order, within the budget. Fails only if the oldest large message gets no memory.
    pub(super) fn fetch(&mut self, queue: &Queue<Rc>, waker: &Waker, wakeups: &mut Wakeups) -> Result<()> {
        for entry in &mut self.entries {
            let Entry::Announced(region, immediate) = *entry else { continue };
            let len = region.len() as usize;
            if self.buffered != 0 && self.buffered + len > self.prefetch {
                break;
            }
            let buffer = match queue.sender.pool.with_capacity(len) {
                Ok(buffer) => buffer,
                Err(error) if self.buffered == 0 => return Err(error),
                Err(_) => break,
            };
            *entry = Entry::Fetching(
                Fetch { region, immediate, key: 0, end: 0 }.next(buffer, queue, waker, wakeups)?,
            );
            self.buffered += len;
        }
        Ok(())
    }

    /// Collects finished READs. If there were any, it returns how many messages that completed.
    pub(super) fn collect(
        &mut self,
        queue: &Queue<Rc>,
        waker: &Waker,
        wakeups: &mut Wakeups,
    ) -> Result<Option<u32>> {
        let mut count = None;
        for entry in &mut self.entries {
            let Entry::Fetching(fetch) = *entry else { continue };
            let Some(outcome) = queue.driver().lock().collect(fetch.key) else { break };
            // The key is void now, even if the READ failed.
            *entry = Entry::Lost;
            let mut buffer: Buffer = crate::Returned::from_outcome(outcome)?;
            let count = count.get_or_insert(0);
            if (fetch.end as u64) < fetch.region.len() {
                // Those behind it stay uncollected, since the peer learns only how many are fetched.
                *entry = Entry::Fetching(fetch.next(buffer, queue, waker, wakeups)?);
                break;
            }
            buffer.select(..fetch.end);
            *entry = Entry::Fetched(Message { buffer, immediate: fetch.immediate, written_len: None });
            self.unfetched -= 1;
            *count += 1;
        }
        Ok(count)
    }

    /// Gives up the READs under way. Their messages, and all after them, will never be read.
    pub(super) fn abandon(&mut self, queue: &Queue<Rc>, wakeups: &mut Wakeups) {
        for entry in &mut self.entries {
            if let Entry::Fetching(Fetch { key, .. }) = *entry {
                queue.driver().lock().abandon(key, true, wakeups);
                *entry = Entry::Lost;
            }
        }
    }
}
