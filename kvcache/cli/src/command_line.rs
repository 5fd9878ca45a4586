//! Parses the command line, and reads the settings from the environment and the config file.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::error::ErrorKind;
use clap::{ArgMatches, Parser};

use crate::config::{self, Sources};
use crate::flags::{self, SOCKET_ID};
use crate::{examples, output};

const USAGE_STATUS: u8 = 2;

/// Also starts the log. An error is the exit status, and its message is already printed.
pub fn parse<C: Parser>(args: &[OsString]) -> Result<(C, Sources), u8> {
    let define = || examples::add(flags::expand_paths(C::command()));
    let mut definition = define();
    let mut matches = definition.try_get_matches_from_mut(args).map_err(report)?;
    let mut sources = Sources::default();
    let socket = match matches.subcommand() {
        Some(("serve" | "run", flags)) => sources.gather(flags).map(|()| None),
        _ if lacks_socket(&definition, &matches) => config::socket(),
        _ => Ok(None),
    };
    output::start_log(sources.log_format());
    let socket = socket.map_err(|error| {
        output::fail(&error);
        USAGE_STATUS
    })?;
    sources.notes.iter().for_each(|note| tracing::warn!("{note}"));
    if let Some(socket) = socket {
        // Parse again, with the config file's socket as the default of --socket.
        let definition = flags::map_args(define(), &|arg| {
            if arg.get_id() == SOCKET_ID { arg.default_value(&socket) } else { arg }
        });
        matches = definition.try_get_matches_from(args).map_err(report)?;
    }
    Ok((C::from_arg_matches(&matches).map_err(report)?, sources))
}

/// Whether the chosen subcommand takes `--socket`, and the user left it out.
fn lacks_socket(command: &clap::Command, matches: &ArgMatches) -> bool {
    let inner = matches.subcommand();
    let inner = inner.and_then(|(name, matches)| Some((command.find_subcommand(name)?, matches)));
    let takes_socket = command.get_arguments().any(|arg| arg.get_id() == SOCKET_ID);
    (takes_socket && !matches.contains_id(SOCKET_ID))
        || inner.is_some_and(|(command, matches)| lacks_socket(command, matches))
}

/// Prints clap's message. It quotes any unexpected argument, so a URL's password is hidden first.
fn report(usage: clap::Error) -> u8 {
    let (text, is_help) = (usage.to_string(), usage.kind() == ErrorKind::DisplayHelp);
    let hidden = output::without_credentials(&text);
    let _ =
        if is_help || hidden == text { usage.print() } else { write!(io::stderr(), "{hidden}") };
    usage.exit_code() as u8
}
