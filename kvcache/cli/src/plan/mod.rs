//! `kvcache plan`.

mod options;
mod page;
mod replay;
mod report;
pub mod values;
mod wording;

use self::options::Command;
pub use self::options::Options;
use self::report::Report;
use self::wording::Section;
use crate::output;

pub fn run(options: &Options) -> anyhow::Result<()> {
    if let Some(Command::Replay(options)) = &options.command {
        return replay::run(options);
    }
    let report = Report::make(options)?;
    // The results are printed first, so that they are not lost if the page cannot be written.
    output::print(&report, options.json, describe)?;
    options.html.as_deref().map_or(Ok(()), |path| page::write(&report, path))
}

fn describe(report: &Report) -> String {
    let text = |section| match section {
        Section::Lines(lines) => lines.join("\n"),
        Section::Table { title, header, rows } => {
            format!("{title}:\n{}", output::table(&header, rows))
        }
        Section::Command(command) => format!("    {command}"),
    };
    wording::sections(report).into_iter().map(text).collect::<Vec<_>>().join("\n\n")
}
