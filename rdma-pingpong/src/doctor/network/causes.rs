//! The likely cause of what a trial has met.

use std::net::IpAddr;

use rdma_core_safe::{Error, ErrorKind};

use super::probe::Stage;
use super::wire::{Fabric, Moved, Nic};

/// Of a trial that has failed at `stage`, between these addresses or by hand.
pub(super) fn of_failure(
    (ours, theirs): (&Nic, &Nic),
    route: Option<(IpAddr, IpAddr)>,
    stage: Stage,
    error: &Error,
) -> String {
    let is_silence =
        matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable | ErrorKind::Disconnected);
    let fabric = ours.fabric;
    match (stage, route) {
        _ if error.kind() == ErrorKind::Rejected && ours.mtu > theirs.mtu => {
            format!("the ports' MTUs are {} and {}; give both interfaces the same", ours.mtu, theirs.mtu)
        }
        _ if !is_silence => {
            "one of the two machines, and not the network; run rdma-doctor --self-test on both".into()
        }
        (Stage::Packets(len), _) => format!(
            "a switch or a link on the way drops packets of {len} bytes, though both ports allow them; \
             raise its MTU, or lower that of both interfaces"
        ),
        (Stage::Load, _) => {
            "packets are lost under load; see the counters, and put the traffic in the lossless class \
             with --tclass"
                .into()
        }
        (_, Some((local, remote))) => {
            let filter = match fabric {
                Fabric::Roce => "a firewall drops UDP port 4791, or the class is one that the switches drop",
                Fabric::Iwarp => "a firewall drops TCP's high ports",
                Fabric::InfiniBand => "the subnet manager finds no path, or the partitions differ",
            };
            format!(
                "if `ping -I {local} {remote}` fails, no cable, VLAN or route joins these two, as between the rails of \
                 some clusters; otherwise {filter}"
            )
        }
        (_, None) if fabric == Fabric::InfiniBand => {
            "the ports are in different subnets or partitions, or the service level has no lane".into()
        }
        (_, None) => {
            "the interfaces have no addresses of one IP version, and are not on one link; give them some"
                .into()
        }
    }
}

/// What a counter's rise means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    Congestion,
    Loss,
}

impl Trouble {
    /// It goes by parts of the names that drivers give.
    pub(super) fn of(counter: &str) -> Option<Self> {
        let name = counter.to_ascii_lowercase();
        let has = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if has(&["cnp", "ecn", "congestion", "xmit_wait", "slow_restart"]) {
            return Some(Self::Congestion);
        }
        // Ending a connection flushes its receives, which mlx5 counts as failed completions.
        let is_loss =
            has(&["_err", "retr", "timeout", "out_of", "dup", "discard", "drop", "downed"]) && !has(&["cqe"]);
        is_loss.then_some(Self::Loss)
    }
}

/// Of counters that have risen at either end of a trial that passed.
pub(super) fn of_counters<'a>(moved: impl Iterator<Item = &'a Moved>) -> Option<String> {
    let cause = match moved.flat_map(Moved::keys).filter_map(|name| Trouble::of(name)).max()? {
        Trouble::Congestion => {
            "the network signalled congestion, and lost nothing; that is usual on a shared link"
        }
        Trouble::Loss => {
            "packets were lost and sent again; if the network has a lossless class, choose it with --tclass. \
             The counters also count other programs' traffic"
        }
    };
    Some(cause.into())
}

#[cfg(test)]
mod tests {
    use super::Trouble;

    #[test]
    fn the_counters_of_mlx5_are_told_apart() {
        for (names, trouble) in [
            (
                "packet_seq_err out_of_sequence local_ack_timeout_err roce_adp_retrans symbol_error",
                Some(Trouble::Loss),
            ),
            (
                "np_cnp_sent np_ecn_marked_roce_packets port_xmit_wait roce_slow_restart",
                Some(Trouble::Congestion),
            ),
            ("rx_write_requests port_xmit_data resp_cqe_error resp_cqe_flush_error lifespan", None),
        ] {
            names.split(' ').for_each(|name| assert_eq!(Trouble::of(name), trouble, "{name}"));
        }
    }
}
