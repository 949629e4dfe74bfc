//! Feeds the managed protocol's parser with valid, mutated and random bytes, and compares it with `docs/wire-format.md`.
//!
//! `RDMA_TEST_SEED` chooses the inputs, and `RDMA_TEST_SCALE` multiplies their number.

#[allow(dead_code, unused_imports)]
#[path = "../src/managed/wire/mod.rs"]
mod wire;

use fastrand::Rng;
use rdma_async::ErrorKind;
use test_support::connections::{rng, scaled};
use wire::{Hello, Record};

#[derive(Clone, Copy)]
enum Field {
    /// A number of so many bytes, from the least value to the greatest.
    Number(usize, u64, u64),
    Rights,
    Region,
    /// A length, and so many bytes.
    Payload,
}

use Field::{Number, Payload, Region, Rights};

const fn any(size: usize) -> Field {
    Number(size, 0, u64::MAX >> (64 - 8 * size))
}

const ASKING: Field = Number(2, 1, 0xffff);

/// The fields of each kind, from 1 on. What depends on a connection's state is not the parser's to check.
const RECORDS: [&[Field]; 24] = [
    &[Payload],
    &[any(4)],
    &[Payload],
    &[any(4)],
    &[],
    &[Payload],
    &[any(4)],
    &[any(4)],
    &[any(2), any(4)],
    &[Number(1, 0, 3), any(4)],
    &[],
    &[],
    &[any(4)],
    &[],
    &[any(4)],
    &[any(2), any(4), Rights, any(8), Region],
    &[ASKING, Rights, any(1), any(8)],
    &[ASKING, any(4)],
    &[any(2)],
    &[any(2), Number(1, 1, 5)],
    &[any(4), Number(1, 0, 1)],
    &[any(4)],
    &[any(4)],
    &[Payload],
];

const HELLO_START: &[u8] = b"rdmamc\0\x02";
const HELLO_FIELDS: &[Field] = &[
    Number(4, 64, 1 << 20),
    Number(4, 1, 1 << 30),
    Number(2, 1, 4096),
    Number(2, 0, 4096),
    Number(4, 0, 1 << 30),
];

fn take_number(bytes: &mut &[u8], size: usize) -> Option<u64> {
    Some(bytes.split_off(..size)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// What follows `fields`, if `bytes` starts with them.
fn skip<'a>(fields: &[Field], mut bytes: &'a [u8]) -> Option<&'a [u8]> {
    for &field in fields {
        let is_valid = match field {
            Number(size, least, greatest) => (least..=greatest).contains(&take_number(&mut bytes, size)?),
            Rights => take_number(&mut bytes, 1)? & !14 == 0,
            Region => {
                let end = take_number(&mut bytes, 8)?.checked_add(take_number(&mut bytes, 8)?);
                take_number(&mut bytes, 4)?;
                end.is_some()
            }
            Payload => {
                let len = take_number(&mut bytes, 4)?;
                bytes.split_off(..len as usize).is_some()
            }
        };
        if !is_valid {
            return None;
        }
    }
    Some(bytes)
}

fn skip_record(bytes: &[u8]) -> Option<&[u8]> {
    let (&kind, rest) = bytes.split_first()?;
    skip(RECORDS.get(usize::from(kind).checked_sub(1)?)?, rest)
}

/// A number that is often at one end of its range.
fn edgy(rng: &mut Rng, least: u64, greatest: u64) -> u64 {
    [least, greatest, rng.u64(least..=greatest)][rng.usize(..4).min(2)]
}

fn push_valid(fields: &[Field], bytes: &mut Vec<u8>, rng: &mut Rng) {
    for &field in fields {
        match field {
            Number(size, least, greatest) => {
                bytes.extend(&edgy(rng, least, greatest).to_be_bytes()[8 - size..]);
            }
            Rights => bytes.push(rng.u8(..8) * 2),
            Region => {
                let address = edgy(rng, 0, u64::MAX);
                bytes.extend(address.to_be_bytes());
                bytes.extend(edgy(rng, 0, u64::MAX - address).to_be_bytes());
                bytes.extend(rng.u32(..).to_be_bytes());
            }
            Payload => {
                let most = 1 << rng.u32(..10);
                let len = rng.u32(..most);
                bytes.extend(len.to_be_bytes());
                bytes.extend((0..len).map(|_| rng.u8(..)));
            }
        }
    }
}

