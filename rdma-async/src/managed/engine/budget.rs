//! The locked memory that all of a process's managed connections share.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_core_safe::internal::Watch;

/// What stands for the limit on locked memory where there is none.
const NO_LIMIT: usize = 8 << 30;

/// The most that a pool pins for a buffer of `len` bytes, since it rounds sizes up by an eighth.
pub(crate) fn pooled(len: usize) -> usize {
    len.saturating_add(len / 8)
}

#[derive(Default)]
struct Account {
    /// All the claims, and those of them that are for growth.
    claimed: usize,
    grown: usize,
    /// The tickets of those who wait to grow.
    waiting: BTreeSet<u64>,
    next_ticket: u64,
    /// The receives that the program still had when their claims ended, with their sizes.
    kept: Vec<(Watch, usize)>,
}

impl Account {
    fn kept_bytes(&mut self) -> usize {
        self.kept.retain(|(receive, _)| receive.is_live());
        self.kept.iter().map(|(_, bytes)| bytes).sum()
    }
}

/// A connection's view of its process's budget.
#[derive(Clone)]
pub(crate) struct Budget {
    account: Arc<Mutex<Account>>,
    limit: usize,
}

/// Bytes of the budget, until it is dropped.
pub(crate) struct Claim {
    account: Arc<Mutex<Account>>,
    bytes: usize,
    grown: usize,
}

/// A place among those who wait, until it is dropped.
pub(crate) struct Ticket(Arc<Mutex<Account>>, u64);

impl Budget {
    /// All who give the same `account` share one budget.
    pub(crate) fn new(account: usize, limit: Option<usize>) -> Self {
        static ACCOUNTS: Mutex<Vec<(usize, Arc<Mutex<Account>>)>> = Mutex::new(Vec::new());
        let mut accounts = ACCOUNTS.lock();
        accounts.retain(|(_, open)| Arc::strong_count(open) > 1 || open.lock().kept_bytes() != 0);
        let open = accounts.iter().find(|open| open.0 == account).map(|open| open.1.clone());
        let account = open.unwrap_or_else(|| accounts.push_mut((account, Arc::default())).1.clone());
        Self { account, limit: limit.unwrap_or(NO_LIMIT) }
    }

    fn claim(&self, account: &mut Account, bytes: usize, grown: usize) -> Claim {
        account.claimed += bytes;
        account.grown += grown;
        Claim { account: self.account.clone(), bytes, grown }
    }

    /// Counts memory that a connection cannot do without.
    pub(crate) fn insist(&self, bytes: usize) -> Claim {
        self.claim(&mut self.account.lock(), bytes, 0)
    }

    /// Claims memory that the peer has asked for, if that leaves a quarter of the limit to new connections and the program.
    pub(crate) fn claim_for_peer(&self, bytes: usize) -> Option<Claim> {
        let account = &mut self.account.lock();
        let taken = account.claimed + account.kept_bytes();
        (bytes <= (self.limit / 4 * 3).saturating_sub(taken)).then(|| self.claim(account, bytes, 0))
    }

    /// Claims memory that only adds speed. `choose` is told how much there is, and returns its choice and the cost.
    ///
    /// Such memory takes at most a quarter of the limit, and leaves half of it unclaimed. There is none for anybody but the
    /// holder of the oldest ticket, if there is one.
    pub(super) fn claim_for_growth<T>(
        &self,
        ticket: Option<&Ticket>,
        choose: impl FnOnce(usize) -> Option<(T, usize)>,
    ) -> Option<(T, Claim)> {
        let account = &mut self.account.lock();
        let is_next = account.waiting.first() == ticket.map(|ticket| &ticket.1);
        let available = (self.limit / 4)
            .saturating_sub(account.grown)
            .min((self.limit / 2).saturating_sub(account.claimed))
            .saturating_sub(account.kept_bytes());
        let (choice, cost) = is_next.then(|| choose(available)).flatten()?;
        Some((choice, self.claim(account, cost, cost)))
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

impl Claim {
    /// Lets a receive of so many bytes count for as long as the program keeps it, even once this has been dropped.
    pub(crate) fn extend_to(&self, receive: Watch, bytes: usize) {
        self.account.lock().kept.push((receive, bytes));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut account = self.account.lock();
        account.claimed -= self.bytes;
        account.grown -= self.grown;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.lock().waiting.remove(&self.1);
    }
}
