//! What a client asks of a server. docs/binaries.md has the format.

use std::fmt;

use clap::ValueEnum;

/// Starts the private data of both ends, unless the operation is a SEND.
pub(super) const GREETING: &[u8; 5] = b"CMPP\x01";
/// `02 00 00 00` on the wire, which asks `RDMAServer` for an echo.
pub(super) const ECHO: u32 = 0x0200_0000;
pub(super) const LARGEST: usize = 1 << 20;
pub(super) const WORD: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Operation {
    #[value(alias = "rdma_send")]
    Send = 0,
    #[value(alias = "rdma_write")]
    Write = 1,
    #[value(alias = "rdma_read")]
    Read = 2,
    Cas = 3,
    #[value(alias = "fetch_add")]
    FetchAdd = 4,
}

impl Operation {
    pub(super) fn is_atomic(self) -> bool {
        matches!(self, Self::Cas | Self::FetchAdd)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// An operation, with a size that is within its limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Plan {
    pub(super) operation: Operation,
    pub(super) size: usize,
}

impl Plan {
    pub(super) fn new(operation: Operation, size: usize) -> Result<Self, String> {
        let least = usize::from(operation != Operation::Send);
        if operation.is_atomic() && size != WORD {
            Err(format!("the size is {size}, but that of {operation} is always {WORD}"))
        } else if !(least..=LARGEST).contains(&size) {
            Err(format!("the size is {size}, but that of {operation} must be from {least} to {LARGEST}"))
        } else {
            Ok(Self { operation, size })
        }
    }

    /// The client's private data. Like `RDMAClient`, one that sends has none.
    pub(super) fn encode(self) -> Vec<u8> {
        match self.operation {
            Operation::Send => Vec::new(),
            operation => [&GREETING[..], &[operation as u8], &(self.size as u32).to_be_bytes()].concat(),
        }
    }

    /// The connection manager pads private data with zeros, so none looks like all zeros.
    pub(super) fn decode(data: &[u8]) -> Result<Self, String> {
        if data.iter().all(|&byte| byte == 0) {
            return Self::new(Operation::Send, LARGEST);
        }
        let Some(&[version, code, a, b, c, d, ..]) = data.strip_prefix(&GREETING[..4]) else {
            return Err("this is cm-pingpong, and the private data is another protocol's".into());
        };
        if version != GREETING[4] {
            return Err(format!("the client speaks version {version}, and the server {}", GREETING[4]));
        }
        match Operation::value_variants().iter().find(|&&operation| operation as u8 == code && code != 0) {
            Some(&operation) => Self::new(operation, u32::from_be_bytes([a, b, c, d]) as usize),
            None => Err(format!("operation {code} is unknown")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{damage, fuzz};

    #[test]
    fn a_damaged_request_is_refused_or_means_what_it_says() {
        fuzz(|random| {
            let operation = *random.choice(&Operation::value_variants()[1..]).unwrap();
            let size = if operation.is_atomic() { WORD } else { random.usize(1..=LARGEST) };
            let mut bytes = Plan { operation, size }.encode();
            assert_eq!(Plan::decode(&bytes), Ok(Plan { operation, size }));
            damage(random, &mut bytes);
            bytes.truncate(random.usize(4..40));
            match Plan::decode(&bytes) {
                Ok(plan) => assert!(plan.size <= LARGEST && bytes.starts_with(&plan.encode()), "{bytes:?}"),
                Err(reason) => assert!(reason.len() <= 148, "too long for a rejection: {reason}"),
            }
        });
    }
}
