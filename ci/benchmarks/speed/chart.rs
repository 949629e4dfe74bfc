//! The chart of throughput against message size, for `docs/performance.md`.

use std::collections::HashMap;
use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use crate::harness::Figure;

const SIZES_IN_KIB: [u32; 5] = [4, 16, 64, 256, 1024];

/// Each line's label, the name of its figure for a size in KiB, and its colour.
type Line = (&'static str, fn(u32) -> String, RGBColor);

const LINES: [Line; 5] = [
    ("C, WRITEs", |size| format!("managed/large/{}/c", size << 10), RGBColor(0, 0, 0)),
    ("our managed messages", |size| format!("managed/large/{}/ours", size << 10), RGBColor(0, 114, 178)),
    ("our byte stream", |size| format!("managed/tokio/{size}k/ours"), RGBColor(86, 180, 233)),
    ("rdma-io, a stream", |size| format!("managed/tokio/{size}k/rdma-io"), RGBColor(213, 94, 0)),
    ("ruapc, whole calls", |size| format!("managed/tokio/{size}k/ruapc"), RGBColor(204, 121, 167)),
];

/// All the figures must have been measured, in instructions.
pub fn draw(figures: &HashMap<String, Figure>, path: &Path) -> Result<(), Box<dyn Error>> {
    let points = |name: fn(u32) -> String| {
        let rate = |size: u32| 1000.0 * f64::from(size << 10) / figures[&name(size)].cost;
        Vec::from_iter(SIZES_IN_KIB.into_iter().map(rate).enumerate())
    };
    let highest = LINES.iter().flat_map(|line| points(line.1)).map(|point| point.1).fold(0.0, f64::max);

    let area = SVGBackend::new(path, (720, 400)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("Throughput on Soft-RoCE, in an emulated guest", ("sans-serif", 20))
        .margin(16)
        .margin_right(40)
        .x_label_area_size(44)
        .y_label_area_size(56)
        .build_cartesian_2d(0..SIZES_IN_KIB.len() - 1, 0.0..1.1 * highest)?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("message size")
        .x_label_formatter(&|&index| format!("{} KiB", SIZES_IN_KIB[index]))
        .y_desc("bytes for 1,000 instructions")
        .y_label_formatter(&|rate| format!("{rate:.0}"))
        .label_style(("sans-serif", 15))
        .draw()?;
    for (label, name, colour) in LINES {
        let style = colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(points(name), style).point_size(3))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .border_style(BLACK)
        .draw()?;
    Ok(area.present()?)
}
