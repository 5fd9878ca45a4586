//! Reads the command line, and the settings that stand behind it.

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use kvcache_proto::user_path;

use crate::config::{self, Sources};
use crate::{Command, output};

/// The id of [`crate::Socket`]'s flag.
const SOCKET: &str = "chosen";
const USAGE_STATUS: u8 = 2;

/// Also starts the log. An error has been reported, and is the exit status.
pub fn parse(args: &[OsString]) -> Result<(Command, Sources), u8> {
    let mut definition = Command::command();
    let mut matches = definition.try_get_matches_from_mut(args).map_err(report)?;
    let mut sources = Sources::default();
    let outcome = match matches.subcommand() {
        Some(("serve" | "run", flags)) => sources.gather(flags).map(|()| None),
        _ if lacks_socket(&definition, &matches) => config::socket(),
        _ => Ok(None),
    };
    output::start_log(sources.log_format());
    let socket = outcome.map_err(|error| {
        output::fail(&error);
        USAGE_STATUS
    })?;
    sources.notes.iter().for_each(|note| tracing::warn!("{note}"));
    if let Some(socket) = socket {
        matches =
            with_socket(Command::command(), &socket).try_get_matches_from(args).map_err(report)?;
    }
    Ok((Command::from_arg_matches(&matches).map_err(report)?, sources))
}

/// For every flag that takes a path. A shell leaves the `~` of `--disk=~/cache` as it is.
pub fn path() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(user_path::expand)
}

fn lacks_socket(command: &clap::Command, matches: &ArgMatches) -> bool {
    let inner = matches.subcommand();
    let inner = inner.and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    (command.get_arguments().any(|arg| arg.get_id() == SOCKET) && !matches.contains_id(SOCKET))
        || inner.is_some_and(|(command, matches)| lacks_socket(command, matches))
}

fn with_socket(command: clap::Command, socket: &Path) -> clap::Command {
    let default = socket.as_os_str().to_owned();
    command
        .mut_args(|arg| if arg.get_id() == SOCKET { arg.default_value(&default) } else { arg })
        .mut_subcommands(|inner| with_socket(inner, socket))
}

/// clap repeats a word that it cannot place, which may be a URL that lost its flag.
fn report(usage: clap::Error) -> u8 {
    let (text, is_help) = (usage.to_string(), usage.kind() == ErrorKind::DisplayHelp);
    let hidden = output::without_credentials(&text);
    let _ =
        if is_help || hidden == text { usage.print() } else { write!(io::stderr(), "{hidden}") };
    usage.exit_code() as u8
}
