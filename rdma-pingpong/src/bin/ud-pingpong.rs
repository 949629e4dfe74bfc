//! Round trips over UD, with itself or with `ibv_ud_pingpong`.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    rdma_pingpong::stock::ud_main()
}
