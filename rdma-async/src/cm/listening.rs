//! A listening id, which is made again when its address moves to another device.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use rdma_core_safe::Result;
use rdma_core_safe::cm::{EventKind, Service};

use super::link::Link;
use super::mailbox::{BACKLOG, Mailbox, Notice};
use crate::wake::in_background;

pub(crate) struct Listening {
    /// It outlives any one id.
    pub(crate) mailbox: Mailbox,
    pub(crate) address: SocketAddr,
    link: Mutex<Option<Arc<Link>>>,
    /// The id for IPv4, where the IPv6 wildcard [needs one](needs_ipv4_twin).
    twin: Option<Arc<Link>>,
    service: Service,
}

impl Listening {
    /// Returns the first id too, which tells the address's device.
    pub(crate) fn start(service: Service, address: SocketAddr) -> Result<(Arc<Self>, Arc<Link>)> {
        let has_twin = needs_ipv4_twin(service, address);
        let link = listen(service, address, has_twin)?;
        let address = link.id.local_addr().unwrap_or(address);
        let twin = has_twin.then(|| listen(service, (Ipv4Addr::UNSPECIFIED, address.port()).into(), false));
        let this = Arc::new(Self {
            mailbox: Mailbox::default(),
            address,
            link: None.into(),
            twin: twin.transpose()?,
            service,
        });
        this.adopt(link.clone());
        if let Some(twin) = &this.twin {
            let this = Arc::downgrade(&this);
            twin.mailbox
                .observe(move |notice| this.upgrade().map_or((), |this| this.mailbox.deliver(notice)));
        }
        Ok((this, link))
    }

    fn adopt(self: &Arc<Self>, link: Arc<Link>) {
        let (this, mailbox) = (Arc::downgrade(self), link.mailbox.clone());
        *self.link.lock() = Some(link);
        mailbox.observe(move |notice| match (this.upgrade(), notice) {
            (Some(this), Notice::Progress(EventKind::AddressChanged)) => {
                in_background(move || this.listen_again())
            }
            (Some(this), notice) => this.mailbox.deliver(notice),
            (None, _) => {}
        });
    }

    /// After a bond's failover the id stays on the old device, where no request arrives any more.
    fn listen_again(self: &Arc<Self>) {
        // The old id holds the port number, so it goes first.
        drop(self.link.lock().take());
        match listen(self.service, self.address, self.twin.is_some()) {
            Ok(link) => self.adopt(link),
            Err(error) => self.mailbox.deliver(Notice::Failed(error)),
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

fn listen(service: Service, address: SocketAddr, only_v6: bool) -> Result<Arc<Link>> {
    let link = Link::new(service)?;
    if only_v6 {
        link.id.set_only_v6(true)?;
    }
    // As std::net does, so that a server can restart while its old connections linger.
    link.id.set_reuse_address(true)?;
    link.id.bind(address)?;
    link.id.listen(BACKLOG)?;
    Ok(link)
}
