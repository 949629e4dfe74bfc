//! The bytes of perftest's handshake. Nothing here does any I/O.

use std::fmt::Write;

use rdma_core_safe::{
    Endpoint, Gid, Lid, Mtu, Path, QueuePairNumber, RemoteKey, RemoteRegion, SequenceNumber,
};

use crate::hex::Fields;

/// The version of perftest 4.5. A peer that hears 6.28 or later goes on to exchange a C struct,
/// whose layout depends on its build.
pub(super) const VERSION: [u8; 16] = *b"6.06\0\0\0\0\0\0\0\0\0\0\0\0";

/// Older versions have shorter messages, and perftest itself refuses them.
const OLDEST_VERSION: f64 = 5.70;

pub(super) fn check_version(bytes: &[u8; 16]) -> Result<(), String> {
    let text = bytes.split(|&byte| byte == 0).next().unwrap_or_default();
    let version = str::from_utf8(text).ok().and_then(|text| text.parse::<f64>().ok());
    match version.filter(|version| version.is_finite()) {
        Some(version) if version >= OLDEST_VERSION => Ok(()),
        Some(version) => {
            Err(format!("the peer has version {version}; it needs {OLDEST_VERSION:.2} or later"))
        }
        None => Err(unexpected(bytes, "perftest's version")),
    }
}

/// An MTU travels as the digit of its `ibv_mtu` value, where 1 stands for 256 bytes.
pub(super) fn encode_mtu(mtu: Mtu) -> [u8; 2] {
    [b'0' + (mtu.bytes() / 128).ilog2() as u8, 0]
}

pub(super) fn decode_mtu(bytes: [u8; 2]) -> Result<Mtu, String> {
    match bytes {
        [digit @ b'1'..=b'5', 0] => Mtu::new(128 << (digit - b'0')).map_err(|error| error.to_string()),
        _ => Err(unexpected(&bytes, "an MTU")),
    }
}

fn unexpected(bytes: &[u8], what: &str) -> String {
    format!("the peer sent \"{}\", which is not {what}", bytes.escape_ascii())
}

/// Where small messages go in the server's memory. They take turns among the cache lines of one
/// page, because a NIC is slower when they all hit the same line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Layout {
    /// What perftest calls the cycle buffer. A server exposes at least this much.
    pub(super) page: u32,
    pub(super) cache_line: u32,
}

impl Layout {
    pub(super) const OURS: Self = Self { page: 4096, cache_line: 64 };

    /// The peer's page size decides how much a server allocates, so it needs a limit.
    const LARGEST: u32 = 1 << 20;

    /// The larger of each value wins.
    pub(super) fn agree_with(peer: Self) -> Result<Self, String> {
        for (bytes, what) in [(peer.page, "cycle buffer"), (peer.cache_line, "cache line")] {
            if bytes > Self::LARGEST {
                return Err(format!(
                    "the peer wants a {what} of {bytes} bytes; the limit is {}",
                    Self::LARGEST
                ));
            }
        }
        Ok(Self {
            page: peer.page.max(Self::OURS.page),
            cache_line: peer.cache_line.max(Self::OURS.cache_line),
        })
    }

    /// The offsets that messages of this size take in turn. There is at least one.
    pub(super) fn offsets(self, size: usize) -> impl Iterator<Item = u64> {
        let stride = (size as u64).next_multiple_of(self.cache_line.into());
        (0..(u64::from(self.page) / stride).max(1)).map(move |index| index * stride)
    }
}

/// What perftest calls the key: one end's queue pair and memory. Sent again, it serves as a barrier.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Key {
    pub(super) lid: u16,
    /// How many READs this end serves at once.
    pub(super) reads: u32,
    pub(super) queue_pair: u32,
    pub(super) sequence: u32,
    pub(super) remote_key: u32,
    pub(super) address: u64,
    /// On InfiniBand, an end that was given no GID index sends none.
    pub(super) gid: Option<Gid>,
}

impl Key {
    /// The lengths of the text form, with its NUL. A reader tells them apart by that NUL.
    pub(super) const SHORT_TEXT_LEN: usize = 59;
    pub(super) const LONG_TEXT_LEN: usize = 108;

    /// The form that goes over TCP. Its last field, the number of an XRC queue, is always 0 here.
    pub(super) fn to_text(self) -> String {
        let Self { lid, reads, queue_pair, sequence, remote_key, address, gid } = self;
        let mut text =
            format!("{lid:04x}:{reads:04x}:{queue_pair:06x}:{sequence:06x}:{remote_key:08x}:{address:016x}:");
        for byte in gid.iter().flat_map(|gid| gid.0) {
            write!(text, "{byte:02x}:").expect("a string takes any text");
        }
        text + if gid.is_some() { "00000000:\0" } else { "00000000\0" }
    }

