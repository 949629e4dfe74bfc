//! Tests a program's failover on the simulated device. It needs no RDMA library, device or root.
//!
//! `Log` and `serve` are the program: a client appends records to the first of its servers that answers. They know
//! nothing of the simulation. `fails_over` is the test, which breaks the first server in the middle of a run.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::Duration;

use futures::future::{Either, select};
use futures::{StreamExt, TryFutureExt};
use rdma_async::managed::{Connection, Listener, Options};
use rdma_async::sim::{Host, Network, Nic};
use rdma_async::{AckTimeout, Result};

/// A client of several servers.
struct Log {
    /// Those that have not failed, the preferred one last.
    servers: Vec<SocketAddr>,
    connection: Option<Connection>,
}

impl Log {
    /// Returns once a server has the record. A server that fails meanwhile may have it too.
    async fn append(&mut self, record: &[u8]) -> Result<()> {
        loop {
            match self.try_append(record).await {
                Err(error) if self.servers.len() > 1 => {
                    println!("failing over: {error}");
                    self.servers.pop();
                    self.connection = None;
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_append(&mut self, record: &[u8]) -> Result<()> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => {
                let ack_timeout = AckTimeout::new(Duration::from_millis(10))?;
                let options = Options::new().raw(|raw| raw.ack_timeout(ack_timeout));
                let server = self.servers.last().expect("the last server is never given up");
                none.insert(Connection::connect_with(server, &options).await?)
            }
        };
        connection.send(record).await?;
        connection.recv().await.map(drop)
    }
}

/// Stores each client's records and confirms them, until the listener fails.
async fn serve(listener: Listener, records: &Mutex<Vec<u8>>) {
    let serve_one = async |connection: Connection| -> Result<()> {
        loop {
            let record = connection.recv().await?;
            records.lock().unwrap().extend_from_slice(&record);
            connection.send(b"stored").await?;
        }
    };
    let clients = listener.incoming().take_while(|accepted| std::future::ready(accepted.is_ok()));
    // A connection's end is its client's business.
    clients
        .for_each_concurrent(None, |accepted| async { _ = async { accepted }.and_then(serve_one).await })
        .await
}

/// What a test can break.
struct Cluster {
    client: Nic,
    primary: Nic,
    primary_host: Host,
}

type Fault = fn(&Cluster);

const FAULTS: [(&str, Fault); 4] = [
    ("its host is killed", |cluster| cluster.primary_host.kill()),
    ("its link is cut", |cluster| cluster.client.link(&cluster.primary).cut()),
    ("its port goes down", |cluster| cluster.primary.set_port_up(false)),
    ("its NIC is removed", |cluster| cluster.primary.remove()),
];

/// Appends ten records with a fault after the fifth, and checks which server has each.
async fn fails_over(fault: Fault) -> Result<()> {
    let network = Network::new(1)?;
    let [client, primary, backup] = [(); 3].map(|()| network.add_host());
    let cluster = Cluster {
        client: client.add_nic([10, 0, 0, 1])?,
        primary: primary.add_nic([10, 0, 0, 2])?,
        primary_host: primary.clone(),
    };
    backup.add_nic([10, 0, 0, 3])?;

    let first = primary.scope(Listener::bind("10.0.0.2:7000")).await?;
    let second = backup.scope(Listener::bind("10.0.0.3:7000")).await?;
    let mut log = Log { servers: vec![second.local_addr(), first.local_addr()], connection: None };
    let (on_primary, on_backup) = (Mutex::default(), Mutex::default());
    let servers = futures::future::join(serve(first, &on_primary), serve(second, &on_backup));
    let appends = client.scope(async {
        for record in 0..10 {
            if record == 5 {
                fault(&cluster);
            }
            log.append(&[record]).await?;
        }
        Result::<()>::Ok(())
    });
    match select(Box::pin(appends), Box::pin(servers)).await {
        Either::Left((appended, _)) => appended?,
        Either::Right(_) => panic!("both servers have ended"),
    }

    assert_eq!(*on_primary.lock().unwrap(), [0, 1, 2, 3, 4]);
    assert_eq!(*on_backup.lock().unwrap(), [5, 6, 7, 8, 9]);
    Ok(())
}

fn main() -> Result<()> {
    for (name, fault) in FAULTS {
        futures::executor::block_on(fails_over(fault))?;
        println!("no record is lost when {name}\n");
    }
    Ok(())
}

#[test]
fn no_record_is_lost() -> Result<()> {
    main()
}
