//! Plots bandwidth against page size, as SVG.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Context;
use kvcache_core::ByteSize;
use plotters::prelude::*;

use crate::output::COLOURS;

const COLUMNS: usize = 3;
const PANEL_PIXELS: (u32, u32) = (480, 360);
const TITLE_PIXELS: u32 = 40;
const CEILING: &str = "ceiling";

/// GB/s by panel, line and page size.
#[derive(Default)]
pub struct Plot(BTreeMap<String, BTreeMap<String, BTreeMap<u64, f64>>>);

impl Plot {
    pub fn add(&mut self, panel: &str, line: &str, page_bytes: u64, gbps: f64, ceiling_gbps: f64) {
        let lines = self.0.entry(panel.into()).or_default();
        lines.entry(line.into()).or_default().insert(page_bytes, gbps);
        lines.entry(CEILING.into()).or_default().entry(page_bytes).or_insert(ceiling_gbps);
    }

    pub fn write(&self, title: &str, path: &Path) -> anyhow::Result<()> {
        let mut svg = String::new();
        self.draw(title, &mut svg)?;
        std::fs::write(path, svg).with_context(|| format!("cannot write {path:?}"))
    }

    fn draw(&self, title: &str, svg: &mut String) -> anyhow::Result<()> {
        let (rows, columns) = (self.0.len().div_ceil(COLUMNS), self.0.len().min(COLUMNS));
        let size = (PANEL_PIXELS.0 * columns as u32, PANEL_PIXELS.1 * rows as u32 + TITLE_PIXELS);
        let page = SVGBackend::with_string(svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let areas = page.titled(title, ("sans-serif", 18))?.split_evenly((rows, columns));
        for ((name, lines), area) in self.0.iter().zip(&areas) {
            let points = || lines.values().flatten();
            let sizes = || points().map(|(bytes, _)| bytes.ilog2());
            let (least, most) = (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
            let top = points().map(|(_, &gbps)| gbps).fold(0.0, f64::max);
            let mut chart = (ChartBuilder::on(area).caption(name, ("sans-serif", 16)).margin(12))
                .x_label_area_size(40)
                .y_label_area_size(60)
                .build_cartesian_2d(
                    f64::from(least) - 0.5..f64::from(most) + 1.0,
                    0.0..1.1 * top,
                )?;
            (chart.configure_mesh().max_light_lines(0).x_labels(7).x_desc("page").y_desc("GB/s"))
                .x_label_formatter(&|power| ByteSize(power.exp2() as u64).to_string())
                .draw()?;
            let mut colours = COLOURS.into_iter().cycle();
            for (line, points) in lines {
                let colour = if line == CEILING { BLACK } else { colours.next().unwrap_or(BLACK) };
                let points = points.iter().map(|(&bytes, &gbps)| ((bytes as f64).log2(), gbps));
                let style = colour.filled().stroke_width(2);
                (chart.draw_series(LineSeries::new(points, style).point_size(3))?.label(line))
                    .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
            }
            (chart.configure_series_labels().position(SeriesLabelPosition::LowerRight))
                .background_style(WHITE.mix(0.8))
                .draw()?;
        }
        Ok(page.present()?)
    }
}
