//! The locked memory that all of a process's managed connections share.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// What stands for the limit on locked memory where there is none.
const NO_LIMIT: usize = 4 << 30;

#[derive(Default)]
struct Account {
    claimed: usize,
    /// The tickets of those who wait to grow.
    waiting: BTreeSet<u64>,
    next_ticket: u64,
}

/// A connection's view of its process's budget.
#[derive(Clone)]
pub(crate) struct Budget {
    account: Arc<Mutex<Account>>,
    limit: usize,
}

/// Bytes of the budget, until it is dropped.
pub(crate) struct Claim(Arc<Mutex<Account>>, usize);

/// A place among those who wait, until it is dropped.
pub(crate) struct Ticket(Arc<Mutex<Account>>, u64);

/// What memory is claimed for, which decides how much of the limit all claims together may then take.
#[derive(Clone, Copy)]
pub(crate) enum Share {
    /// Long receives and frames, which only add speed.
    Growth,
    /// What the peer has asked for. The rest is left for new connections, and for the program.
    Requests,
}

impl Budget {
    /// All who give the same `account` share one budget.
    pub(crate) fn new(account: usize, limit: Option<usize>) -> Self {
        static ACCOUNTS: Mutex<Vec<(usize, Weak<Mutex<Account>>)>> = Mutex::new(Vec::new());
        let mut accounts = ACCOUNTS.lock();
        accounts.retain(|(_, open)| open.strong_count() != 0);
        let open = accounts.iter().filter(|open| open.0 == account).find_map(|open| open.1.upgrade());
        let account = open.unwrap_or_else(|| {
            let new = Arc::default();
            accounts.push((account, Arc::downgrade(&new)));
            new
        });
        Self { account, limit: limit.unwrap_or(NO_LIMIT) }
    }

    pub(crate) fn ceiling(&self, share: Share) -> usize {
        match share {
            Share::Growth => self.limit / 2,
            Share::Requests => self.limit / 4 * 3,
        }
    }

    /// Counts memory that a connection cannot do without.
    pub(crate) fn insist(&self, bytes: usize) -> Claim {
        self.account.lock().claimed += bytes;
        Claim(self.account.clone(), bytes)
    }

    pub(crate) fn claim(&self, share: Share, bytes: usize) -> Option<Claim> {
        let mut account = self.account.lock();
        account.claimed = account.claimed.checked_add(bytes).filter(|&all| all <= self.ceiling(share))?;
        Some(Claim(self.account.clone(), bytes))
    }

    /// How much the holder of `ticket`, or a newcomer, may claim for growth. It is nothing while anybody has waited longer.
    pub(super) fn available(&self, ticket: Option<&Ticket>) -> usize {
        let account = self.account.lock();
        let is_next = account.waiting.first() == ticket.map(|ticket| &ticket.1);
        if is_next { self.ceiling(Share::Growth).saturating_sub(account.claimed) } else { 0 }
    }

    pub(super) fn wait(&self) -> Ticket {
        let mut account = self.account.lock();
        let number = account.next_ticket;
        account.next_ticket += 1;
        account.waiting.insert(number);
        Ticket(self.account.clone(), number)
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.account.lock().waiting.is_empty()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.lock().claimed -= self.1;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().waiting.remove(&self.1);
    }
}
