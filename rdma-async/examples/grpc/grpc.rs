//! A gRPC service and its client, with tonic, over RDMA where both ends have it and otherwise over TCP.
//!
//! Usage: `grpc server ADDR:PORT` and `grpc client ADDR:PORT`. RDMA's ports are apart from TCP's, so both
//! use the same number. On iWARP, which takes TCP's, this serves TCP alone.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use hyper_util::rt::TokioIo;
use rdma_async::managed::{ByteStream, Connection, Listener};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tonic::body::Body;
use tonic::transport::server::{Connected, TcpIncoming};
use tonic::transport::{Channel, Endpoint, Server};
use tonic::{Request, Response, Status, Streaming, client, server};
use tonic_prost::ProstCodec;
use tower::service_fn;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Either kind of connection.
trait Io: AsyncRead + AsyncWrite + Send + Unpin {
    fn transport(&self) -> Transport;
}

#[derive(Clone, Copy)]
struct Transport(&'static str);

impl Io for ByteStream {
    fn transport(&self) -> Transport {
        Transport("RDMA")
    }
}

impl Io for TcpStream {
    fn transport(&self) -> Transport {
        Transport("TCP")
    }
}

/// tonic serves only what has this trait, and puts its answer in each request's extensions.
impl Connected for Box<dyn Io> {
    type ConnectInfo = Transport;

    fn connect_info(&self) -> Transport {
        self.transport()
    }
}

/// Returns the address, and the future that serves.
async fn start(address: SocketAddr) -> Result<(SocketAddr, impl Future<Output = Result<()>>)> {
    let tcp = TcpIncoming::bind(address)?.with_nodelay(Some(true));
    let address = tcp.local_addr()?;
    let mut incoming = tcp.map_ok(|stream| Box::new(stream) as Box<dyn Io>).boxed();
    match Listener::bind(address).await {
        Ok(listener) => {
            let rdma = listener.into_incoming().then(async |accepted| match accepted {
                Ok(connection) => Ok(Box::new(ByteStream::new(connection)) as Box<dyn Io>),
                // tonic would accept again at once. This waits for whatever has run out to come back.
                Err(error) => {
                    eprintln!("{error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    Err(io::Error::from(error))
                }
            });
            incoming = stream::select(incoming, rdma).boxed();
        }
        Err(error) => eprintln!("serving over TCP alone: {error}"),
    }
    Ok((address, async { Ok(Server::builder().serve_with_incoming(service_fn(route), incoming).await?) }))
}

/// Tries RDMA, and then TCP.
async fn dial(address: SocketAddr) -> io::Result<Box<dyn Io>> {
    // A server with no RDMA does not answer at all, and the default would wait 10 seconds.
    match timeout(Duration::from_secs(3), Connection::connect(address)).await {
        Ok(Ok(connection)) => return Ok(Box::new(ByteStream::new(connection))),
        Ok(Err(error)) => eprintln!("falling back to TCP: {error}"),
        Err(_) => eprintln!("falling back to TCP: {address} does not answer over RDMA"),
    }
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

/// The channel dials again by itself when its connection ends.
async fn connect(address: SocketAddr) -> Result<Channel> {
    let connector = service_fn(move |_| async move { dial(address).await.map(TokioIo::new) });
    Ok(Endpoint::from_shared(format!("http://{address}"))?.connect_with_connector(connector).await?)
}

// The rest is plain tonic. With a .proto file, tonic-prost-build would write `Text`, `Chunk` and `route`.

const GREET: &str = "/example.Demo/Greet";
const ECHO: &str = "/example.Demo/Echo";

#[derive(Clone, PartialEq, prost::Message)]
struct Text {
    #[prost(string, tag = "1")]
    text: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct Chunk {
    #[prost(bytes = "vec", tag = "1")]
    data: Vec<u8>,
}

async fn greet(request: Request<Text>) -> Result<Response<Text>, Status> {
    let Transport(transport) = request.extensions().get().expect("tonic adds it");
    Ok(Response::new(Text { text: format!("hello {}, over {transport}", request.get_ref().text) }))
}

async fn echo(request: Request<Streaming<Chunk>>) -> Result<Response<Streaming<Chunk>>, Status> {
    Ok(Response::new(request.into_inner()))
}

async fn route(request: http::Request<Body>) -> Result<http::Response<Body>, Infallible> {
    Ok(match request.uri().path() {
        GREET => server::Grpc::new(ProstCodec::default()).unary(service_fn(greet), request).await,
        ECHO => server::Grpc::new(ProstCodec::default()).streaming(service_fn(echo), request).await,
        path => Status::unimplemented(path).into_http(),
    })
}

/// Makes a unary call, and streams 16 MiB each way. Returns the greeting.
async fn call(channel: Channel) -> Result<String> {
    let mut client = client::Grpc::new(channel);
    client.ready().await?;
    let request = Request::new(Text { text: "world".into() });
    let greeting: Response<Text> = client.unary(request, GREET.parse()?, ProstCodec::default()).await?;

    let chunks = (0..=255).map(|byte| Chunk { data: vec![byte; 64 << 10] });
    client.ready().await?;
    let request = Request::new(stream::iter(chunks.clone()));
    let echoes = client.streaming(request, ECHO.parse()?, ProstCodec::default()).await?;
    let echoes: Vec<Chunk> = echoes.into_inner().try_collect().await?;
    if !chunks.eq(echoes) {
        return Err("the echo differs".into());
    }
    Ok(greeting.into_inner().text)
}

#[tokio::main]
async fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [mode, address] if mode == "server" => {
            let (address, serving) = start(address.parse()?).await?;
            println!("serving on {address}");
            serving.await
        }
        [mode, address] if mode == "client" => {
            println!("{}; 16 MiB echoed", call(connect(address.parse()?).await?).await?);
            Ok(())
        }
        _ => {
            eprintln!("usage: grpc server|client ADDR:PORT");
            std::process::exit(2);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Serves on `bind`, and calls the loopback, which to RDMA stands for this machine's RDMA address.
    async fn greeting(bind: &str) -> String {
        let (address, serving) = start(bind.parse().unwrap()).await.unwrap();
        tokio::spawn(serving);
        call(connect(([127, 0, 0, 1], address.port()).into()).await.unwrap()).await.unwrap()
    }

    /// This needs a device, or `RDMA_SIM=1`.
    #[tokio::test]
    async fn it_prefers_rdma() {
        assert_eq!(greeting("0.0.0.0:0").await, "hello world, over RDMA");
    }

    #[tokio::test]
    async fn it_falls_back_to_tcp() {
        // RDMA cannot listen on the loopback, so the server falls back, and then so must the client.
        assert_eq!(greeting("127.0.0.1:0").await, "hello world, over TCP");
    }
}
