//! Turning names into addresses, off the executor's threads.

use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use rdma_core_safe::{Error, ErrorKind, Result};

use crate::time::Deadline;

/// An address to bind or connect to, in any of the forms that `std::net::ToSocketAddrs` takes.
///
/// Unlike that trait's, the lookup of a host name does not block the executor.
pub trait ToSocketAddrs: sealed::ToTarget {}

impl<A: sealed::ToTarget + ?Sized> ToSocketAddrs for A {}

mod sealed {
    #[derive(Debug)]
    pub enum Target {
        Known(Vec<std::net::SocketAddr>),
        /// "host:port".
        Name(String),
    }

    pub trait ToTarget {
        fn target(&self) -> Target;
    }
}
use sealed::{Target, ToTarget};

macro_rules! known {
    ($($address:ty),*) => {$(
        impl ToTarget for $address {
            fn target(&self) -> Target {
                Target::Known(vec![(*self).into()])
            }
        }
    )*};
}
known!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl ToTarget for [SocketAddr] {
    fn target(&self) -> Target {
        Target::Known(self.to_vec())
    }
}

impl ToTarget for str {
    fn target(&self) -> Target {
        self.parse().map_or_else(|_| Target::Name(self.into()), |address| Target::Known(vec![address]))
    }
}

impl ToTarget for String {
    fn target(&self) -> Target {
        self.as_str().target()
    }
}

impl ToTarget for (&str, u16) {
    fn target(&self) -> Target {
        let (host, port) = *self;
        host.parse::<IpAddr>().map_or_else(|_| format!("{host}:{port}").target(), |ip| (ip, port).target())
    }
}

impl ToTarget for (String, u16) {
    fn target(&self) -> Target {
        (self.0.as_str(), self.1).target()
    }
}

impl<A: ToTarget + ?Sized> ToTarget for &A {
    fn target(&self) -> Target {
        (**self).target()
    }
}

/// Calls `attempt` with each of the addresses until it succeeds, and otherwise returns the most
/// telling error. Each gets an equal share of the time that is left, so that a silent one does not use up that of the rest.
pub(crate) async fn try_each<R, Attempt: Future<Output = Result<R>>>(
    addresses: impl ToSocketAddrs,
    deadline: Deadline,
    attempt: impl Fn(SocketAddr, Deadline) -> Attempt,
) -> Result<R> {
    let addresses = match addresses.target() {
        Target::Known(addresses) => addresses,
        Target::Name(name) => {
            deadline.limit(format!("look up {name:?}"), blocking::unblock(move || look_up(&name))).await?
        }
    };
    let mut failure: Option<Error> = None;
    for (tried, &address) in addresses.iter().enumerate() {
        match attempt(address, deadline.share(addresses.len() - tried)).await {
            Ok(done) => return Ok(done),
            Err(error) if error.kind() == ErrorKind::Rejected => return Err(error),
            Err(error) => {
                failure =
                    failure.filter(|first| first.kind() != ErrorKind::AddressNotAvailable).or(Some(error))
            }
        }
    }
    Err(failure.unwrap_or(Error::from_static(ErrorKind::InvalidInput, "the list of addresses is empty")))
}

fn look_up(name: &str) -> Result<Vec<SocketAddr>> {
    net::ToSocketAddrs::to_socket_addrs(name).map(Vec::from_iter).map_err(|error| match error.kind() {
        std::io::ErrorKind::InvalidInput => Error::new(
            ErrorKind::InvalidInput,
            format_args!("{name:?} is not an address; write HOST:PORT, with an IPv6 host in brackets"),
        ),
        _ => Error::new(ErrorKind::Unreachable, format_args!("cannot look up {name:?}: {error}")),
    })
}
