//! The pingpongs as their users run them: against each other, the stock tools, and imitations.

mod cm;
mod failures;
mod interoperation;
mod output;
mod process;
mod rdma_server;
