//! What a successful run prints.

use std::fs::File;
use std::io::Read;

use nix::pty::{Winsize, openpty};
use serde_json::Value;

use crate::process::{Process, command, default_gid, free_port, pair};

/// Replaces each number by `#`.
fn shape(line: &str) -> String {
    let word = |word| if str::starts_with(word, |c: char| c.is_ascii_digit()) { "#" } else { word };
    line.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_first_four_lines_are_shaped_like_the_stock_ones() {
    for transport in ["rc", "ud"] {
        let stock = format!("ibv_{transport}_pingpong -e -n 4 -g {}", default_gid().index);
        let (stock, ours) = pair(&stock, &format!("{transport}-pingpong -e -n 4"));
        let [ours, stock] = [ours, stock].map(|end| end.succeeds().lines().map(shape).collect::<Vec<_>>());
        assert_eq!(ours[..4], stock);
        assert_eq!(ours[4..], ["round trip: p50 # usec, p99 # usec, max # usec"]);
    }
}

#[test]
fn json_and_histograms_account_for_every_round_trip() {
    let line = "rc-pingpong -e -n 50 -s 1K --histogram";
    let (server, client) = pair(line, &format!("{line} --json"));
    let report: Value = serde_json::from_str(&client.succeeds()).unwrap();
    let number = |name: &str| report[name].as_f64().expect(name);
    assert_eq!([number("iters"), number("size"), number("bytes")], [50.0, 1024.0, 102_400.0]);
    assert!((number("usec_per_iter") * 50.0 - number("seconds") * 1e6).abs() < 1.0);
    assert!(0.0 < number("p50_usec") && number("p50_usec") <= number("p99_usec"));
    assert!(number("p99_usec").max(number("usec_per_iter")) <= number("max_usec"));
    assert_ne!(report["local"]["qpn"], report["remote"]["qpn"]);
    let counts =
        report["histogram"].as_array().unwrap().iter().map(|bucket| bucket["count"].as_u64().unwrap());
    assert_eq!(counts.sum::<u64>(), 50);

    let text = server.succeeds();
    let rows = text.split_once("count\n").unwrap().1.lines();
    assert_eq!(
        rows.map(|row| row.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()).sum::<u64>(),
        49
    );
}

#[track_caller]
fn expect_progress(line: &str, units: &str) {
    let terminal = openpty(&Winsize { ws_row: 24, ws_col: 100, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let (_server, port) = Process::serve(&format!("{line} -n 4000000000"));
    let mut client = command(&format!("{line} -n 4000000000 -p {port} localhost"));
    let mut client = client.env("TERM", "xterm").stderr(terminal.slave).spawn().unwrap();
    let (progress, failure) =
        (format!("/4000000000 {units}"), format!("{}: ", line.split(' ').next().unwrap()));
    let mut shown = Vec::new();
    let found =
        std::io::BufReader::new(File::from(terminal.master)).bytes().map_while(Result::ok).any(|byte| {
            shown.push(byte);
            shown.ends_with(progress.as_bytes()) || shown.ends_with(failure.as_bytes())
        });
    client.kill().and_then(|()| client.wait()).unwrap();
    assert!(found && shown.ends_with(units.as_bytes()), "{}", shown.escape_ascii());
}

#[test]
fn a_terminal_shows_progress() {
    expect_progress("rc-pingpong -e", "round trips");
    expect_progress("rdma-bandwidth -s 64", "messages");
}

#[test]
fn a_closed_output_is_an_error_and_not_a_panic() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output =
        command(&format!("rc-pingpong -p {} localhost", free_port())).stdout(writer).output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
}

#[test]
fn every_program_honours_rust_log() {
    for program in ["rc-pingpong", "ud-pingpong", "cm-pingpong", "rdma-bandwidth"] {
        // Nothing listens there, so each ends soon after it has opened the device.
        let (host, port) = (default_gid().gid.to_ip(), free_port());
        let line = match program {
            "cm-pingpong" => format!("{program} {host}:{port}"),
            _ => format!("{program} -p {port} --timeout=1 {host}"),
        };
        let output = command(&line).env("RUST_LOG", "debug").output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("opened a device"), "{line}: {output:?}");
    }
}
