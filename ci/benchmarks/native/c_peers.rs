//! The rows of `ci/null-device/baseline_peers.c`.

use std::ffi::c_void;

use libloading::os::unix::Library;
use rdma_async::verbs::transport::Rc;
use rdma_async::verbs::{CompletionQueue, QueuePair, Transition};
use rdma_async::{Access, Buffer, Resources};

use crate::ends::{DEPTH, SMALL};
use crate::messages::RECEIVES;
use crate::pages::PAGE;

pub fn round_trips() -> impl FnMut(u64) {
    baseline("baseline_round_trips", SMALL, 0)
}

pub fn one_way<const LEN: usize>() -> impl FnMut(u64) {
    baseline("baseline_one_way", LEN, 0)
}

/// Keeps `N` WRITEs of a page in flight.
pub fn writes<const N: u64>() -> impl FnMut(u64) {
    baseline("baseline_writes", PAGE, N)
}

/// Mirrors `struct ibv_sge`.
#[repr(C)]
struct Segment {
    address: u64,
    len: u32,
    key: u32,
}

impl Segment {
    fn of(buffer: &mut Buffer) -> Self {
        let address = buffer.as_mut_ptr().expose_provenance() as u64;
        Self { address, len: buffer.len() as u32, key: buffer.local_key().get() }
    }
}

/// Mirrors `struct ends` in `baseline_peers.c`.
#[repr(C)]
struct Ends {
    queue_pairs: [*mut c_void; 2],
    source: Segment,
    sink: Segment,
    sent: [u64; 2],
    depth: u64,
}

fn function(name: &str) -> unsafe extern "C" fn(&mut Ends, u64) {
    // SAFETY: every function there has this signature, and a preloaded library stays loaded.
    *unsafe { Library::this().get(name.as_bytes()) }.unwrap()
}

fn baseline(name: &'static str, len: usize, depth: u64) -> impl FnMut(u64) {
    let resources = Resources::open().unwrap();
    let completions = CompletionQueue::new(resources.context()).unwrap();
    let queue_pairs = [(); 2].map(|()| {
        let builder = QueuePair::<Rc>::builder(resources.domain(), &completions);
        let queue_pair = builder.send_depth(DEPTH).receive_depth(RECEIVES).build().unwrap().erase();
        queue_pair.modify(Transition::reset_to_init(resources.port(), Access::REMOTE_WRITE)).unwrap();
        queue_pair
    });
    for (queue_pair, peer) in queue_pairs.iter().zip(queue_pairs.iter().rev()) {
        queue_pair.modify(Transition::init_to_rtr(&peer.endpoint().unwrap())).unwrap();
        queue_pair.modify(Transition::rtr_to_rts()).unwrap();
    }
    let mut source = resources.pool().copy_from(&vec![1; len]).unwrap();
    let mut sink = resources.pool().zeroed(len).unwrap();
    let mut ends = Ends {
        queue_pairs: queue_pairs.each_ref().map(|queue_pair| queue_pair.as_raw()),
        source: Segment::of(&mut source),
        sink: Segment::of(&mut sink),
        sent: [0; 2],
        depth,
    };
    // SAFETY: we own all that `ends` names, and the device touches the memory only during a post of a send.
    unsafe { function("baseline_post_receives")(&mut ends, 0) };
    let function = function(name);
    move |count| {
        let _owned = (&queue_pairs, &source, &sink);
        // SAFETY: as above.
        unsafe { function(&mut ends, count) }
    }
}
