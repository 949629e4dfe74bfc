//! All the flow control of one end, and the control records that it has to send.

use std::collections::VecDeque;
use std::mem;

use super::credits::{Credits, Grants};
use super::settings::Settings;
use super::windows::Windows;
use crate::managed::wire::{Record, SLACK};

/// The length of a Credit, which no Freed, Ping or Pong exceeds.
const LONGEST_REPORT: usize = 7;

pub(crate) struct FlowControl {
    pub(crate) credits: Credits,
    pub(crate) grants: Grants,
    pub(crate) windows: Windows,
    /// The records that wait for a frame. They pass all data that has not been posted.
    pub(crate) outbox: VecDeque<Record<'static>>,
    /// One of each stands for any number.
    pub(crate) owes_ping: bool,
    pub(crate) owes_pong: bool,
}

impl FlowControl {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            credits: Credits::new(settings.peer.small_len as usize + SLACK),
            grants: Grants::new(),
            windows: Windows::new(settings),
            outbox: VecDeque::new(),
            owes_ping: false,
            owes_pong: false,
        }
    }

    #[inline]
    fn has_queued(&self) -> bool {
        !self.outbox.is_empty() | self.owes_ping | self.owes_pong
    }

    /// Whether it has something that is worth a frame of its own.
    #[inline]
    pub(crate) fn is_due(&self) -> bool {
        self.has_queued() | self.grants.is_due() | self.windows.is_due()
    }

    /// Whether it has something that is worth a place in a frame.
    #[inline]
    pub(crate) fn is_worthwhile(&self) -> bool {
        self.has_queued() | self.grants.is_worthwhile() | self.windows.is_worthwhile()
    }

    /// Whether a frame with no data may be sent. If both ends used their last credit for anything else, neither could give
    /// the other more.
    pub(crate) fn may_send_control(&self) -> bool {
        self.credits.count() > usize::from(!self.grants.is_due())
    }

    /// The next control record, for a frame that has so much room.
    ///
    /// Credits come first, so a Shrink follows those of all the receives that it means.
    pub(crate) fn poll_record(&mut self, room: usize) -> Option<Record<'static>> {
        if room < LONGEST_REPORT {
            return None;
        }
        let report = self.grants.announce().or_else(|| self.windows.report(self.owes_pong));
        if report.is_some() {
            report
        } else if mem::take(&mut self.owes_pong) {
            Some(Record::Pong(self.grants.arrived()))
        } else if mem::take(&mut self.owes_ping) {
            Some(Record::Ping)
        } else {
            self.outbox.pop_front_if(|_| room >= Record::LONGEST_FIXED)
        }
    }
}
