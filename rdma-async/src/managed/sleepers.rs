//! The tasks that wait for news of a connection.
//!
//! News wakes all who wait on its topic, except that a message wakes one reader, so that it costs the same
//! however many wait. That one may have been forgotten. So while others sleep beside an unread message, the
//! session looks again after a while, and wakes them all if no reader has come.

use std::mem;
use std::task::Waker;

use super::engine::Topic;
use crate::clock::Alarm;
use crate::lists::{List, Lists, Ticket};
use crate::wake::Wakeups;

#[derive(Default)]
pub(super) struct Sleepers {
    wakers: Lists<Waker>,
    topics: [List; 3],
    /// A bit for each topic that has had news in this update.
    news: u8,
    /// Whether a reader has polled since the last look.
    has_reader_come: bool,
    pub(super) look: Option<Alarm>,
}

impl Sleepers {
    #[inline]
    pub(super) fn note(&mut self, topic: Topic) {
        self.news |= 1 << topic as u8;
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.news != 0
    }

    /// Wakes those who have news. `is_final` says that every reader would find something. Returns whether a reader
    /// has been woken and others have not.
    #[inline]
    pub(super) fn tell(&mut self, wakeups: &mut Wakeups, is_final: impl FnOnce() -> bool) -> bool {
        let news = mem::take(&mut self.news);
        let has_news = |topic: Topic| news & 1 << topic as u8 != 0;
        for topic in [Topic::Send, Topic::Other].into_iter().filter(|&topic| has_news(topic)) {
            self.wake_all(topic, wakeups);
        }
        let readers = &mut self.topics[Topic::Receive as usize];
        let Some(reader) = has_news(Topic::Receive).then(|| self.wakers.pop_front(readers)).flatten() else {
            return false;
        };
        wakeups.push(reader);
        if !readers.is_empty() && is_final() {
            self.wake_all(Topic::Receive, wakeups);
        }
        !self.topics[Topic::Receive as usize].is_empty()
    }

    fn wake_all(&mut self, topic: Topic, wakeups: &mut Wakeups) {
        self.wakers.drain(&mut self.topics[topic as usize]).for_each(|waker| wakeups.push(waker));
    }

    /// Takes the look that the alarm was set for, with a message unread.
    pub(super) fn look_again(&mut self, wakeups: &mut Wakeups) {
        match mem::take(&mut self.has_reader_come) {
            true => self.note(Topic::Receive),
            false => self.wake_all(Topic::Receive, wakeups),
        }
    }

    /// Replaces a future's waker, and returns the old one, to be dropped outside the lock.
    #[inline]
    #[must_use]
    pub(super) fn watch(&mut self, topic: Topic, ticket: &mut Ticket, waker: Option<Waker>) -> Option<Waker> {
        self.has_reader_come |= topic == Topic::Receive;
        self.wakers.replace(&mut self.topics[topic as usize], ticket, waker)
    }
}
