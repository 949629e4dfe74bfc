//! Round trips of any RC verb, through the connection manager.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    rdma_pingpong::cm::main()
}
