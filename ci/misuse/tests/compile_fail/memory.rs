use rdma_core_safe::{raw, state::Rts, transport::Rc};
use rdma_core_safe::{Buffer, Exposed, QueuePair, RemoteRegion, Request, SharedBuffer};

fn reads_a_posted_receive(queue_pair: QueuePair<Rc, Rts>, buffer: Buffer) -> u8 {
    let _ = queue_pair.post_receive(buffer, 0);
    buffer[0]
}

fn writes_a_posted_send(queue_pair: QueuePair<Rc, Rts>, mut buffer: Buffer) {
    let _ = queue_pair.post_send(Request::send(buffer), 0);
    buffer.fill(0);
}

fn writes_a_shared_buffer(mut shared: SharedBuffer) {
    shared.clear();
}

fn borrows_exposed_memory(exposed: &Exposed) -> &[u8] {
    exposed
}

fn mixes_keys(buffer: Buffer, remote: RemoteRegion) {
    RemoteRegion::new(0, 1, buffer.local_key());
    raw::Segment::new(buffer.as_ptr(), 1, remote.key());
}

fn main() {}
