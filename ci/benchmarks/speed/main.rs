//! The library against plain C on a device. `ci/bench` runs it, and `docs/performance.md` explains it.
//!
//! With plain `cargo bench -p benchmarks --features criterion` it measures only the library.

mod c;
mod chart;
mod ends;
mod harness;
mod memory;
mod messages;
mod one_sided;
mod post_and_poll;
mod programs;
mod stream_loads;
mod table;
mod under_tokio;

use test_support::counting;

#[global_allocator]
static ALLOCATOR: counting::Counting = counting::Counting;

fn main() -> std::io::Result<()> {
    if let Ok(role) = std::env::var(messages::ROLE) {
        return match role.strip_prefix("tokio ") {
            Some(role) => under_tokio::be_peer(role),
            None => async_io::block_on(messages::be_peer(&role)),
        };
    }
    let mut harness = harness::Harness::new();
    for run in
        [post_and_poll::run, programs::run, one_sided::run, messages::run, under_tokio::run, memory::run]
    {
        run(&mut harness);
    }
    table::print(&harness.figures);
    if let Some(path) = std::env::var_os("RDMA_BENCH_CHART") {
        chart::draw(&harness.figures, path.as_ref()).expect("the chart's file can be written");
    }
    Ok(())
}
