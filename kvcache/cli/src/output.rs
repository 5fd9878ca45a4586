//! Results go to standard output, and the log to standard error.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

pub fn start_log() {
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
    // Reporting a closed standard error, to standard error, would panic.
    let _ = log.log_internal_errors(false).try_init();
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
