//! Moves checked data between two queue pairs on one port.
//!
//! This is the short test of every run. The long one, of `--self-test`, is in `suite`.

use std::time::Duration;

use rdma_async::{Access, Connection, Error, ErrorKind, Options, Resources};
use rdma_core_safe::{Context, Port};

use super::loopback;
use crate::failure::{During, Result};
use crate::pattern;
use crate::watchdog::within;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Two packets at the largest MTU.
const LEN: usize = 8192;

pub(super) fn run(context: &Context, port: &Port) -> Result<()> {
    let resources = Resources::builder().device(context.name()).port(port.number()).open();
    let (near, far) =
        resources.and_then(connected_pair).during(format_args!("self-test of {port}, set-up"))?;
    let step = |name: &str, outcome| During::during(outcome, format_args!("self-test of {port}, {name}"));
    step("SEND", async_io::block_on(within(TIMEOUT, "the message", send(&near, &far))))?;
    step("WRITE and READ", async_io::block_on(within(TIMEOUT, "the data", write_and_read(&near, &far))))
}

fn connected_pair(resources: Resources) -> Result<(Connection, Connection), Error> {
    let options = Options::new().resources(&resources).send_depth(1).receive_depth(1).receive_len(LEN);
    async_io::block_on(loopback::connections(&resources, &options))
}

async fn send(near: &Connection, far: &Connection) -> Result<(), Error> {
    near.send(&sample()).await?;
    check(&far.recv().await?)
}

async fn write_and_read(near: &Connection, far: &Connection) -> Result<(), Error> {
    let exposed =
        far.resources().expose(far.pool().zeroed(LEN)?, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
    near.write(&sample(), exposed.remote()).await?;
    check(&near.read(near.pool().zeroed(LEN)?, exposed.remote()).await?)
}

fn sample() -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    pattern::fill(&mut bytes, 0);
    bytes
}

fn check(bytes: &[u8]) -> Result<(), Error> {
    if bytes == sample() { Ok(()) } else { Err(Error::new(ErrorKind::Other, "the data arrived damaged")) }
}
