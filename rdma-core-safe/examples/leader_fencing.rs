//! Three replicas fence a deposed leader by steering their queue pairs.
//!
//! Each two replicas share a control connection, for votes, and a log connection, over which the
//! leader appends by WRITE. A follower grants write access to one leader at a time. So once it has
//! voted for another, the old leader cannot change its log, whatever that still believes.

#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::time::Duration;

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

const ENTRY_LEN: usize = 8;
const LOG_LEN: usize = 3 * ENTRY_LEN;

/// One end of a connection. It is moved at run time, so its state is not in its type.
type End = QueuePair<Rc, Any>;

struct Link {
    control: End,
    log: End,
}

struct Replica {
    port: Port,
    pool: BufferPool,
    log: Exposed,
    /// By the other replica's number.
    links: BTreeMap<usize, Link>,
}

impl Replica {
    fn new(others: impl Iterator<Item = usize>) -> Result<Self> {
        let context = Context::open()?;
        let domain = ProtectionDomain::new(&context)?;
        let pool = BufferPool::new(&domain);
        let end =
            || QueuePair::builder(&domain, &CompletionQueue::new(&context)?).build().map(QueuePair::erase);
        Ok(Self {
            port: context.default_port()?,
            log: Exposed::new(&domain, pool.zeroed(LOG_LEN)?, Access::REMOTE_WRITE)?,
            links: others
                .map(|other| Ok((other, Link { control: end()?, log: end()? })))
                .collect::<Result<_>>()?,
            pool,
        })
    }

    /// Takes write access from everyone, and then gives it to `leader`, unless that is itself.
    fn follow(&self, leader: usize) -> Result<()> {
        for link in self.links.values() {
            link.log.modify(Transition::rts_to_rts().access(Access::empty()))?;
        }
        match self.links.get(&leader) {
            Some(link) => link.log.modify(Transition::rts_to_rts().access(Access::REMOTE_WRITE)),
            None => Ok(()),
        }
    }

    fn entries(&self) -> Result<[u8; LOG_LEN]> {
        let mut bytes = [0; LOG_LEN];
        self.log.read_at(&mut bytes, 0)?;
        Ok(bytes)
    }
}

/// Waits for the next completion of an end that has one request outstanding.
fn finish(end: &End) -> Result<Option<Buffer>> {
    let mut done = Vec::new();
    end.send_completions().wait(&mut done, Some(Duration::from_secs(60)))?;
    let completion = done.pop().ok_or(Error::from_static(ErrorKind::TimedOut, "nothing completed"))?;
    completion.result()?;
    Ok(completion.into_buffer())
}

struct Cluster(Vec<Replica>);

impl Cluster {
    fn new() -> Result<Self> {
        let replicas = (0..3).map(|own| Replica::new((0..3).filter(move |&other| other != own)));
        let cluster = Self(replicas.collect::<Result<_>>()?);
        for (a, b) in [(0, 1), (0, 2), (1, 2)] {
            cluster.connect(a, b, |link| &link.control)?;
            cluster.connect(a, b, |link| &link.log)?;
        }
        Ok(cluster)
    }

    /// Connects two ends from any state, with no access for either.
    fn connect(&self, a: usize, b: usize, pick: fn(&Link) -> &End) -> Result<()> {
        let ends = [(a, b), (b, a)].map(|(own, other)| (pick(&self.0[own].links[&other]), &self.0[own].port));
        for (end, port) in ends {
            end.modify(Transition::to_reset())?;
            end.modify(Transition::reset_to_init(port, Access::empty()))?;
        }
        for ((end, _), (peer, _)) in [(ends[0], ends[1]), (ends[1], ends[0])] {
            end.modify(Transition::init_to_rtr(&peer.endpoint()?))?;
            end.modify(Transition::rtr_to_rts())?;
        }
        Ok(())
    }

    /// Sends a message over a control connection, and returns what arrived.
    fn tell(&self, from: usize, to: usize, message: &[u8]) -> Result<Buffer> {
        let (sender, receiver) = (&self.0[from].links[&to].control, &self.0[to].links[&from].control);
        receiver.post_receive(self.0[to].pool.with_capacity(64)?, 0)?;
        sender.post_send(Request::send(message), 0)?;
        finish(sender)?;
        Ok(finish(receiver)?.expect("a receive gives its buffer back"))
    }

    /// Wins `voter`'s vote, which fences its earlier leader and says where its log is.
    fn win_vote(&self, candidate: usize, voter: usize) -> Result<RemoteRegion> {
        let request = self.tell(candidate, voter, &[candidate as u8])?;
        self.0[voter].follow(request[0].into())?;
        RemoteRegion::from_bytes(&self.tell(voter, candidate, &self.0[voter].log.remote().to_bytes())?)
    }

    fn append(
        &self,
        leader: usize,
        follower: usize,
        log: RemoteRegion,
        index: usize,
        entry: &[u8; ENTRY_LEN],
    ) -> Result<()> {
        let end = &self.0[leader].links[&follower].log;
        end.post_send(Request::write(entry, log.slice((index * ENTRY_LEN) as u64..)?), 0)?;
        finish(end)?;
        self.0[leader].log.write_at(entry, index * ENTRY_LEN)
    }
}

fn main() -> Result<()> {
    let cluster = Cluster::new()?;
    let (log_1, log_2) = (cluster.win_vote(0, 1)?, cluster.win_vote(0, 2)?);
    cluster.append(0, 1, log_1, 0, b"0: first")?;
    cluster.append(0, 2, log_2, 0, b"0: first")?;
    println!("replica 0 leads, and has appended an entry");

    cluster.0[1].follow(1)?;
    let log_2_anew = cluster.win_vote(1, 2)?;
    for (follower, log) in [(1, log_1), (2, log_2)] {
        let before = cluster.0[follower].entries()?;
        let error = cluster.append(0, follower, log, 1, b"0: stale").expect_err("the old leader is fenced");
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        assert_eq!(cluster.0[follower].entries()?, before);
        println!("replica {follower} has fenced replica 0: {error}");
        // The refusal moved both ends to ERR.
        cluster.connect(0, follower, |link| &link.log)?;
    }

    let log_0 = cluster.win_vote(1, 0)?;
    cluster.append(1, 0, log_0, 1, b"1: later")?;
    cluster.append(1, 2, log_2_anew, 1, b"1: later")?;
    for replica in &cluster.0 {
        assert_eq!(&replica.entries()?, b"0: first1: later\0\0\0\0\0\0\0\0");
    }
    println!("replica 1 leads over the same queue pairs, and all three logs agree");
    Ok(())
}

#[test]
fn a_deposed_leader_is_fenced() -> Result<()> {
    main()
}
