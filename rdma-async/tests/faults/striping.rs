//! The `kv_transfer` example, on one link and on two.

use crate::kv_transfer::{LAYERS, open, transfer};
use crate::support::*;

#[test]
fn one_device_carries_every_layer() {
    let _alone = alone();
    let mut layers = Vec::new();
    run(transfer(&run(open(&["rxe0"])).unwrap(), |layer, _| layers.push(layer))).unwrap();
    assert_eq!(layers, Vec::from_iter(0..LAYERS));
}

#[test]
fn two_links_share_the_layers_and_one_finishes_when_the_other_goes_down() {
    let devices = TwoDevices::take();
    let mut links = Vec::new();
    let report = |layer, link: &str| {
        links.push(link.to_owned());
        if layer == 3 {
            devices.cut();
        }
    };
    run(transfer(&run(open(&["rxe0", "rxea:rxeb"])).unwrap(), report)).unwrap();
    assert_eq!(links, ["rxe0", "rxea", "rxe0", "rxea", "rxe0", "rxe0", "rxe0", "rxe0"]);
}

#[test]
fn the_packets_of_a_link_that_was_given_up_never_reach_the_next_requests_pages() {
    let devices = TwoDevices::take();
    let links = run(open(&["rxe0", "rxea:rxeb"])).unwrap();
    let stall = |layer, _: &str| {
        if layer == 3 {
            devices.netem("delay 3s");
        }
    };
    run(transfer(&links, stall)).unwrap();
    let mut arena = vec![0xee; links[0].target.len()];
    links[0].target.write_at(&arena, 0).unwrap();

    run(until(|| shell("tc -s qdisc show dev va").contains("backlog 0b")));
    links[0].target.read_at(&mut arena, 0).unwrap();
    assert!(arena.iter().all(|&byte| byte == 0xee));
}
