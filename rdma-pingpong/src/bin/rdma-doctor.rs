//! Shows and tests this machine's RDMA set-up.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    rdma_pingpong::doctor::main()
}
