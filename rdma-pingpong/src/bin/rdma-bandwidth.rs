//! RC bandwidth, with itself or with perftest.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    rdma_pingpong::bandwidth::main()
}
