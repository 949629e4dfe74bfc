//! The `kv_transfer` example, on one link and on two.

use crate::kv_transfer::{LAYERS, transfer};
use crate::support::*;

#[test]
fn one_device_carries_every_layer() {
    let _alone = alone();
    let mut layers = Vec::new();
    run(transfer(&["rxe0"], |layer, _| layers.push(layer))).unwrap();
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
    run(transfer(&["rxe0", "rxea:rxeb"], report)).unwrap();
    assert_eq!(links, ["rxe0", "rxea", "rxe0", "rxea", "rxe0", "rxe0", "rxe0", "rxe0"]);
}
