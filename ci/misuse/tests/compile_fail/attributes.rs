use rdma_core_safe::transport::{Rc, Uc, Ud};
use rdma_core_safe::{Access, Mtu, Port, QueueKey, RetryCount, Transition};

fn missing(port: &Port) {
    Transition::<Rc, _, _>::init_to_rtr();
    Transition::<Ud, _, _>::reset_to_init(port, Access::empty());
}

fn misplaced(count: RetryCount, mtu: Mtu) {
    Transition::<Rc, _, _>::rts_to_rts().retries(count);
    Transition::<Uc, _, _>::rtr_to_rts().retries(count);
    Transition::<Rc, _, _>::sqd_to_sqd().mtu(mtu);
    Transition::<Rc, _, _>::rts_to_rts().queue_key(QueueKey(1));
    Transition::<Ud, _, _>::rts_to_rts().access(Access::empty());
}

fn main() {}
