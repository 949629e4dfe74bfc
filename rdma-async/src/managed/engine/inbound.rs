//! Messages that wait to be read, and the fetching of large ones.

use std::collections::VecDeque;
use std::task::Waker;

use rdma_core_safe::transport::Rc;
use rdma_core_safe::{RemoteRegion, Request, Result};

use crate::Message;
use crate::raw::Queue;
use crate::wake::Wakeups;

enum Entry {
    Small(Message),
    Announced(RemoteRegion, Option<u32>),
    /// The READ's key, and the immediate.
    Fetching(usize, Option<u32>),
    Fetched(Message),
    /// The connection failed first.
    Lost,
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
            let mut buffer = match queue.sender.pool.with_capacity(len) {
                Ok(buffer) => buffer,
                Err(error) if self.buffered == 0 => return Err(error),
                Err(_) => break,
            };
            buffer.select(0..len);
            self.buffered += len;
            let mut driver = queue.driver().lock();
            let key = driver.submit(&queue.sender, Request::read(buffer, region), wakeups);
            driver.watch_or_wake(key, waker, wakeups);
            *entry = Entry::Fetching(key, immediate);
        }
        Ok(())
    }

    /// Collects finished READs, and returns how many.
    pub(super) fn collect(&mut self, queue: &Queue<Rc>) -> Result<u32> {
        let mut count = 0;
        for entry in &mut self.entries {
            let Entry::Fetching(key, immediate) = *entry else { continue };
            let Some(outcome) = queue.driver().lock().collect(key) else { break };
            // The key is void now, even if the READ failed.
            *entry = Entry::Lost;
            *entry = Entry::Fetched(Message {
                buffer: crate::Returned::from_outcome(outcome)?,
                immediate,
                written_len: None,
            });
            self.unfetched -= 1;
            count += 1;
        }
        Ok(count)
    }

    /// Gives up the READs under way. Their messages, and all after them, will never be read.
    pub(super) fn abandon(&mut self, queue: &Queue<Rc>, wakeups: &mut Wakeups) {
        for entry in &mut self.entries {
            if let Entry::Fetching(key, _) = *entry {
                queue.driver().lock().abandon(key, true, wakeups);
                *entry = Entry::Lost;
            }
        }
    }
}
