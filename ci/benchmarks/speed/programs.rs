//! Our pingpong programs against rdma-core's.

use std::env;
use std::path::Path;
use std::process::Command;

use rdma_async::Resources;

use crate::harness::Harness;

pub fn run(harness: &mut Harness) {
    let Some(directory) = env::var_os("RDMA_BENCH_PROGRAMS") else { return };
    for kind in ["rc", "ud"] {
        harness.other(&format!("pingpong/{kind}/c"), || round_trip(format!("ibv_{kind}_pingpong").as_ref()));
        let ours = Path::new(&directory).join(format!("{kind}-pingpong"));
        harness.other(&format!("pingpong/{kind}/ours"), || round_trip(&ours));
    }
}

fn round_trip(program: &Path) -> f64 {
    let resources = Resources::open().unwrap();
    let gid = resources.port().gid().map(|entry| format!("--gid-idx={}", entry.index));
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../pingpong"));
    command.arg(program).args(["-e", "-s", "64", "-n", "5000", "-d", resources.context().name()]).args(gid);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let microseconds = text.split_whitespace().take_while(|&word| word != "usec/iter").last().unwrap();
    1e3 * microseconds.parse::<f64>().unwrap()
}
