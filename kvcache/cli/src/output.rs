//! Results go to standard output, and the log to standard error.

use std::io::{self, Write};
use std::str::FromStr;
use std::sync::OnceLock;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use plotters::style::RGBColor;
use serde::Serialize;
use tracing::{Dispatch, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
pub const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
];

const NAME_CHARACTERS_MAX: usize = 80;

static LOG_FORMAT: OnceLock<LogFormat> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match &*name.trim().to_lowercase() {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("use text or json"),
        }
    }
}

pub fn start_log(format: LogFormat) {
    let _ = LOG_FORMAT.set(format);
    let _ = tracing::dispatcher::set_global_default(log_to(io::stderr));
}

pub fn logs_json() -> bool {
    LOG_FORMAT.get() == Some(&LogFormat::Json)
}

pub fn log_to(writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) -> Dispatch {
    // If standard error is closed, the subscriber's report of that failure would panic.
    let log = tracing_subscriber::fmt().with_writer(writer).log_internal_errors(false);
    let log = log.with_target(false);
    // The S3 client logs every retry, and a busy bucket causes thousands of them.
    let levels = Targets::new().with_default(Level::INFO).with_target("object_store", Level::WARN);
    if logs_json() {
        log.json().flatten_event(true).finish().with(levels).into()
    } else {
        log.finish().with(levels).into()
    }
}

/// Reports the error that ends the command.
pub fn fail(error: &anyhow::Error) {
    let message = without_credentials(&format!("{error:#}"));
    if logs_json() {
        tracing::error!("{message}");
    } else {
        let _ = writeln!(io::stderr(), "kvcache: {message}");
    }
}

/// Hides the user name and password of any URL in `text`.
pub fn without_credentials(text: &str) -> String {
    let hide = |line: &str| {
        let (scheme, rest) = line.split_once("://")?;
        Some(format!("{scheme}://***@{}", rest.rsplit_once('@')?.1))
    };
    text.split_inclusive('\n').map(|line| hide(line).unwrap_or_else(|| line.into())).collect()
}

/// Makes a name from a user's file safe to quote: short, on one line, and with no password.
pub fn shortened(name: &str) -> String {
    let name = without_credentials(name).replace(char::is_control, " ");
    name.chars().take(NAME_CHARACTERS_MAX).collect()
}

/// Escapes control characters, so that a name which a client chose cannot control the terminal.
pub fn printable(name: &str) -> String {
    name.escape_debug().to_string()
}

/// Formats a size for a flag, in the largest unit that divides it exactly.
pub fn exact_size(bytes: u64) -> String {
    let units = [("TiB", 1 << 40), ("GiB", 1 << 30), ("GB", 1_000_000_000), ("MiB", 1 << 20)];
    let (unit, size) =
        units.into_iter().find(|(_, size)| bytes.is_multiple_of(*size)).unwrap_or(("B", 1));
    format!("{}{unit}", bytes / size)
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

/// Prints `report` as JSON, or as the text that `describe` returns.
pub fn print<T: Serialize>(
    report: &T,
    json: bool,
    describe: impl FnOnce(&T) -> String,
) -> anyhow::Result<()> {
    line(&if json { serde_json::to_string_pretty(report)? } else { describe(report) })
}

pub fn line(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        // It is no error if the reader, such as `head`, stops early.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => Ok(result?),
    }
}
