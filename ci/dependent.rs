//! The program that `check-release` builds with Rust alone. It goes on where libibverbs is missing.

use rdma_async::{Connection, ErrorKind, Listener, Resources};

fn main() -> rdma_async::Result<()> {
    let host = match Resources::open() {
        Err(error) if error.kind() == ErrorKind::NoLibrary => {
            println!("no RDMA: {error}");
            return Ok(());
        }
        resources => resources?.port().ip().expect("the port has an IP address"),
    };
    futures::executor::block_on(async {
        let listener = Listener::bind((host, 0)).await?;
        let (client, (server, _)) =
            futures::try_join!(Connection::connect(listener.local_addr()), listener.accept())?;
        client.send(b"hello").await?;
        println!("over RDMA: {}", String::from_utf8_lossy(&server.recv().await?));
        Ok(())
    })
}
