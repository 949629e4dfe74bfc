//! serde for the types that have checks or a text form. Deserialising goes through their constructors.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::device::Gid;
use crate::memory::{RemoteKey, RemoteRegion};
use crate::values::{FlowLabel, Mtu, QueuePairNumber, SequenceNumber, ServiceLevel};

macro_rules! as_number {
    ($($name:ident: $number:ty = $getter:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                (self.$getter() as $number).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::new(<$number>::deserialize(deserializer)?.into()).map_err(D::Error::custom)
            }
        }
    )*};
}

as_number! {
    FlowLabel: u32 = get,
    Mtu: u16 = bytes,
    QueuePairNumber: u32 = get,
    SequenceNumber: u32 = get,
    ServiceLevel: u8 = get
}

/// It is an IPv6 address in formats for people, and 16 bytes in the others.
impl Serialize for Gid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

/// Formats for people may also give an IPv4 address.
impl<'de> Deserialize<'de> for Gid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
        } else {
            Deserialize::deserialize(deserializer).map(Self)
        }
    }
}

#[derive(Deserialize)]
#[serde(rename = "RemoteRegion")]
struct RegionFields {
    address: u64,
    len: u64,
    key: RemoteKey,
}

impl<'de> Deserialize<'de> for RemoteRegion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let RegionFields { address, len, key } = RegionFields::deserialize(deserializer)?;
        Self::new(address, len, key).map_err(D::Error::custom)
    }
}
