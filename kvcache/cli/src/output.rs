//! Results go to standard output, and the log to standard error.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use plotters::style::RGBColor;
use serde::Serialize;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

pub fn start_log() {
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
    // Reporting a closed standard error, to standard error, would panic.
    let _ = log.log_internal_errors(false).try_init();
}

pub fn progress(task: String, steps: usize) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len}, {eta} left")?;
    let bar = ProgressBar::new(steps as u64).with_style(style).with_message(task);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}

pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| {
        column.set_padding((0, 2));
    });
    table.trim_fmt()
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

/// Prints `report` as JSON, or as `describe` words it.
pub fn print<T: Serialize>(
    report: &T,
    json: bool,
    describe: impl FnOnce(&T) -> String,
) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { describe(report) };
    match writeln!(io::stdout(), "{text}") {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
