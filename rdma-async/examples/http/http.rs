//! Serves one axum router over both RDMA and TCP, or over TCP alone on a host with no RDMA.
//!
//! Usage: `http ADDR:PORT`. RDMA's ports are apart from TCP's, so both use the same number. On iWARP, which
//! takes TCP's, this serves TCP alone.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use rdma_async::managed::{ByteStream, Listener};
use tokio::net::TcpListener;

/// Lets axum accept managed connections.
struct Rdma(Listener);

impl axum::serve::Listener for Rdma {
    type Io = ByteStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (ByteStream, SocketAddr) {
        loop {
            match self.0.accept().await {
                Ok((connection, peer)) => return (ByteStream::new(connection), peer),
                // As axum does for TCP, this waits for whatever has run out to come back.
                Err(error) => {
                    eprintln!("{error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(self.0.local_addr())
    }
}

/// Returns the address, whether RDMA is served too, and the future that serves.
async fn start(
    address: &str,
) -> io::Result<(SocketAddr, bool, impl Future<Output = io::Result<()>> + use<>)> {
    let router = Router::new().route("/", get("hello\n"));
    let tcp = TcpListener::bind(address).await?;
    let address = tcp.local_addr()?;
    let rdma = Listener::bind(address).await;
    let rdma = rdma.inspect_err(|error| eprintln!("serving over TCP alone: {error}")).ok();
    Ok((address, rdma.is_some(), async {
        let over_tcp = axum::serve(tcp, router.clone()).into_future();
        match rdma {
            Some(listener) => {
                tokio::try_join!(over_tcp, axum::serve(Rdma(listener), router).into_future()).map(drop)
            }
            None => over_tcp.await,
        }
    }))
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let Some(address) = std::env::args().nth(1) else {
        eprintln!("usage: http ADDR:PORT");
        std::process::exit(2);
    };
    let (address, has_rdma, serving) = start(&address).await?;
    println!("serving on {address} over TCP{}", if has_rdma { " and RDMA" } else { "" });
    serving.await
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use rdma_async::managed::Connection;
    use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
    use tokio::net::TcpStream;

    use super::*;

    const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";

    async fn fetch(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut response = String::new();
        stream.write_all(REQUEST).await.unwrap();
        stream.read_to_string(&mut response).await.unwrap();
        assert!(response.starts_with("HTTP/1.1 200 OK") && response.ends_with("hello\n"), "{response}");
    }

    #[tokio::test]
    async fn it_serves_over_both() {
        let host = rdma_async::Resources::open().unwrap().port().ip().unwrap();
        let (address, has_rdma, serving) = start(&SocketAddr::new(host, 0).to_string()).await.unwrap();
        assert!(has_rdma);
        tokio::spawn(serving);
        fetch(TcpStream::connect(address).await.unwrap()).await;
        fetch(ByteStream::new(Connection::connect(address).await.unwrap())).await;

        let (mut stream, mut status) =
            (ByteStream::new(Connection::connect(address).await.unwrap()), String::new());
        stream.write_all(REQUEST).await.unwrap();
        stream.read_line(&mut status).await.unwrap();
        assert_eq!(status, "HTTP/1.1 200 OK\r\n");
        stream.shutdown().await.unwrap();
    }

    #[tokio::test]
    async fn it_serves_over_tcp_alone_where_there_is_no_rdma() {
        if std::fs::read_dir("/dev/infiniband").is_ok_and(|mut nodes| nodes.next().is_some()) {
            // It runs again where the devices are hidden, as in a container that was given none.
            let mut command = Command::new("unshare");
            command.args([
                "--mount",
                "sh",
                "-c",
                r#"mount -t tmpfs none /dev/infiniband && exec "$@""#,
                "sh",
            ]);
            let output = command.arg(std::env::current_exe().unwrap()).arg("tcp_alone").output().unwrap();
            return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
        }
        let (address, has_rdma, serving) = start("127.0.0.1:0").await.unwrap();
        assert!(!has_rdma && Listener::bind("0.0.0.0:0").await.is_err());
        tokio::spawn(serving);
        fetch(TcpStream::connect(address).await.unwrap()).await;
    }
}
