//! Plots each phase's median time as a bar, and each request's time as a dot, as SVG.

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::Report;
use super::script::Phase;
use super::wording;
use crate::output::{COLOURS, shortened};

const PIXELS: (u32, u32) = (860, 500);
/// The share of a phase's width that its bars take.
const BARS_WIDTH: f64 = 0.7;
/// The axis goes this far above the longest time, which leaves room for the labels and the legend.
const HEADROOM: f64 = 1.35;

pub fn draw(report: &Report) -> anyhow::Result<String> {
    let mut svg = String::new();
    draw_into(report, &mut svg)?;
    Ok(svg)
}

fn draw_into(report: &Report, svg: &mut String) -> anyhow::Result<()> {
    let page = SVGBackend::with_string(svg, PIXELS).into_drawing_area();
    page.fill(&WHITE)?;
    let requests = report.servers.iter().flat_map(|server| &server.requests);
    let longest = requests.filter_map(|request| request.first_token_ms).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&page)
        .caption(wording::title(report), ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(50)
        .y_label_area_size(70)
        .build_cartesian_2d(-0.5..2.5, 0.0..HEADROOM * longest)?;
    let phase_at = |x: &f64| Phase::ALL.get(x.round() as usize).map_or("", |own| own.name()).into();
    (chart.configure_mesh().disable_x_mesh().max_light_lines(0).x_labels(3))
        .x_label_formatter(&phase_at)
        .label_style(("sans-serif", 16))
        .x_desc("Bars are medians, and dots are requests")
        .y_desc("milliseconds")
        .draw()?;
    let width = BARS_WIDTH / report.servers.len() as f64;
    let above = TextStyle::from(("sans-serif", 16)).pos(Pos::new(HPos::Center, VPos::Bottom));
    for ((index, server), colour) in report.servers.iter().enumerate().zip(COLOURS) {
        let (mut bars, mut dots, mut labels) = (Vec::new(), Vec::new(), Vec::new());
        for (place, phase) in Phase::ALL.into_iter().enumerate() {
            let left = place as f64 - BARS_WIDTH / 2.0 + index as f64 * width;
            let of_phase = server.requests.iter().filter(|request| request.phase == phase);
            let times: Vec<_> = of_phase.filter_map(|request| request.first_token_ms).collect();
            let x_of =
                |at: usize| left + width * (0.1 + 0.8 * (at as f64 + 0.5) / times.len() as f64);
            dots.extend(
                times
                    .iter()
                    .enumerate()
                    .map(|(at, &time)| Circle::new((x_of(at), time), 3, colour.filled())),
            );
            let summary = server.summary(phase);
            let median = summary.and_then(|own| own.first_token_ms).map(|time| time.median);
            let corners = median.map(|median| [(left, 0.0), (left + width, median)]);
            bars.extend(corners.map(|corners| Rectangle::new(corners, colour.mix(0.35).filled())));
            let text = median.map_or("no data".into(), |median| format!("{median:.1} ms"));
            let failed = summary.map(|own| own.failed).filter(|&failed| failed > 0);
            let lines = [text].into_iter().chain(failed.map(|count| format!("{count} failed")));
            let top = times.iter().copied().fold(0.0, f64::max);
            labels.extend(lines.zip([0.03, 0.1]).map(|(text, lift)| {
                Text::new(text, (left + width / 2.0, top + lift * longest), above.clone())
            }));
        }
        (chart.draw_series(bars)?.label(shortened(&server.url)))
            .legend(move |(x, y)| Rectangle::new([(x, y - 6), (x + 14, y + 6)], colour.filled()));
        chart.draw_series(dots)?;
        chart.draw_series(labels)?;
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperMiddle))
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .draw()?;
    Ok(page.present()?)
}
