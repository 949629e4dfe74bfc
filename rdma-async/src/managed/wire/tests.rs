//! The bytes of the hello and of every record.

use rdma_core_safe::{Access, RemoteKey, RemoteRegion};

use super::{Grant, Hello, Record, Refusal, Window};

#[test]
fn the_hello_has_its_bytes() {
    let hello = Hello {
        small_len: 4096,
        max_message_len: 1 << 26,
        message_window: 1024,
        max_leases: 256,
        byte_window: 1 << 22,
    };
    let bytes = b"rdmamc\0\x02\0\0\x10\0\x04\0\0\0\x04\0\x01\0\0\x40\0\0";
    assert_eq!(hello.encode(), bytes);
    assert_eq!(Hello::decode(&[bytes, &[7; 32][..]].concat()).unwrap(), hello);
}

#[test]
fn each_record_has_its_bytes_and_no_shorter_ones() {
    let region = RemoteRegion::new(9, 10, RemoteKey(11)).unwrap();
    let grant = Grant { lease: 2, access: Access::REMOTE_READ, term_millis: 3, region };
    let lend = [&[16, 0, 1, 0, 0, 0, 2, 4, 0, 0, 0, 0, 0, 0, 0, 3][..], &region.to_bytes()].concat();
    assert_eq!(lend.len(), Record::LONGEST_FIXED);
    let request = Record::Request { request: 1, access: Access::REMOTE_WRITE, align_log2: 6, len: 5 };
    let records: [(Record<'_>, &[u8]); 24] = [
        (Record::Message(b"hi"), b"\x01\0\0\0\x02hi"),
        (Record::Start(258), &[2, 0, 0, 1, 2]),
        (Record::Part(b"p"), b"\x03\0\0\0\x01p"),
        (Record::Direct(7), &[4, 0, 0, 0, 7]),
        (Record::Abort, &[5]),
        (Record::Bytes(b"b"), b"\x06\0\0\0\x01b"),
        (Record::Immediate(0x0102_0304), &[7, 1, 2, 3, 4]),
        (Record::Notice(5), &[8, 0, 0, 0, 5]),
        (Record::Credit { count: 3, len: 4160 }, &[9, 0, 3, 0, 0, 0x10, 0x40]),
        (Record::Freed(Window::LongBytes, 6), &[10, 2, 0, 0, 0, 6]),
        (Record::Shrink, &[11]),
        (Record::Ping, &[12]),
        (Record::Pong(4), &[13, 0, 0, 0, 4]),
        (Record::Finish, &[14]),
        (Record::Close(4), &[15, 0, 0, 0, 4]),
        (Record::Lend { request: 1, grant }, &lend),
        (request, &[17, 0, 1, 2, 6, 0, 0, 0, 0, 0, 0, 0, 5]),
        (Record::Renew { request: 1, lease: 2 }, &[18, 0, 1, 0, 0, 0, 2]),
        (Record::Renewed { request: 1 }, &[19, 0, 1]),
        (Record::Refuse { request: 1, reason: Refusal::Expired }, &[20, 0, 1, 5]),
        (Record::Release { lease: 2, handed_back: true }, &[21, 0, 0, 0, 2, 1]),
        (Record::Recall(2), &[22, 0, 0, 0, 2]),
        (Record::Stopped(2), &[23, 0, 0, 0, 2]),
        (Record::Pad(&[0; 2]), &[24, 0, 0, 0, 2, 0, 0]),
    ];
    for (record, bytes) in records {
        let mut out = [0; Record::LONGEST_FIXED];
        let len = record.encode(&mut out);
        assert_eq!(&out[..len], bytes);
        let mut rest = bytes;
        assert_eq!(Record::decode(&mut rest).unwrap(), record);
        assert!(rest.is_empty() && Record::decode(&mut &bytes[..len - 1]).is_err());
    }
}
