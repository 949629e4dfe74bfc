//! The likely cause of what a trial has met.

use std::net::IpAddr;

use rdma_core_safe::{Error, ErrorKind};

use super::probe::Stage;
use super::wire::{Fabric, Moved};

/// Of a trial that has failed at `stage`, between these addresses or by hand.
pub(super) fn of_failure(
    fabric: Fabric,
    route: Option<(IpAddr, IpAddr)>,
    stage: Stage,
    error: &Error,
) -> String {
    let is_silence =
        matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::Unreachable | ErrorKind::Disconnected);
    match (stage, route) {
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

/// Of counters that have risen at either end of a trial that passed.
pub(super) fn of_counters<'a>(moved: impl Iterator<Item = &'a Moved>) -> Option<String> {
    let is_congestion = |name: &String| {
        ["cnp", "ecn", "congestion", "xmit_wait"].iter().any(|part| name.to_ascii_lowercase().contains(part))
    };
    let cause = match moved.flat_map(Moved::keys).map(is_congestion).min()? {
        true => "the network signalled congestion, and lost nothing; that is usual on a shared link",
        false => {
            "packets were lost and sent again; if the network has a lossless class, choose it with --tclass. \
             The counters also count other programs' traffic"
        }
    };
    Some(cause.into())
}
