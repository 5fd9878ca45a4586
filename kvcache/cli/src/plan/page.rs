//! The report as one HTML file that needs nothing from the internet.

use std::path::Path;

use anyhow::Context;
use kvcache_plan::{Point, Prediction};
use plotters::prelude::*;

use super::report::Report;
use super::wording::{self, Section};
use crate::output::COLOURS;

const PIXELS: (u32, u32) = (560, 380);
const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:72rem;margin:2rem auto;\
    padding:0 1rem}td,th{padding:.15rem .6rem;text-align:right;white-space:nowrap}\
    table{border-collapse:collapse;display:block;overflow-x:auto}tr:nth-child(even){background:#f2f2f2}\
    pre{background:#f2f2f2;padding:.8rem;white-space:pre-wrap}svg{max-width:100%;height:auto}";

struct Chart {
    title: &'static str,
    value: fn(&Prediction) -> f64,
    /// A time gets a logarithmic axis.
    is_time: bool,
}

const CHARTS: [Chart; 4] = [
    Chart { title: "Mean time to first token", value: |p| p.ttft_seconds.mean, is_time: true },
    Chart { title: "p95 time to first token", value: |p| p.ttft_seconds.p95, is_time: true },
    Chart { title: "Prompt tokens hit, %", value: |p| p.hit_rate.total * 100.0, is_time: false },
    Chart { title: "Output tokens/s", value: |p| p.output_tokens_per_second, is_time: false },
];

pub fn write(report: &Report, path: &Path) -> anyhow::Result<()> {
    let mut body: String = wording::sections(report).iter().map(html).collect();
    if let Some(forecast) = &report.forecast {
        body += "<h2>Curves</h2>";
        for chart in CHARTS {
            body += &draw(&forecast.points, chart)?;
        }
    }
    let page = format!(
        "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width\"><title>kvcache plan</title>\
         <style>{STYLE}</style><h1>kvcache plan</h1>\n{body}</html>\n"
    );
    std::fs::write(path, page).with_context(|| format!("cannot write {path:?}"))
}

fn element(tag: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{tag}>{text}</{tag}>")
}

fn html(section: &Section) -> String {
    match section {
        Section::Lines(lines) => lines.iter().map(|line| element("p", line) + "\n").collect(),
        Section::Command(command) => element("pre", command),
        Section::Table { title, header, rows } => {
            let header: String = header.iter().map(|name| element("th", name)).collect();
            let row = |row: &Vec<String>| {
                let cells: String = row.iter().map(|cell| element("td", cell)).collect();
                format!("<tr>{cells}</tr>\n")
            };
            let rows: String = rows.iter().map(row).collect();
            format!("{}<table><tr>{header}</tr>\n{rows}</table>\n", element("h2", title))
        }
    }
}

/// Plots a value against the DRAM size, with one line for each combination of the other sizes.
fn draw(points: &[Point], Chart { title, value, is_time }: Chart) -> anyhow::Result<String> {
    let mut sizes: Vec<_> = points.iter().map(|point| point.setting.dram_bytes).collect();
    sizes.sort_unstable();
    sizes.dedup();
    let height = |point: &Point| {
        if is_time { value(&point.prediction).log10() } else { value(&point.prediction) }
    };
    let mut lines = Vec::<(String, Vec<(usize, f64)>)>::new();
    for point in points {
        let at = (sizes.partition_point(|&size| size < point.setting.dram_bytes), height(point));
        let name = label(point);
        match lines.iter_mut().find(|(own, _)| *own == name) {
            Some((_, line)) => line.push(at),
            None => lines.push((name, vec![at])),
        }
    }
    let top = points.iter().map(height).fold(f64::MIN, f64::max);
    let bottom = points.iter().map(height).fold(f64::MAX, f64::min);
    let heights = if is_time { bottom - 0.1..top + 0.1 } else { 0.0..1.05 * top.max(1.0) };

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, PIXELS).into_drawing_area();
    let mut chart = ChartBuilder::on(&area)
        .caption(format!("{title} (modelled)"), ("sans-serif", 18))
        .margin(24)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(0..(sizes.len() - 1).max(1), heights)?;
    (chart
        .configure_mesh()
        .x_max_light_lines(1)
        .y_max_light_lines(0)
        .label_style(("sans-serif", 14))
        .x_desc("DRAM"))
    .x_labels(sizes.len().min(8))
    .x_label_formatter(&|&index| match sizes.get(index) {
        Some(0) => "none".into(),
        size => size.copied().map(wording::size).unwrap_or_default(),
    })
    .y_label_formatter(&|&y| {
        if is_time { wording::time(10f64.powf(y)) } else { format!("{y:.0}") }
    })
    .draw()?;
    for ((name, line), colour) in lines.into_iter().zip(COLOURS.into_iter().cycle()) {
        let style = colour.filled().stroke_width(2);
        (chart.draw_series(LineSeries::new(line, style).point_size(3))?.label(name))
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
    }
    let corner =
        if is_time { SeriesLabelPosition::UpperRight } else { SeriesLabelPosition::LowerRight };
    (chart.configure_series_labels().position(corner).label_font(("sans-serif", 14)))
        .background_style(WHITE.mix(0.8))
        .draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}

fn label(Point { setting, .. }: &Point) -> String {
    let pools = [("HBM", setting.hbm_bytes), ("disk", setting.disk_bytes)];
    let pools = pools.into_iter().filter(|&(_, bytes)| bytes > 0);
    let pools: String =
        pools.map(|(tier, bytes)| format!(", {tier} {}", wording::size(bytes))).collect();
    wording::engine(setting.engine) + &pools
}