    pub(super) fn from_text(bytes: &[u8]) -> Result<Self, String> {
        Self::parse(bytes).ok_or_else(|| unexpected(bytes, "perftest's key"))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let has_gid = bytes.len() == Self::LONG_TEXT_LEN;
        let mut fields = Fields::new(bytes, if has_gid { ":\0" } else { "\0" })?;
        let mut key = Self {
            lid: fields.take(4)?,
            reads: fields.take(4)?,
            queue_pair: fields.take(6)?,
            sequence: fields.take(6)?,
            remote_key: fields.take(8)?,
            address: fields.take(16)?,
            gid: has_gid.then(Gid::default),
        };
        for byte in key.gid.iter_mut().flat_map(|gid| &mut gid.0) {
            *byte = fields.take(2)?;
        }
        fields.take::<u32>(8).map(|_| key)
    }

    /// The form that goes through the connection manager: a C struct with big-endian fields. From release 26.04 it has
    /// another field before the GID. Every version takes the shorter form, and only prints the GID, so we send none.
    pub(super) fn to_binary(self) -> [u8; 56] {
        let mut bytes = [0; 56];
        let words = [self.lid.into(), self.reads, self.queue_pair, self.sequence, self.remote_key];
        bytes[..20].copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
        bytes[24..32].copy_from_slice(&self.address.to_be_bytes());
        bytes
    }

    pub(super) fn from_binary(bytes: &[u8]) -> Option<Self> {
        let word = |index: usize| u32::from_be_bytes(bytes.as_chunks().0[index]);
        matches!(bytes.len(), 56 | 64).then(|| Self {
            lid: word(0) as u16,
            reads: word(1),
            queue_pair: word(2),
            sequence: word(3),
            remote_key: word(4),
            address: u64::from_be_bytes(bytes.as_chunks().0[3]),
            gid: None,
        })
    }

    pub(super) fn endpoint(&self, mtu: Mtu) -> rdma_core_safe::Result<Endpoint> {
        let path = Path::new(Lid(self.lid), self.gid.unwrap_or_default());
        let mut endpoint = Endpoint::new(path, QueuePairNumber::new(self.queue_pair)?);
        endpoint.sequence = SequenceNumber::new(self.sequence)?;
        endpoint.mtu = Some(mtu);
        endpoint.responder_depth = Some(self.reads.try_into().unwrap_or(u8::MAX));
        Ok(endpoint)
    }

    pub(super) fn memory(&self, len: usize) -> rdma_core_safe::Result<RemoteRegion> {
        RemoteRegion::new(self.address, len as u64, RemoteKey(self.remote_key))
    }
}

/// The result of one size.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Measurement {
    pub(super) size: u64,
    pub(super) iters: u64,
    pub(super) seconds: f64,
}

/// What an end that has started operations tells the other: the size, the count, the peak and the mean bandwidth,
/// and millions of messages a second.
pub(super) type Report = [[u8; 8]; 5];

impl Measurement {
    pub(super) fn messages_per_second(self) -> f64 {
        self.iters as f64 / self.seconds
    }

    pub(super) fn bytes_per_second(self) -> f64 {
        self.size as f64 * self.messages_per_second()
    }

    pub(super) fn mebibytes_per_second(self) -> f64 {
        self.bytes_per_second() / f64::from(1 << 20)
    }

    /// In the unit of perftest's table, which `--report_gbits` chooses.
    pub(super) fn bandwidth(self, in_gigabits: bool) -> f64 {
        if in_gigabits { self.bytes_per_second() * 8e-9 } else { self.mebibytes_per_second() }
    }

    /// Both directions together: the messages add up, and so do their rates.
    pub(super) fn plus(self, other: Self) -> Self {
        let iters = self.iters + other.iters;
        Self {
            iters,
            seconds: iters as f64 / (self.messages_per_second() + other.messages_per_second()),
            ..self
        }
    }

    /// The peak is 0, as from a stock client that was told not to find it.
    pub(super) fn to_report(self, in_gigabits: bool) -> Report {
        let mean = self.bandwidth(in_gigabits);
        let rate = self.messages_per_second() / 1e6;
        [self.size, self.iters, 0, mean.to_bits(), rate.to_bits()].map(u64::to_be_bytes)
    }

