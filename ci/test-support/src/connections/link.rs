//! Two devices in the guest, joined by a link that tests can damage.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, socket};
use rdma_async::{Connection, Listener, Options};

use super::{Program, alone, shell};

// Whether the devices and the link are known to be undamaged. A repair takes seconds in the guest.
static WHOLE: AtomicBool = AtomicBool::new(false);
static CLEAN: AtomicBool = AtomicBool::new(false);
static WAS_CUT: AtomicBool = AtomicBool::new(false);

/// The sole use of `rxea` and `rxeb`, in good order.
pub struct TwoDevices {
    _alone: MutexGuard<'static, ()>,
}

impl TwoDevices {
    /// The address of `rxea`, which clients use.
    pub const A: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 1));
    /// The address of `rxeb`, which servers use.
    pub const B: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 2));
    /// An address on their link that nobody has.
    pub const UNUSED: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 51, 100, 77));

    /// Takes [`alone`]'s lock. It fails outside the guest.
    pub fn take() -> Self {
        let devices = Self { _alone: alone() };
        devices.repair();
        devices
    }

    /// Undoes all damage. After a [`cut`](Self::cut), first drop all that is on `rxeb`.
    pub fn repair(&self) {
        if !WHOLE.load(Relaxed) {
            self.restore_devices();
            WHOLE.store(true, Relaxed);
        }
        if !CLEAN.load(Relaxed) {
            self.netem("");
        }
    }

    fn restore_devices(&self) {
        Program::start(&[concat!(env!("CARGO_MANIFEST_DIR"), "/../two-devices")]).succeeds();
        // If its connection manager sent while the interface was down, Soft-RoCE has failed that for good.
        if WAS_CUT.swap(false, Relaxed) {
            super::run(self.replace("rxeb", Self::B));
        }
    }

    /// Removes the device with this address, which nothing may use, and makes a new one.
    pub async fn replace(&self, device: &str, address: IpAddr) {
        // librdmacm lets go of a device only if one of its ids hears of the removal.
        let listener = Listener::bind((address, 0)).await.unwrap();
        let removal = self.remove(device);
        listener.accept().await.unwrap_err();
        drop(listener);
        removal.succeeds();
        self.repair();
    }

    /// Applies settings such as "loss 5%" to both directions, instead of the earlier ones.
    pub fn netem(&self, settings: &str) {
        // Replacing a qdisc in place would keep some of its old settings.
        for end in ["va", "vb"] {
            shell(&format!(
                "tc qdisc del dev {end} root 2>/dev/null; tc qdisc add dev {end} root netem {settings}"
            ));
        }
        CLEAN.store(settings.is_empty(), Relaxed);
    }

    /// Ends the loss in place. A packet that is sent while [`netem`](Self::netem) replaces a qdisc fails
    /// its queue pair.
    pub fn stop_losing(&self) {
        shell("for end in vb va; do tc qdisc change dev $end root netem loss 0%; done");
    }

    /// Takes the link down.
    pub fn cut(&self) {
        WHOLE.store(false, Relaxed);
        WAS_CUT.store(true, Relaxed);
        shell("ip link set vb down");
    }

    /// Starts to remove a device. That finishes once everything on it has been dropped.
    pub fn remove(&self, device: &str) -> Program {
        WHOLE.store(false, Relaxed);
        Program::start(&["rdma", "link", "delete", device])
    }

    /// A client on `rxea` and a server on `rxeb`.
    pub async fn pair(&self, options: &Options) -> (Connection, Connection) {
        super::pair_at(Self::B, &options.clone().source(Self::A), options).await
    }
}

/// The types of service of the packets that queue pairs send over IPv4 during `work`, by their source.
pub async fn sniff(work: impl Future<Output = ()>) -> BTreeSet<(IpAddr, u8)> {
    let tap =
        socket(AddressFamily::Packet, SockType::Datagram, SockFlag::SOCK_NONBLOCK, SockProtocol::EthAll)
            .unwrap();
    work.await;
    let mut packet = [0; 36];
    let packets =
        std::iter::from_fn(|| recv(tap.as_raw_fd(), &mut packet, MsgFlags::empty()).ok().map(|_| packet));
    // After the IP header come UDP's ports, and then the destination's number. The connection manager's is 1.
    let of_programs = packets.filter(|packet| {
        packet[0] == 0x45 && packet[22..24] == 4791_u16.to_be_bytes() && packet[33..] != [0, 0, 1]
    });
    of_programs
        .map(|packet| (IpAddr::from([packet[12], packet[13], packet[14], packet[15]]), packet[1]))
        .collect()
}
