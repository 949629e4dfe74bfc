use rdma_core_safe::{state::*, transport::Rc, QueuePair, Transition};

fn skips_states(queue_pair: QueuePair<Rc, Reset>) {
    queue_pair.modify(Transition::rtr_to_rts());
}

fn fails_from_reset(queue_pair: QueuePair<Rc, Reset>) {
    queue_pair.modify(Transition::to_error());
}

fn resumes_from_error(queue_pair: QueuePair<Rc, Error>) {
    queue_pair.modify(Transition::sqd_to_rts());
}

fn keeps_the_old_state(queue_pair: QueuePair<Rc, Rts>) {
    let _ = queue_pair.modify(Transition::to_reset());
    queue_pair.number();
}

fn main() {}
