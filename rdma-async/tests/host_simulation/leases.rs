//! Leases beside the programs. The borrower fills the memory with 1, then with 2, and so on.

use futures::future::{join, join_all};
use rdma_async::managed::{Connection, LoanEnd, RemoteMemory};
use rdma_async::{Access, Error, ErrorKind, Region};

use crate::pause;
use crate::plan::{Lease, LeaseKind};
use crate::run::{Run, bytes_of};

pub async fn lend_all(run: &Run<'_>, end: usize, owner: Connection, borrower: Connection) {
    for &lease in &run.plan.ends[end].leases {
        let trial = Trial { run, end, lease, owner: &owner, borrower: &borrower };
        match lease.kind {
            LeaseKind::Buffer => trial.lend_buffer().await,
            LeaseKind::Region => trial.lend_region().await,
            LeaseKind::Requested => trial.request().await,
        };
    }
}

/// Its steps give `None` once the connection has ended, or a limit has refused the memory.
struct Trial<'a, 'plan> {
    run: &'a Run<'plan>,
    /// The owner's.
    end: usize,
    lease: Lease,
    owner: &'a Connection,
    borrower: &'a Connection,
}

impl Trial<'_, '_> {
    async fn lend_buffer(&self) -> Option<()> {
        let buffer = self.owner.pool().zeroed(self.lease.len).ok()?;
        let mut loan = self.granted(self.owner.lend(buffer, Access::REMOTE).await)?;
        let take_back = async {
            let buffer = if let Some(time) = self.lease.recall_after {
                pause(time).await;
                loan.recall().await.unwrap()
            } else {
                let (buffer, end) = loan.ended().await.unwrap();
                self.check_end(end);
                buffer
            };
            (buffer.to_vec(), buffer)
        };
        let ((at_the_end, buffer), last) = join(take_back, self.borrow()).await;
        self.check(&at_the_end, &buffer, last?);
        Some(())
    }

    async fn lend_region(&self) -> Option<()> {
        let len = self.lease.len;
        let region = Region::anonymous(self.owner.resources().domain(), len, Access::empty()).ok()?;
        let loan = self.granted(self.owner.lend_region(&region, Access::REMOTE).await)?;
        let take_back = async {
            if let Some(time) = self.lease.recall_after {
                pause(time).await;
                loan.recall().await.unwrap();
            } else {
                self.check_end(loan.ended().await.unwrap());
            }
            bytes_of(&region, 0..len)
        };
        let (at_the_end, last) = join(take_back, self.borrow()).await;
        self.check(&at_the_end, &bytes_of(&region, 0..len), last?);
        Some(())
    }

    async fn request(&self) -> Option<()> {
        let remote = self.granted(self.borrower.request_memory(self.lease.len, Access::REMOTE).await)?;
        let last = self.fill(remote).await;
        let buffer = self.run.expect(self.owner.recv_handed_back().await)?;
        self.run.model(self.end).events.insert("memory was handed back");
        self.check(&buffer, &buffer, last);
        Some(())
    }

    /// Lent memory needs a key of its own, which a limit may refuse.
    fn granted<T>(&self, result: Result<T, impl Into<Error>>) -> Option<T> {
        let settings = self.run.plan.ends[self.end].settings;
        let is_limited = settings.lock_limit.or(settings.pool_limit).is_some();
        match result.map_err(Into::<Error>::into) {
            Err(error) if is_limited && error.kind() == ErrorKind::OutOfResources => None,
            result => self.run.expect(result),
        }
    }

    async fn borrow(&self) -> Option<u8> {
        Some(self.fill(self.run.expect(self.borrower.recv_lent().await)?).await)
    }

    /// Fills it, with three WRITEs and a READ under way at a time, and hands it back. Returns the last value that was Ok.
    async fn fill(&self, remote: RemoteMemory) -> u8 {
        let mut last = 0;
        for values in Vec::from_iter(1..=self.lease.writes).chunks(3) {
            let write =
                async |&value| remote.write(&vec![value; self.lease.len][..], 0).await.map(|()| value);
            let read = async {
                let buffer = self.borrower.pool().zeroed(self.lease.len).ok()?;
                self.unless_recalled(remote.read(buffer, 0).await.map_err(Error::from))
            };
            let (written, read) = join(join_all(values.iter().map(write)), read).await;
            for result in written {
                last = self.unless_recalled(result).unwrap_or(last);
            }
            assert!(
                read.is_none_or(|read| read.iter().all(|&byte| byte == last)),
                "a READ lacks WRITE {last}"
            );
        }
        self.unless_recalled(remote.hand_back());
        last
    }

    fn unless_recalled<T>(&self, result: Result<T, Error>) -> Option<T> {
        match result {
            Err(error) if error.kind() == ErrorKind::Expired && self.lease.recall_after.is_some() => {
                self.run.model(self.end).events.insert("a recall stopped the borrower");
                None
            }
            result => self.run.expect(result),
        }
    }

    fn check_end(&self, end: LoanEnd) {
        assert!(end == LoanEnd::HandedBack || !self.run.plan.is_whole(), "{:?} ended as {end:?}", self.lease);
    }

    /// Compares the memory when its owner got it back with the memory once the borrower has finished.
    fn check(&self, at_the_end: &[u8], afterwards: &[u8], last_ok: u8) {
        assert!(at_the_end == afterwards, "{:?} was written to after its end", self.lease);
        assert_eq!(afterwards.len(), self.lease.len);
        let is_right = afterwards.iter().all(|byte| (last_ok..=self.lease.writes).contains(byte));
        assert!(is_right, "{:?} lacks WRITE {last_ok}, which was Ok", self.lease);
    }
}
