//! Stands in for bindgen 0.59, which `rdma-sys` asks for and which panics with libclang 16 and newer.

pub use current::*;
