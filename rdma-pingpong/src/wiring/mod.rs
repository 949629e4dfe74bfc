//! Taking queue pairs of `rdma-core-safe` from RESET to RTS, by hand or through the connection manager.

mod manager;

use rdma_core_safe::state::Any;
use rdma_core_safe::transport::{Connected, Rc, Transport, Ud};
use rdma_core_safe::{Context, Endpoint, Port, Qos, QueuePair, Result, Transition};

pub(crate) use self::manager::Manager;

pub(crate) type End<T = Rc> = QueuePair<T, Any>;

/// How many READs a queue pair with the library's defaults both starts and serves at once.
pub(crate) fn reads_at_once(device: &Context) -> u8 {
    let limits = device.attributes();
    limits.default_initiator_depth().min(limits.default_responder_depth())
}

/// After this it has an endpoint, and takes receives.
pub(crate) fn bind<T: Transport>(end: &End<T>, port: &Port, admission: T::Admission) -> Result<()> {
    end.modify(Transition::reset_to_init(port, admission))
}

/// Connects a bound queue pair. The peer's endpoint limits the MTU and the READs at once.
pub(crate) fn connect<T: Connected>(end: &End<T>, peer: &Endpoint, qos: Qos) -> Result<()> {
    end.modify(Transition::init_to_rtr(peer).qos(qos))?;
    end.modify(Transition::rtr_to_rts())
}

/// Lets a bound queue pair send and receive datagrams.
pub(crate) fn start(end: &End<Ud>) -> Result<()> {
    end.modify(Transition::init_to_rtr_unconnected())?;
    end.modify(Transition::rtr_to_rts())
}