fn mutate(bytes: &mut Vec<u8>, rng: &mut Rng) {
    if bytes.is_empty() {
        return;
    }
    let start = rng.usize(..bytes.len());
    let end = bytes.len().min(start + rng.usize(1..=8));
    match rng.u8(..8) {
        0 => bytes[start] ^= 1 << rng.u8(..8),
        1 => bytes[start] = bytes[start].wrapping_add(1),
        2 => bytes[start] = bytes[start].wrapping_sub(1),
        3 => bytes[start..end].fill([0, 0xff][rng.usize(..2)]),
        4 => bytes.insert(start, rng.u8(..32)),
        5 => drop(bytes.drain(start..end)),
        6 => bytes.extend_from_within(start..end),
        _ => bytes.truncate(start),
    }
}

/// Gives `accepts` inputs of which a quarter are valid, half are mutated and a quarter are random.
fn fuzz(push: impl Fn(&mut Vec<u8>, &mut Rng), mut accepts: impl FnMut(&[u8]) -> bool) {
    let count = scaled(200_000);
    let mut rng = rng();
    let mut bytes = Vec::new();
    let mut accepted = 0;
    for round in 0..count {
        bytes.clear();
        push(&mut bytes, &mut rng);
        match round % 4 {
            0 => {}
            1 => rng.fill(&mut bytes),
            _ => (0..rng.usize(1..=4)).for_each(|_| mutate(&mut bytes, &mut rng)),
        }
        let is_accepted = accepts(&bytes);
        assert!(is_accepted || round % 4 != 0, "{bytes:02x?} is valid");
        accepted += usize::from(is_accepted);
    }
    println!("{count} inputs, of which {accepted} were accepted");
    assert!((count / 4 + 1..count * 3 / 4).contains(&accepted), "some mutations should pass, and some fail");
}

#[test]
fn a_frame_is_parsed_as_specified_and_each_record_encodes_to_its_own_bytes() {
    let push_frame = |bytes: &mut Vec<u8>, rng: &mut Rng| {
        for _ in 0..rng.usize(1..=4) {
            let index = rng.usize(..RECORDS.len());
            bytes.push(index as u8 + 1);
            push_valid(RECORDS[index], bytes, rng);
        }
    };
    let mut encoded = Vec::new();
    fuzz(push_frame, |frame| {
        let mut rest = frame;
        while !rest.is_empty() {
            let before = rest;
            let record = match (Record::decode(&mut rest), skip_record(before)) {
                (Ok(record), Some(expected)) if rest == expected => record,
                (Err(error), None) if error.kind() == ErrorKind::Protocol => return false,
                (decoded, _) => panic!("{before:02x?} gives {decoded:?}, and leaves {} bytes", rest.len()),
            };
            let taken = &before[..before.len() - rest.len()];
            assert!(!taken.is_empty(), "{before:02x?} makes no progress");
            // Each byte starts wrong, so one that is not written shows.
            encoded.clear();
            encoded.extend(taken.iter().map(|byte| !byte));
            assert_eq!(record.encode(&mut encoded), taken.len(), "{record:?}");
            assert_eq!(encoded, taken, "{record:?}");
            assert_eq!(Record::decode(&mut &encoded[..]).unwrap(), record);
        }
        true
    });
}

#[test]
fn a_hello_is_parsed_as_specified_and_encodes_to_its_own_bytes() {
    let push_hello = |bytes: &mut Vec<u8>, rng: &mut Rng| {
        bytes.extend(HELLO_START);
        push_valid(HELLO_FIELDS, bytes, rng);
        bytes.extend((0..rng.usize(..8)).map(|_| rng.u8(..)));
    };
    fuzz(push_hello, |bytes| {
        let padding = bytes.strip_prefix(HELLO_START).and_then(|rest| skip(HELLO_FIELDS, rest));
        match (Hello::decode(bytes), padding) {
            (Ok(hello), Some(padding)) => {
                let encoded = hello.encode();
                assert_eq!(encoded, bytes[..bytes.len() - padding.len()]);
                assert_eq!(Hello::decode(&encoded).unwrap(), hello);
                true
            }
            (Err(error), None) if error.kind() == ErrorKind::Protocol => false,
            (decoded, _) => panic!("{bytes:02x?} gives {decoded:?}"),
        }
    });
}
