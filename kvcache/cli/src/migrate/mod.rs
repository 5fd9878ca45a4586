//! `kvcache migrate`: converts LMCache's settings to kvcache's.

mod conversion;
mod engine;
mod entries;
mod reasons;
mod server;
mod store;

use std::env;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use kvcache_proto::socket_path;

use self::conversion::{Conversion, Setting};
use self::entries::Entries;
use crate::engine_command::EngineArgs;
use crate::flags::{CONFIG_SIZE_MAX, Socket};
use crate::{names, output};

const FILE_VARIABLE: &str = "LMCACHE_CONFIG_FILE";

#[derive(Debug, Args)]
pub struct Options {
    /// LMCache's YAML file. LMCACHE_* variables override it [default: $LMCACHE_CONFIG_FILE]
    file: Option<PathBuf>,
    /// The number of vLLM workers (one per GPU) that will share the daemon. LMCache's sizes are per
    /// worker, so they are multiplied by this [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024))]
    workers: Option<u32>,
    /// Include the remote store's password or access keys in the printed URL
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    socket: Socket,
    /// An `lmcache server` command line to convert, instead of a file
    #[arg(last = true, value_name = "COMMAND", conflicts_with_all = ["file", "workers"])]
    command: Vec<String>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut conversion = Conversion { keeps_secrets: options.show_secrets, ..Default::default() };
    // A command line that is quoted whole, with no `--` before it, arrives as the file's name.
    let quoted_command = (options.file.as_ref().filter(|file| !file.exists()))
        .and_then(|file| file.to_str())
        .filter(|text| text.contains("lmcache server"));
    match (quoted_command, &options.command[..]) {
        (Some(line), _) => server::convert(&[line.into()], &mut conversion)?,
        (None, []) => engine::convert(read(options)?, options.workers, &mut conversion)?,
        (None, words) => server::convert(words, &mut conversion)?,
    }
    let socket = std::path::absolute(options.socket.path())?;
    socket_path::validate(&socket)?;
    conversion.settings.insert(0, ("socket", socket.to_string_lossy().into()));
    let flag = EngineArgs::parse(&[])?.with_connector(&socket);
    let flag = shlex::try_join(flag.iter().filter_map(|word| word.to_str()))?;
    output::line(&describe(&conversion, &flag))
}

/// Converts an LMCache YAML file that was given to `--config`.
pub fn for_daemon(yaml: &str) -> anyhow::Result<Conversion> {
    let mut conversion = Conversion { keeps_secrets: true, ..Default::default() };
    engine::convert(Entries::from_yaml(yaml)?, None, &mut conversion)?;
    Ok(conversion)
}

fn read(options: &Options) -> anyhow::Result<Entries> {
    let named = env::var_os(FILE_VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    let file = options.file.clone().or(named);
    let mut entries = match &file {
        Some(path) => {
            let text = kvcache_plan::read_text(path, CONFIG_SIZE_MAX)?;
            Entries::from_yaml(&text).with_context(|| format!("{path:?}"))?
        }
        None => Entries::default(),
    };
    entries.add_variables()?;
    entries.take("config_file");
    ensure!(
        file.is_some() || entries.keys().next().is_some(),
        "there is nothing to convert: give LMCache's YAML file, set its LMCACHE_* variables, or \
         add `-- lmcache server FLAGS`"
    );
    Ok(entries)
}

/// Everything except the settings is a TOML comment, so the output is a valid config file.
fn describe(Conversion { settings, notes, left_out, .. }: &Conversion, flag: &str) -> String {
    let setting = |(name, value): &Setting| {
        format!("{} = {}", names::key(name), toml::Value::from(value.as_str()))
    };
    let comment = |title: &str, lines: &[String]| {
        let lines = lines.iter().map(|line| line.replace(char::is_control, " "));
        let lines: String = lines.map(|line| format!("\n#   {line}")).collect();
        (!lines.is_empty()).then(|| format!("# {title}{lines}"))
    };
    let parts = [
        Some(
            "# For `kvcache serve --config FILE`. LMCache's cached data does not carry over."
                .into(),
        ),
        Some(settings.iter().map(setting).collect::<Vec<_>>().join("\n")),
        comment("Notes:", notes),
        comment("No equivalent:", left_out),
        comment("Give vLLM this flag in place of LMCache's, or use `kvcache run`:", &[flag.into()]),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("\n\n")
}
