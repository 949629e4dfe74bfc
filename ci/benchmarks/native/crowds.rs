//! The rows that start `N` items at once on a managed connection, to show that each costs the same however many there are.

use std::time::Duration;

use rdma_async::{Access, Region, managed};
use tokio::runtime::Runtime;

use crate::awaited::{run_tasks, with_tokio};
use crate::ends::{self, SMALL};

fn connect() -> (Runtime, managed::Connection, managed::Connection) {
    let (runtime, options) = with_tokio(Duration::ZERO);
    let (client, server) = runtime.block_on(ends::connect_managed(&managed::Options::new().raw(|_| options)));
    (runtime, client, server)
}

fn region(on: &managed::Connection, access: Access) -> Region {
    Region::anonymous(on.resources().domain(), SMALL, access).unwrap()
}

/// One batch, whose entries alternate between two regions.
pub fn entries<const N: u64>() -> impl FnMut(u64) {
    let (runtime, client, server) = connect();
    let sources = [(); 2].map(|()| region(&client, Access::empty()));
    let sink = region(&server, Access::REMOTE_WRITE);
    move |count| {
        let _connected = &server;
        for _ in 0..count / N {
            let list = sources.iter().cycle().take(N as usize).map(|source| (source.into(), sink.remote()));
            runtime.block_on(client.write_batch(list)).unwrap();
        }
    }
}

/// Tasks that each WRITE with an immediate, which the peer takes.
pub fn immediates<const N: u64>() -> impl FnMut(u64) {
    let (runtime, client, server) = connect();
    let sink = region(&server, Access::REMOTE_WRITE);
    runtime.spawn(async move { while server.recv_immediate().await.is_ok() {} });
    move |count| {
        for _ in 0..count / N {
            run_tasks(&runtime, N, || {
                let (client, remote) = (client.clone(), sink.remote());
                async move { client.write(&[1; SMALL], remote).immediate(1).await.unwrap() }
            });
        }
    }
}

/// Tasks that each lend a region, and wait until the peer has released it.
pub fn loans<const N: u64>() -> impl FnMut(u64) {
    let (runtime, client, server) = connect();
    let lent = region(&client, Access::empty());
    runtime.spawn(async move { while server.recv_lent().await.is_ok() {} });
    move |count| {
        for _ in 0..count / N {
            run_tasks(&runtime, N, || {
                let (client, lent) = (client.clone(), lent.clone());
                async move {
                    let loan = client.lend_region(&lent, Access::REMOTE_READ).await.unwrap();
                    assert_eq!(loan.ended().await.unwrap(), managed::LoanEnd::Released);
                }
            });
        }
    }
}
