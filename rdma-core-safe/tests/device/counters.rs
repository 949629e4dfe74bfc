//! A port's counters.

use rdma_core_safe::transport::Rc;
use rdma_core_safe::*;

use crate::imitation::needs;
use crate::support::*;

#[test]
fn a_send_that_finds_no_receive_shows_in_the_hardware_counters() {
    needs!(SoftRoce);
    let rig = Rig::new();
    let end = end(rig.builder::<Rc>());
    end.modify(Transition::reset_to_init(&rig.port, Access::empty())).unwrap();
    end.modify(Transition::init_to_rtr(&end.endpoint().unwrap())).unwrap();
    end.modify(Transition::rtr_to_rts().rnr_retries(RetryCount::NONE)).unwrap();

    let before = rig.port.counters().unwrap().hardware;
    assert_eq!(run(&end, Request::send(b"")).status(), Status::ReceiverNotReady);
    // The kernel gives the same reading for 10 ms.
    until(|| {
        let after = rig.port.counters().unwrap().hardware;
        ["rcvd_rnr_err", "retry_rnr_exceeded_err"].into_iter().all(|name| after[name] > before[name])
    });
}
