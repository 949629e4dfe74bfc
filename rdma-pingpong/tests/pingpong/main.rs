//! The pingpongs and `rdma-bandwidth` as their users run them: against each other, the stock tools, and imitations.

mod bandwidth;
mod bandwidth_failures;
mod cm;
mod failures;
mod interoperation;
mod iwarp;
mod output;
mod process;
mod rdma_server;
