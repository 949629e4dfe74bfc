//! Moves a model's cache, layer by layer, as scattered pages from one arena into another.
//!
//! ```text
//! kv_transfer                  both ends on the default device
//! kv_transfer mlx5_0 mlx5_1    striped over two devices, with both ends on each
//! kv_transfer rxe0 rxea:rxeb   the same, where a link's two ends are different devices
//! ```
//!
//! If a link fails, the receiver fences it, and the others take over its layers. Both ends are in this process, so they
//! hand each other their endpoints, page lists and that request directly. Two programs would send them by any means.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use futures::future::{join, join_all};
use futures::stream::{self, StreamExt};
use nix::sys::mman::{self, MapFlags, ProtFlags};
use rdma_async::verbs::ProtectionDomain;
use rdma_async::{Access, Connection, Error, ErrorKind, Options, Region, Result};

const PAGE_LEN: usize = 4096;
/// The pages in each layer of an arena, and how many of them the request uses.
const PAGES: u32 = 32;
const USED: u32 = 20;
/// The layers of the model.
pub const LAYERS: u32 = 8;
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

/// What the sender's arena holds: no two pages are alike.
fn contents() -> Vec<u8> {
    (0..(LAYERS as usize * LAYER_LEN / 4) as u32).flat_map(u32::to_le_bytes).collect()
}

/// One link, with each end's arena registered on its device.
#[derive(Debug)]
pub struct Link {
    name: String,
    sender: Connection,
    receiver: Connection,
    source: Region,
    /// The receiver's arena.
    pub target: Region,
}

impl Link {
    /// The first link makes the arenas, and the others register the same memory.
    async fn open(name: &str, first: Option<&Self>) -> Result<Self> {
        let end = |device: &str| {
            let options = Options::new().receive_len(0);
            Connection::unconnected(&if device.is_empty() { options } else { options.device(device) })
        };
        let (from, to) = name.split_once(':').unwrap_or((name, name));
        let (sender, receiver) = (end(from)?, end(to)?);
        sender.connect_to_async(&receiver.endpoint()?).await?;
        receiver.connect_to_async(&sender.endpoint()?).await?;

        let (ours, theirs) = (sender.resources().domain(), receiver.resources().domain());
        let (source, target) = match first {
            None => (
                gpu_arena(ours, &contents())?,
                Region::anonymous(theirs, LAYERS as usize * LAYER_LEN, Access::REMOTE_WRITE)?,
            ),
            Some(first) => (
                first.source.register_with(ours, Access::empty())?,
                first.target.register_with(theirs, Access::REMOTE_WRITE)?,
            ),
        };
        Ok(Self { name: ours.context().name().into(), sender, receiver, source, target })
    }

    /// The immediate tells the receiver which layer is in place.
    async fn send(&self, layer: u32, from: &[u32], to: &[u32]) -> Result<()> {
        let start = layer as usize * LAYER_LEN;
        let (local, remote) = (self.source.span(start..)?, self.target.remote().slice(start as u64..)?);
        self.sender.write_pages(PAGE_LEN, local, from, remote, to).immediate(layer).await
    }
}

/// Gives each live link a layer at a time. `report` hears of each that has gone, with the link's name.
async fn send(links: &[Link], from: &[u32], to: &[u32], mut report: impl FnMut(u32, &str)) -> Result<()> {
    let (mut live, mut layers) = (Vec::from_iter(links), Vec::from_iter((0..LAYERS).rev()));
    while !layers.is_empty() {
        let stripe = Vec::from_iter(live.iter().map_while(|&link| Some((link, layers.pop()?))));
        let results = join_all(stripe.iter().map(|(link, layer)| link.send(*layer, from, to))).await;
        for ((link, layer), result) in stripe.into_iter().zip(results) {
            let Err(error) = result else {
                report(layer, &link.name);
                continue;
            };
            // The link may only have stalled. Its packets would then land later, on the next request's pages.
            link.receiver.fence().await?;
            if live.len() == 1 {
                return Err(error);
            }
            eprintln!("giving up on {}: {error}", link.name);
            live.retain(|&other| !std::ptr::eq(other, link));
            layers.push(layer);
        }
    }
    Ok(())
}

/// Checks each layer as it is announced. One can come twice, if its link failed before the acknowledgement.
async fn receive(links: &[Link], from: &[u32], to: &[u32]) -> Result<()> {
    let notices = links.iter().map(|link| {
        stream::unfold(link, async |link| Some((link.receiver.recv().await.ok()?.immediate()?, link))).boxed()
    });
    let (mut notices, mut missing) = (stream::select_all(notices), Vec::from_iter(0..LAYERS));
    let (expected, mut page) = (contents(), vec![0; PAGE_LEN]);
    while !missing.is_empty() {
        let layer =
            notices.next().await.ok_or(Error::new(ErrorKind::Disconnected, "every link has failed"))?;
        let offset = |page: u32| layer as usize * LAYER_LEN + page as usize * PAGE_LEN;
        for (&from, &to) in from.iter().zip(to) {
            links[0].target.read_at(&mut page, offset(to))?;
            assert!(page == expected[offset(from)..][..PAGE_LEN], "page {to} of layer {layer} is wrong");
        }
        missing.retain(|&other| other != layer);
    }
    Ok(())
}

/// Opens the links with these names.
pub async fn open(names: &[&str]) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for name in names {
        links.push(Link::open(name, links.first()).await?);
    }
    Ok(links)
}

/// Moves one request's pages. They may be reused once the sender has finished too, and not when the receiver has heard of
/// every layer, since one that was sent again may still be on its way then.
pub async fn transfer(links: &[Link], report: impl FnMut(u32, &str)) -> Result<()> {
    // Each end's allocator has left the request's pages in other places.
    let [from, to] = [7, 13].map(|step| Vec::from_iter((0..USED).map(|index| index * step % PAGES)));
    let (sent, received) = join(send(links, &from, &to, report), receive(links, &from, &to)).await;
    sent.and(received)
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let names = if arguments.is_empty() { vec![""] } else { arguments.iter().map(String::as_str).collect() };
    let links = async_io::block_on(open(&names))?;
    async_io::block_on(transfer(&links, |layer, link| println!("layer {layer} went over {link}")))?;
    println!("the receiver has verified {} pages", LAYERS * USED);
    Ok(())
}
