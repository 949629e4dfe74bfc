//! Round trips over RC, with itself or with `ibv_rc_pingpong`.
#![forbid(unsafe_code)]

fn main() -> std::process::ExitCode {
    rdma_pingpong::stock::rc_main()
}
