//! What a client measures on one connection.

use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rdma_async::{Access, Connection, Error, ErrorKind, Mtu, Region, RemoteRegion, Result};
use serde::Serialize;

use super::wire::{MEASUREMENT, MEMORY_LEN};
use crate::pattern;
use crate::statistics::Statistics;

/// The requests that a measurement of bandwidth keeps under way.
const DEPTH: usize = 8;

/// How far a trial has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Stage {
    /// Nothing has been sent yet.
    #[default]
    Preparing,
    Connecting,
    SmallPackets,
    /// Packets of so many bytes.
    Packets(usize),
    Load,
}

/// What it has found by then.
#[derive(Debug, Default, Serialize)]
pub(super) struct Figures {
    #[serde(skip)]
    pub(super) stage: Stage,
    pub(super) largest_packet: Option<usize>,
    pub(super) round_trip_usec: Option<f64>,
    pub(super) write_gbit_per_sec: Option<f64>,
    pub(super) read_gbit_per_sec: Option<f64>,
}

impl Figures {
    /// `port_mtu` is the smaller of the two ports', for a device that does not tell the path's.
    pub(super) async fn measure(
        &mut self,
        connection: &Connection,
        memory: RemoteRegion,
        port_mtu: usize,
    ) -> Result<()> {
        self.stage = Stage::SmallPackets;
        self.round_trip_usec = Some(round_trip(connection, memory).await?);

        // A message of up to the path's MTU is one packet.
        let mtu = connection.query().ok().and_then(|path| path.mtu).map_or(port_mtu, Mtu::bytes);
        for len in (8..=mtu.ilog2()).map(|power| 1 << power) {
            self.stage = Stage::Packets(len);
            write_and_read_back(connection, memory, len).await?;
            self.largest_packet = Some(len);
        }

        self.stage = Stage::Load;
        write_and_read_back(connection, memory, MEMORY_LEN).await?;
        // On iWARP a READ's data comes as a WRITE.
        let local = Region::anonymous(connection.resources().domain(), MEMORY_LEN, Access::REMOTE_WRITE)?;
        let write = async || connection.write(&local, memory).await;
        self.write_gbit_per_sec = Some(gigabits_per_second(write).await?);
        let read = async || connection.read_into(&local, memory).await;
        self.read_gbit_per_sec = Some(gigabits_per_second(read).await?);
        Ok(())
    }
}

/// The median of READs of 8 bytes, in microseconds.
async fn round_trip(connection: &Connection, memory: RemoteRegion) -> Result<f64> {
    let mut statistics = Statistics::new(false);
    let mut buffer = connection.pool().zeroed(8)?;
    let mut spent = Duration::ZERO;
    while spent < MEASUREMENT {
        let start = Instant::now();
        buffer = connection.read(buffer, memory).await?;
        let time = start.elapsed();
        statistics.record(time);
        spent += time;
    }
    Ok(statistics.percentiles().expect("there was a round trip")[0] as f64 / 1e3)
}

async fn write_and_read_back(connection: &Connection, memory: RemoteRegion, len: usize) -> Result<()> {
    let mut buffer = connection.pool().zeroed(len)?;
    pattern::fill(&mut buffer, len.ilog2());
    buffer = connection.write(buffer, memory).await?;
    buffer.fill(0);
    let buffer = connection.read(buffer, memory).await?;
    pattern::check(&buffer, len.ilog2()).map_err(|cause| Error::new(ErrorKind::Other, cause))
}

/// `transfer` moves all of the memory.
async fn gigabits_per_second(transfer: impl AsyncFn() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    let repeat = async || {
        let mut count = 0;
        while count == 0 || start.elapsed() < MEASUREMENT {
            transfer().await?;
            count += 1;
        }
        Ok::<usize, Error>(count)
    };
    let count: usize = try_join_all((0..DEPTH).map(|_| repeat())).await?.iter().sum();
    Ok((count * MEMORY_LEN) as f64 * 8e-9 / start.elapsed().as_secs_f64())
}
