//! `kvcache plan`.

mod options;
mod page;
mod replay;
mod report;
mod values;
mod wording;

use self::options::Command;
pub use self::options::Options;
use self::report::Report;
use self::wording::Part;
use crate::output;

pub fn run(options: &Options) -> anyhow::Result<()> {
    if let Some(Command::Replay(options)) = &options.command {
        return replay::run(options);
    }
    let report = Report::make(options)?;
    // First, so that a page that cannot be written does not cost the results.
    output::print(&report, options.json, describe)?;
    options.html.as_deref().map_or(Ok(()), |path| page::write(&report, path))
}

fn describe(report: &Report) -> String {
    let text = |part| match part {
        Part::Lines(lines) => lines.join("\n"),
        Part::Table { title, header, rows } => {
            format!("{title}:\n{}", output::table(&header, rows))
        }
        Part::Command(command) => format!("    {command}"),
    };
    wording::parts(report).into_iter().map(text).collect::<Vec<_>>().join("\n\n")
}
