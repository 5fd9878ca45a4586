//! `kvcache completions`.

use clap::{Args, Command};
use clap_complete::Shell;

use crate::output;

#[derive(Debug, Args)]
pub struct Options {
    /// The shell to print a script for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn print(options: &Options, mut command: Command) -> anyhow::Result<()> {
    // The script is buffered, since the generator panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "kvcache", &mut script);
    output::line(String::from_utf8_lossy(&script).trim_end())
}
