//! A listening id, which is made again when its address moves to another device.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_core_safe::Result;
use rdma_core_safe::cm::{EventKind, Offer, Service};

use super::link::{Link, Notice};
use crate::mailbox::Mailbox;
use crate::slow::Runner;
use crate::stats::ListenerStats;
use crate::wake::in_background;

/// The most requests that wait for a listener, after which more are rejected.
const BACKLOG: usize = 1024;

/// A client's id, and what it said. Dropping it rejects the client.
pub(crate) type Request = (Arc<Link>, Offer);

pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    backlog: Arc<Backlog>,
    link: Mutex<Option<Arc<Link>>>,
    /// The id for IPv4, where the IPv6 wildcard [needs one](needs_ipv4_twin).
    twin: Option<Arc<Link>>,
    service: Service,
    /// The type of service of its ids. On iWARP, connections can get theirs only from those.
    pub(crate) class: Option<u8>,
}

/// The requests that wait. Whoever delivers one holds only this, and so never keeps a dropped listener's port in use.
struct Backlog {
    requests: Arc<Mailbox<Request>>,
    /// All the counts but that of the requests that wait.
    counts: Arc<Mutex<ListenerStats>>,
}

impl Backlog {
    fn on_notice(&self, notice: Result<Notice>) {
        match notice {
            Ok(Notice::Request(link, offer)) => {
                self.counts.lock().requests += 1;
                if self.requests.len() < BACKLOG {
                    self.requests.deliver(Ok((link, offer)));
                } else {
                    self.counts.lock().dropped += 1;
                }
            }
            Ok(Notice::Progress(_)) => {}
            Err(error) => self.requests.deliver(Err(error)),
        }
    }
}

impl Listening {
    /// Returns the first id too, which tells the address's device. This is slow.
    pub(crate) fn start(
        service: Service,
        address: SocketAddr,
        class: Option<u8>,
    ) -> Result<(Arc<Self>, Arc<Link>)> {
        let has_twin = needs_ipv4_twin(service, address);
        let link = listen(service, address, has_twin, class)?;
        let address = link.id.local_addr().unwrap_or(address);
        let twin =
            has_twin.then(|| listen(service, (Ipv4Addr::UNSPECIFIED, address.port()).into(), false, class));
        let backlog = Arc::new(Backlog { requests: Mailbox::new(), counts: Arc::default() });
        let this =
            Arc::new(Self { address, backlog, link: None.into(), twin: twin.transpose()?, service, class });
        this.adopt(link.clone());
        if let Some(twin) = &this.twin {
            let backlog = this.backlog.clone();
            twin.mailbox.observe(move |notice| backlog.on_notice(notice));
        }
        Ok((this, link))
    }

    /// The requests of whichever id listens.
    pub(crate) fn requests(&self) -> &Mailbox<Request> {
        &self.backlog.requests
    }

    /// Where each request counts how its accept has ended. That may be after the listener has gone.
    pub(crate) fn counts(&self) -> &Arc<Mutex<ListenerStats>> {
        &self.backlog.counts
    }

    fn adopt(self: &Arc<Self>, link: Arc<Link>) {
        let this = Arc::downgrade(self);
        let backlog = self.backlog.clone();
        let mailbox = link.mailbox.clone();
        *self.link.lock() = Some(link);
        mailbox.observe(move |notice| match notice {
            Ok(Notice::Progress(EventKind::AddressChanged)) => {
                if let Some(this) = this.upgrade() {
                    in_background(move || this.listen_again());
                }
            }
            notice => backlog.on_notice(notice),
        });
    }

    /// After a bond's failover the id stays on the old device, where no request arrives any more.
    fn listen_again(self: &Arc<Self>) {
        // The old id holds the port number, so it goes first.
        let old = self.link.lock().take();
        drop(old);
        match listen(self.service, self.address, self.twin.is_some(), self.class) {
            Ok(link) => self.adopt(link),
            Err(error) => self.requests().deliver(Err(error)),
        }
    }
}

/// On iWARP the kernel rejects the IPv4 clients of an IPv6 wildcard, so they get an id of their own.
fn needs_ipv4_twin(service: Service, address: SocketAddr) -> bool {
    let reads = |path: &std::path::Path, word| fs::read_to_string(path).is_ok_and(|text| text.contains(word));
    let devices = || fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    service == Service::Connection
        && address.ip() == Ipv6Addr::UNSPECIFIED
        && devices().any(|device| reads(&device.path().join("node_type"), "RNIC"))
        && !reads("/proc/sys/net/ipv6/bindv6only".as_ref(), "1")
}

fn listen(service: Service, address: SocketAddr, only_v6: bool, class: Option<u8>) -> Result<Arc<Link>> {
    // Its port must be free as soon as it has been dropped.
    let link = Link::new(service, Runner::Caller)?;
    if only_v6 {
        link.id.set_only_v6(true)?;
    }
    // As std::net does, so that a server can restart while its old connections linger.
    link.id.set_reuse_address(true)?;
    link.id.bind(address)?;
    if let Some(class) = class {
        link.id.set_type_of_service(class)?;
    }
    link.id.listen(BACKLOG)?;
    Ok(link)
}
