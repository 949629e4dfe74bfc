//! For tests of rails: connected peers, and memory with known contents.

use rdma_async::rails::{Memory, Options, Peer, RailState, Rails};
use rdma_async::{Access, Region, verbs};

use super::{PATIENCE, host, until};

/// Time limits that a stalled guest does not exceed.
pub fn patient() -> Options {
    Options::new().stall_timeout(PATIENCE / 3).timeout(PATIENCE)
}

/// As [`patient`], with the default device as so many NICs.
pub fn on_default_device(count: usize) -> Options {
    patient().devices(vec![verbs::Context::open().unwrap().name(); count])
}

/// One end's NICs, and its handle on the other end.
pub struct End {
    pub rails: Rails,
    pub peer: Peer,
}

impl End {
    /// Memory that peers may read and write.
    pub fn memory(&self, contents: &[u8]) -> (Region, Memory) {
        memory(&self.rails, contents)
    }
}

pub fn memory(rails: &Rails, contents: &[u8]) -> (Region, Memory) {
    let region = Region::anonymous(rails.domain(), contents.len(), Access::REMOTE).unwrap();
    region.write_at(contents, 0).unwrap();
    let memory = rails.register(&region).unwrap();
    (region, memory)
}

/// A client and a server with so many rails on the default device, all up.
pub async fn peers(count: usize) -> (End, End) {
    let [client, server] = [(); 2].map(|()| Rails::open_with(&on_default_device(count)).unwrap());
    let listener = server.listen((host(), 0)).await.unwrap();
    let (a, b) = futures::try_join!(client.connect(listener.local_addr()), listener.accept()).unwrap();
    futures::join!(all_up(&a, count), all_up(&b, count));
    (End { rails: client, peer: a }, End { rails: server, peer: b })
}

/// Waits until exactly so many rails are up.
pub async fn all_up(peer: &Peer, count: usize) {
    until(|| peer.stats().iter().filter(|rail| rail.state == RailState::Up).count() == count).await;
}

/// The bytes that have been written over each rail.
pub fn written(peer: &Peer) -> Vec<u64> {
    peer.stats().iter().map(|rail| rail.bytes_written).collect()
}
