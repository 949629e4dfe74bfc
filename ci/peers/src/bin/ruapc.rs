//! Either end of calls through the crate `ruapc`, with the same arguments and output as `rdma-io.rs`.
//!
//! It has no stream, so each write of a load is one call with that many bytes.

#[path = "../../../benchmarks/speed/stream_loads.rs"]
#[expect(dead_code, reason = "this program has no stream to give to a load")]
mod stream_loads;

use std::net::SocketAddr;
use std::sync::Arc;

use futures::stream::{self, StreamExt};
use ruapc::{Client, Context, Endpoint, ListenMode, Router, Server, SocketPoolConfig, Transport};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use stream_loads::{Load, Rounds, as_task};

/// As many as C has WRITEs under way.
const CALLS_AT_ONCE: usize = 4;

/// It is encoded as one string of bytes, which is the cheapest form.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Payload(
    #[serde(with = "serde_bytes")]
    #[schemars(with = "Vec<u8>")]
    Vec<u8>,
);

#[ruapc::service]
trait Answering {
    async fn answer(&self, context: &Context, request: &Payload) -> ruapc::Result<Payload>;
}

impl Answering for Load {
    async fn answer(&self, _: &Context, request: &Payload) -> ruapc::Result<Payload> {
        Ok(Payload(request.0[..self.answer_len].to_vec()))
    }
}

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

fn config() -> SocketPoolConfig {
    let mut config = SocketPoolConfig { listen_mode: ListenMode::UNIFIED, ..Default::default() };
    let rdma = config.rdma.as_mut().expect("the feature is on");
    // The guest has one CPU, so spinning would only be counted against it. Nor should it pace itself by the speed
    // that Soft-RoCE makes up.
    rdma.polling.poll_spin_us = 0;
    rdma.remote_memory.bandwidth_limit_ratio = 0.0;
    config
}

async fn serve(load: Load, address: SocketAddr) {
    let mut router = Router::default();
    Answering::ruapc_export(Arc::new(load), &mut router);
    let server = Server::create(router, &config()).unwrap();
    println!("{}", server.listen(address).await.unwrap());
    server.join().await;
}

async fn measure(load: Load, address: SocketAddr) {
    let endpoint = Endpoint::rdma(Transport::TCP, [address]).unwrap();
    let context = Context::create(&config()).unwrap().with_endpoint(endpoint);
    let client = Client::default();
    let request = Payload(vec![1; load.len]);
    let mut times = Rounds::default();
    while times.start_another() {
        for _ in 0..load.turns {
            let call = |_| async {
                let answer = client.answer(&context, &request).await.unwrap();
                assert_eq!(answer.0, request.0[..load.answer_len]);
            };
            stream::iter(0..load.writes).for_each_concurrent(CALLS_AT_ONCE, call).await;
        }
    }
    println!("{}", times.median() / (load.turns * load.writes) as f64);
}
