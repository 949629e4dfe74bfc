//! Either end of a stream of the crate `rdma-io`, which `ci/benchmarks/speed/under_tokio.rs` starts.
//!
//! `serve LOAD ADDRESS` prints where it listens. `measure LOAD ADDRESS` prints the nanoseconds for one write.

#[path = "../../../benchmarks/speed/stream_loads.rs"]
mod stream_loads;

use std::net::SocketAddr;

use rdma_io::async_cm::AsyncCmListener;
use rdma_io::async_stream::AsyncRdmaStream;
use rdma_io::send_recv_transport::SendRecvConfig;
use rdma_io::transport::TransportBuilder;
use tokio_util::compat::FuturesAsyncReadCompatExt;

use stream_loads::{Load, as_task};

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [role, load, address] = &arguments[..] else { panic!("expected a role, a load and an address") };
    let (load, address) = (Load::named(load), address.parse().expect("an address with a port"));
    match role.as_str() {
        "serve" => as_task(serve(load, address)),
        "measure" => as_task(measure(load, address)),
        _ => panic!("the role is either serve or measure"),
    }
}

async fn serve(load: Load, address: SocketAddr) {
    let listener = AsyncCmListener::bind(&address).unwrap();
    println!("{}", listener.local_addr().unwrap());
    let transport = SendRecvConfig::stream().accept(&listener).await.unwrap();
    // It ends with an error when the client goes, and a client that has no answer reports that itself.
    let _ = load.serve(AsyncRdmaStream::new(transport).compat()).await;
}

async fn measure(load: Load, address: SocketAddr) {
    let transport = SendRecvConfig::stream().connect(&address).await.unwrap();
    println!("{}", load.measure(AsyncRdmaStream::new(transport).compat()).await);
}
