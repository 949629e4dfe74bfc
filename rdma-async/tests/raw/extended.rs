//! Atomic writes and flushes, as futures.

use futures::future::try_join_all;
use rdma_async::transport::Rc;
use rdma_async::{Access, Connection, ErrorKind, FlushPlacement, Resources};

use crate::support::*;

#[test]
fn atomic_writes_wait_for_room_in_order_or_are_unsupported() {
    run(async {
        let (plain, peer) = pair(&options()).await;
        let word = peer.resources().expose(peer.pool().zeroed(8).unwrap(), Access::REMOTE_WRITE).unwrap();
        assert_eq!(plain.atomic_write(word.remote(), 1).await.unwrap_err().kind(), ErrorKind::Unsupported);
        plain.write(b"lives on", word.remote()).await.unwrap();

        let options = options().atomic_writes(true).send_depth(2);
        if !plain.resources().context().extended_attributes().atomic_writes {
            return assert_eq!(
                Connection::<Rc>::unconnected(&options).unwrap_err().kind(),
                ErrorKind::Unsupported
            );
        }
        let (a, b) = pair(&options).await;
        let memory = b.resources().expose(b.pool().zeroed(8).unwrap(), Access::REMOTE_WRITE).unwrap();
        try_join_all((1..=20).map(|value| a.atomic_write(memory.remote(), value))).await.unwrap();
        let mut bytes = [0; 8];
        memory.read_at(&mut bytes, 0).unwrap();
        assert_eq!(u64::from_ne_bytes(bytes), 20);
        a.close().await.unwrap();
    });
}

#[test]
fn a_flush_needs_the_peers_consent_or_is_unsupported() {
    run(async {
        let rights = Access::REMOTE_WRITE | Access::FLUSH_GLOBAL;
        let options = options().flushes(true).access(rights);
        if let Err(error) = Connection::<Rc>::unconnected(&options) {
            let device_has_them = Resources::open().unwrap().context().extended_attributes().global_flushes;
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            return assert_eq!(error.to_string().contains("rdma-core 45"), device_has_them);
        }
        let (a, b) = pair(&options).await;
        let expose = |access| b.resources().expose(b.pool().zeroed(8).unwrap(), access).unwrap();
        let (open, closed) = (expose(rights), expose(Access::REMOTE_WRITE));
        a.write(b"a record", open.remote()).unsignalled().await.unwrap();
        a.flush_remote(open.remote(), FlushPlacement::Global).await.unwrap();
        let mut bytes = [0; 8];
        open.read_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes, b"a record");
        let refused = a.flush_remote(closed.remote(), FlushPlacement::Global).await;
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::PermissionDenied);
    });
}