    /// The bandwidths are ignored, because their unit depends on the client's options.
    pub(super) fn from_report(report: Report) -> Result<Self, String> {
        let [size, iters, _, _, rate] = report.map(u64::from_be_bytes);
        let rate = f64::from_bits(rate) * 1e6;
        let measurement = Self { size, iters, seconds: iters as f64 / rate };
        // A stock client that fails to calibrate its clock reports a rate of 0, and still succeeds.
        let has_time = (1e-9..1e9).contains(&measurement.seconds) || measurement.seconds == f64::INFINITY;
        if has_time
            && (1..=1 << 31).contains(&size)
            && iters.checked_mul(size).is_some_and(|bytes| bytes < 1 << 62)
        {
            return Ok(measurement);
        }
        Err(format!(
            "the peer reports {iters} messages of {size} bytes at {rate:e} a second, which cannot be"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damage, fuzz};

    const SHORT: &str = "0102:0080:000011:abcdef:00000304:00007f0000001000:00000000\0";
    const LONG: &str = "0102:0080:000011:abcdef:00000304:00007f0000001000:\
        00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01:00000000:\0";

    #[test]
    fn every_form_of_a_key_holds_the_same_fields() {
        assert_eq!([SHORT.len(), LONG.len()], [Key::SHORT_TEXT_LEN, Key::LONG_TEXT_LEN]);
        let short = Key::from_text(SHORT.as_bytes()).unwrap();
        let queue_pair = 0x11;
        let sequence = 0xab_cdef;
        let address = 0x7f00_0000_1000;
        assert_eq!(
            short,
            Key { lid: 0x102, reads: 128, queue_pair, sequence, remote_key: 0x304, address, gid: None }
        );
        let long = Key::from_text(LONG.as_bytes()).unwrap();
        assert_eq!(long, Key { gid: Some(Gid::from(std::net::IpAddr::from([192, 0, 2, 1]))), ..short });
        assert_eq!([short.to_text(), long.to_text()], [SHORT, LONG]);
        let binary = long.to_binary();
        let longer = [&binary[..32], &[0xff; 8], &binary[32..]].concat();
        assert_eq!(
            [&binary[..], &longer, &longer[..60]].map(Key::from_binary),
            [Some(short), Some(short), None]
        );
    }

    #[test]
    fn a_damaged_key_is_refused_or_means_what_it_says() {
        fuzz(|random| {
            let mut bytes = random.choice([SHORT, LONG]).unwrap().as_bytes().to_vec();
            damage(random, &mut bytes);
            if let Ok(key) = Key::from_text(&bytes) {
                let kept = bytes.len() - 10;
                assert_eq!(key.to_text().as_bytes()[..kept], bytes.to_ascii_lowercase()[..kept]);
            }
        });
    }

    #[test]
    fn a_damaged_report_is_refused_or_has_finite_rates() {
        let sound = Measurement { size: 65536, iters: 1000, seconds: 0.5 };
        assert_eq!(Measurement::from_report(sound.to_report(false)), Ok(sound));
        let untimed = Measurement { seconds: f64::INFINITY, ..sound };
        assert_eq!(Measurement::from_report(untimed.to_report(true)), Ok(untimed));
        fuzz(|random| {
            let mut report = sound.to_report(false);
            damage(random, report.as_flattened_mut());
            if let Ok(measurement) = Measurement::from_report(report) {
                assert!(measurement.bytes_per_second().is_finite() && measurement.seconds > 0.0);
                assert!(measurement.size.checked_mul(measurement.iters).is_some());
            }
        });
    }

    #[test]
    fn messages_stay_within_the_memory_that_a_server_exposes() {
        assert_eq!(Vec::from_iter(Layout::OURS.offsets(1025)), [0, 1088, 2176]);
        fuzz(|random| {
            let mut any = || random.u32(..=Layout::LARGEST) >> random.u32(..20);
            let size = any() + 1;
            let layout = Layout::agree_with(Layout { page: any(), cache_line: any() }).unwrap();
            let last = layout.offsets(size as usize).last().unwrap();
            assert!(last + u64::from(size) <= size.max(layout.page).into(), "{size} in {layout:?}");
        });
    }

    #[test]
    fn each_mtu_has_its_digit() {
        for (bytes, text) in [(256, b"1\0"), (1024, b"3\0"), (4096, b"5\0")] {
            let mtu = Mtu::new(bytes).unwrap();
            assert_eq!((encode_mtu(mtu), decode_mtu(*text)), (*text, Ok(mtu)));
        }
        assert!([b"0\0", b"6\0", b"55"].iter().all(|text| decode_mtu(**text).is_err()));
    }
}
