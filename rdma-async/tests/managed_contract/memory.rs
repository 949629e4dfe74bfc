//! Spans move with no help from the CPU, and memory of another domain can be used.

use std::num::NonZeroUsize;

use futures::try_join;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};
use rdma_async::managed::Connection;
use rdma_async::{Access, ErrorKind, Region, Resources};

use crate::imitation::{needs, needs_no};
use crate::support::managed::{options, pair, works};
use crate::support::*;
use crate::{KIB, READ_WRITE, region};

/// Memory that the CPU cannot touch once it is registered, as a GPU's.
fn untouchable(on: &Connection, bytes: &[u8], access: Access) -> Region {
    let len = NonZeroUsize::new(bytes.len()).unwrap();
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the mapping is new, is never unmapped, and no reference to it is made.
    unsafe {
        let start = mmap_anonymous(None, len, protection, MapFlags::MAP_PRIVATE).unwrap();
        start.cast::<u8>().as_ptr().copy_from(bytes.as_ptr(), bytes.len());
        let region = Region::from_raw(on.resources().domain(), start.as_ptr().cast(), len.get(), (), access);
        mprotect(start, bytes.len(), ProtFlags::PROT_NONE).unwrap();
        region.unwrap()
    }
}

#[test]
fn the_cpu_never_touches_a_span() {
    needs!(Kernel);
    needs_no!(Iwarp);
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(grown(400 * KIB), 3));
        let zeros = vec![0; bytes.len()];
        let (source, copy) =
            (untouchable(&a, &bytes, Access::empty()), untouchable(&a, &zeros, Access::LOCAL_WRITE));
        let theirs = untouchable(&b, &zeros, READ_WRITE | Access::LOCAL_WRITE);

        // The short ones would go inline, and the long READs would get a canary.
        a.write(source.span(..8).unwrap(), theirs.remote()).unsignalled().await.unwrap();
        let pages = Vec::from_iter((1..512).rev());
        a.write_pages(8, &source, &pages, theirs.remote(), &pages).await.unwrap();
        a.write(source.span(4096..).unwrap(), theirs.remote().slice(4096..).unwrap()).await.unwrap();
        a.read_pages(2048, &copy, &[1, 0], theirs.remote(), &[1, 0]).await.unwrap();
        a.read_into(copy.span(4096..).unwrap(), theirs.remote().slice(4096..).unwrap()).await.unwrap();
        for range in [0..0, 1..5, 0..4096, 100..20_000, 0..bytes.len()] {
            let (message, ()) = try_join!(b.recv(), a.send(copy.span(range.clone()).unwrap())).unwrap();
            assert!(message[..] == bytes[range]);
        }
    });
}

#[test]
fn a_span_of_another_domain_is_sent_and_its_region_comes_back() {
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(grown(400 * KIB), 1));
        let other = Resources::open().unwrap();
        let source = Region::from_vec(other.domain(), bytes.clone(), Access::empty()).unwrap();
        for range in [5..6, 0..0, 1000..9000, 1..bytes.len()] {
            // The second message keeps its place while the first waits for a key.
            let send = a.send(source.span(range.clone()).unwrap());
            try_join!(send, a.send("behind")).unwrap();
            assert!(b.recv().await.unwrap()[..] == bytes[range]);
            assert_eq!(&b.recv().await.unwrap()[..], b"behind");
        }
        assert!(source.into_owner::<Vec<u8>>().unwrap() == bytes);
        works(&a, &b).await;
    });
}

#[test]
fn a_region_of_another_domain_is_in_use_while_it_is_sent() {
    run(async {
        let ((a, b), bytes) = (pair(&options().window(1)).await, pattern(KIB, 1));
        let other = Resources::open().unwrap();
        let source = Region::from_vec(other.domain(), bytes.clone(), Access::empty()).unwrap();
        // The first gets the region a key and fills the window, so the second waits with that key.
        a.send(&source).await.unwrap();
        std::mem::forget(pending(a.send(&source)));
        let (deregistering, source) = source.deregister().unwrap_err().into_parts();
        let (taking, source) = source.into_owner::<Vec<u8>>().unwrap_err().into_parts();
        assert_eq!([deregistering.kind(), taking.kind()], [ErrorKind::InvalidState; 2]);
        for _ in 0..2 {
            assert!(b.recv().await.unwrap()[..] == bytes);
        }
        a.drain().await.unwrap();
        assert!(source.into_owner::<Vec<u8>>().unwrap() == bytes);
    });
}

#[test]
fn a_buffer_of_another_domain_is_written_and_read_and_a_region_of_one_is_refused() {
    run(async {
        let ((a, b), bytes) = (pair(&options()).await, pattern(grown(300 * KIB), 1));
        let (other, target) = (Resources::open().unwrap(), region(&b, vec![0; bytes.len()], READ_WRITE));
        let written = a.write(other.pool().copy_from(&bytes).unwrap(), target.remote()).await.unwrap();
        let read = a.read(other.pool().zeroed(bytes.len()).unwrap(), target.remote()).await.unwrap();
        assert!(written[..] == bytes && read[..] == bytes);

        let foreign = Region::anonymous(other.domain(), 8, Access::empty()).unwrap();
        for refused in [a.write(&foreign, target.remote()), a.read_into(&foreign, target.remote())] {
            assert_eq!(refused.await.unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        works(&a, &b).await;
        assert!(contents(&target) == bytes);
    });
}
