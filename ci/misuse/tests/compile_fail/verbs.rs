use rdma_core_safe::state::{Reset, Rtr, Rts};
use rdma_core_safe::transport::{Rc, Uc, Ud};
use rdma_core_safe::{Buffer, Destination, QueuePair, RemoteRegion, Request};

fn reads_on_uc(queue_pair: QueuePair<Uc, Rts>, buffer: Buffer, remote: RemoteRegion) {
    queue_pair.post_send(Request::read(buffer, remote), 0);
}

fn writes_on_ud(queue_pair: QueuePair<Ud, Rts>, remote: RemoteRegion) {
    queue_pair.post_send(Request::write(b"", remote), 0);
}

fn addresses_on_rc(queue_pair: QueuePair<Rc, Rts>, to: &Destination) {
    queue_pair.post_send(Request::send_to(b"", to), 0);
}

fn sends_before_rts(queue_pair: QueuePair<Rc, Rtr>) {
    queue_pair.post_send(Request::send(b""), 0);
}

fn receives_in_reset(queue_pair: QueuePair<Rc, Reset>, buffer: Buffer) {
    queue_pair.post_receive(buffer, 0);
}

fn gives_away_a_batch_that_may_not_fit(queue_pair: QueuePair<Rc, Rts>, batch: Vec<(Request<'_, Rc>, u64)>) {
    queue_pair.post_send_batch(batch.into_iter());
}

fn main() {}
