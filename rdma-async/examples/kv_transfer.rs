//! Moves a model's cache, layer by layer, from the machine that computes it to the one that decodes with it.
//!
//! ```text
//! kv_transfer prefill 0.0.0.0:7000 [DEVICE...]   serves one request
//! kv_transfer decode HOST:7000 [DEVICE...]       asks for the cache, and checks it
//! kv_transfer [DEVICE...]                        both ends in this process; `rxea:rxeb` gives each a device of its own
//! ```
//!
//! With no device named, it uses them all. The pages are striped over the NICs, and any of those may fail meanwhile.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use futures::future::{try_join, try_join_all};
use nix::sys::mman::{self, MapFlags, ProtFlags};
use rdma_async::rails::{Descriptor, Options, Peer, Rails};
use rdma_async::verbs::ProtectionDomain;
use rdma_async::{Access, Region, Result};

const PAGE_LEN: usize = 4096;
/// The pages in each layer of an arena, and how many of them the request uses.
const PAGES: u32 = 32;
const USED: u32 = 20;
const LAYERS: usize = 8;
const LAYER_LEN: usize = PAGES as usize * PAGE_LEN;

/// Stands in for a GPU's allocator. The library treats the result as memory that the CPU cannot touch.
fn gpu_arena(domain: &ProtectionDomain, contents: &[u8]) -> Result<Region> {
    struct Allocation(NonNull<std::ffi::c_void>, usize);
    // SAFETY: it only keeps its pages mapped.
    unsafe impl Send for Allocation {}
    impl Drop for Allocation {
        fn drop(&mut self) {
            // SAFETY: it owns the mapping, and the region drops it only once the keys are gone.
            unsafe { mman::munmap(self.0, self.1) }.expect("it is a mapping");
        }
    }
    let (len, protection) = (contents.len(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new, `Allocation` keeps it, and no reference to it is ever made.
    unsafe {
        let size = NonZeroUsize::new(len).expect("there are contents");
        let start =
            mman::mmap_anonymous(None, size, protection, MapFlags::MAP_PRIVATE).expect("there is memory");
        start.cast::<u8>().as_ptr().copy_from(contents.as_ptr(), len);
        Ok(Region::from_raw(domain, start.as_ptr().cast(), len, Allocation(start, len), Access::empty())?)
    }
}

/// What the prefill's arena holds: no two pages are alike.
fn contents() -> Vec<u8> {
    (0..(LAYERS * LAYER_LEN / 4) as u32).flat_map(u32::to_le_bytes).collect()
}

/// Where an allocator has left the request's pages in each layer.
fn scattered(step: u32) -> Vec<u32> {
    (0..USED).map(|index| index * step % PAGES).collect()
}

async fn recv_numbers<const N: usize, T>(peer: &Peer, parse: fn([u8; N]) -> T) -> Result<Vec<T>> {
    Ok(peer.recv().await?.as_chunks().0.iter().copied().map(parse).collect())
}

/// Writes each layer to the pages that the decoder has named. The decoder can cancel any of that.
async fn prefill(rails: &Rails, decoder: Peer) -> Result<()> {
    let cache = rails.register(&gpu_arena(rails.domain(), &contents())?)?;
    let arena = Descriptor::from_bytes(&decoder.recv().await?)?;
    let theirs = recv_numbers(&decoder, u32::from_le_bytes).await?;
    let tickets = recv_numbers(&decoder, u64::from_le_bytes).await?;

    let layers = tickets.into_iter().enumerate().map(async |(layer, ticket)| {
        let start = layer * LAYER_LEN;
        let (local, remote) = (cache.slice(start..)?, arena.slice(start as u64..)?);
        decoder.write_pages(PAGE_LEN, &local, &scattered(7), &remote, &theirs).ticket(ticket).await
    });
    try_join_all(layers).await?;
    for rail in decoder.stats() {
        println!("{} bytes went over {} to {}", rail.bytes_written, rail.device, rail.peer);
    }
    Ok(())
}

/// Asks for the cache, and checks each layer as soon as it is in place.
async fn decode(rails: &Rails, prefill: Peer) -> Result<()> {
    let arena = Region::anonymous(rails.domain(), LAYERS * LAYER_LEN, Access::REMOTE_WRITE)?;
    let memory = rails.register(&arena)?;
    let ours = scattered(13);
    let layers = (0..LAYERS).map(|_| prefill.expect()).collect::<Result<Vec<_>>>()?;
    prefill.send(memory.descriptor().to_bytes()).await?;
    prefill.send(Vec::from_iter(ours.iter().flat_map(|page| page.to_le_bytes()))).await?;
    prefill.send(Vec::from_iter(layers.iter().flat_map(|layer| layer.ticket().to_le_bytes()))).await?;

    let (expected, mut page) = (contents(), vec![0; PAGE_LEN]);
    for (layer, arrival) in layers.into_iter().enumerate() {
        // However this ends, nothing more lands in the layer's pages. To give up early, await `arrival.cancel()`.
        arrival.await?;
        let offset = |page: u32| layer * LAYER_LEN + page as usize * PAGE_LEN;
        for (from, &to) in scattered(7).into_iter().zip(&ours) {
            arena.read_at(&mut page, offset(to))?;
            assert!(page == expected[offset(from)..][..PAGE_LEN], "page {to} of layer {layer} is wrong");
        }
    }
    println!("the decoder has verified {} pages", LAYERS * ours.len());
    Ok(())
}

fn open<'a>(devices: impl IntoIterator<Item = &'a str>) -> Result<Rails> {
    Rails::open_with(&Options::new().devices(devices))
}

/// Runs the program with these arguments.
pub async fn run(arguments: &[&str]) -> Result<()> {
    match arguments {
        ["prefill", address, devices @ ..] => {
            let rails = open(devices.to_vec())?;
            prefill(&rails, rails.listen(address).await?.accept().await?).await
        }
        ["decode", address, devices @ ..] => {
            let rails = open(devices.to_vec())?;
            decode(&rails, rails.connect(address).await?).await
        }
        devices => {
            let ends = devices.iter().map(|&name| name.split_once(':').unwrap_or((name, name)));
            let (here, there) = (open(ends.clone().map(|end| end.0))?, open(ends.map(|end| end.1))?);
            let listener = here.listen("0.0.0.0:0").await?;
            let (client, server) = try_join(there.connect(listener.local_addr()), listener.accept()).await?;
            try_join(prefill(&here, server), decode(&there, client)).await.map(drop)
        }
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    async_io::block_on(run(&Vec::from_iter(arguments.iter().map(String::as_str))))
}
