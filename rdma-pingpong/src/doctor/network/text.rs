//! The report's table.

use serde_json::Value;

use crate::doctor::text::plain;
use crate::failure::{Result, say};

/// Prints a pair's row, and under it what went wrong.
pub(super) fn pair(pair: &Value, is_first: bool) -> Result<()> {
    if is_first {
        say("local        remote       result   packet  round trip, us  write, Gbit/s  read, Gbit/s")?;
    }
    let name = |end: &str| format!("{}/{}", plain(&pair[end]["device"]).escape_debug(), pair[end]["port"]);
    let figure =
        |key: &str, digits: usize| pair[key].as_f64().map_or("-".into(), |value| format!("{value:.digits$}"));
    say(format_args!(
        "{:12} {:12} {:7} {:>7} {:>15} {:>14} {:>13}",
        name("local"),
        name("remote"),
        plain(&pair["result"]),
        figure("largest_packet", 0),
        figure("round_trip_usec", 1),
        figure("write_gbit_per_sec", 2),
        figure("read_gbit_per_sec", 2),
    ))?;
    if let Some(error) = pair["error"].as_str() {
        say(format_args!("    error: {error}"))?;
    }
    for end in ["local", "remote"] {
        let counters = pair[end]["counters"].as_object().into_iter().flatten();
        let rises = Vec::from_iter(counters.map(|(name, rise)| format!("{} +{rise}", name.escape_debug())));
        if !rises.is_empty() {
            say(format_args!("    {end} counters: {}", rises.join(", ")))?;
        }
    }
    pair["cause"].as_str().map_or(Ok(()), |cause| say(format_args!("    likely cause: {cause}")))
}
