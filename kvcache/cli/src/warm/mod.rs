//! `kvcache warm`: caches and pins prompts from text files. The daemon sees only their keys.

mod shared_prefix;
mod store;
mod target;
mod text;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use serde::Serialize;

use self::shared_prefix::{SharedPrefix, Text};
use self::store::Warmer;
use crate::admin::{self, pins};
use crate::endpoint::{self, Endpoint};
use crate::flags::ClientFlags;
use crate::output;

const PIN_TIME_MAX: Duration = Duration::from_secs(366 * 24 * 3600);
const NOTHING_STORED: &str = "the daemon did not get the prompt. Check that this server uses this \
                              daemon, and that its log has no kvcache warning. A model that \
                              uses EAGLE or MTP has keys that this command cannot compute";
const PART_STORED: &str = "the daemon did not keep all of the prompt. Grow the pool, raise the \
                           model's quota, or add a disk tier";

#[derive(Debug, Args)]
pub struct Options {
    /// Text files. Each is the start of the first user message of later chats
    #[arg(value_name = "FILE", required_unless_present = "system")]
    files: Vec<PathBuf>,
    /// The vLLM or SGLang server, with or without /v1
    #[arg(long)]
    url: String,
    /// A text file with the system prompt of those chats. It is also warmed on its own
    #[arg(long, value_name = "FILE")]
    system: Option<PathBuf>,
    /// Keep the prompts in DRAM for this long, such as 30m or 12h. 0s ends their pins
    #[arg(long, value_name = "TIME", value_parser = crate::parse_duration)]
    pin: Option<Duration>,
    /// The cache_salt that later requests use
    #[arg(long, value_name = "TEXT")]
    salt: Option<String>,
    /// Send the files' CRLF line ends as they are, instead of as LF
    #[arg(long)]
    keep_crlf: bool,
    #[command(flatten)]
    endpoint: endpoint::Flags,
    #[command(flatten)]
    daemon: ClientFlags,
}

#[derive(Serialize)]
struct Report {
    model: String,
    prompts: Vec<Outcome>,
}

#[derive(Default, Serialize)]
struct Outcome {
    file: String,
    /// The longest hit that later requests can have.
    tokens: Option<usize>,
    cached_tokens: Option<usize>,
    /// The id of the pin that was set or ended.
    pin: Option<String>,
    error: Option<String>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    ensure!(options.pin.is_none_or(|time| time <= PIN_TIME_MAX), "a pin lasts up to a year");
    let read = |path: &PathBuf| text::read(path, options.keep_crlf);
    let system = options.system.as_ref().map(read).transpose()?;
    let texts: Vec<_> = options.files.iter().map(read).collect::<Result<_, _>>()?;
    let (system, models) = (system.as_deref(), admin::models(&options.daemon)?);
    let endpoint = Endpoint::connect(&options.url, &options.endpoint)?;
    ensure!(!endpoint.model.is_adapter, "this command cannot compute the keys of a LoRA adapter");
    target::namespaces_in_use(&models, &endpoint.model)
        .with_context(|| format!("{} does not seem to use this daemon", endpoint.url()))?;

    let documents =
        options.files.iter().zip(texts.iter().map(|text| Text::Document { system, text }));
    let prompts: Vec<_> =
        options.system.iter().zip(system.map(Text::System)).chain(documents).collect();
    let warmer =
        Warmer { endpoint: &endpoint, daemon: &options.daemon, salt: options.salt.as_deref() };
    let bar = output::progress("Warming".into(), prompts.len())?;
    let outcome = |(path, text): (&PathBuf, Text)| {
        let may_be_short = matches!(text, Text::System(_)) && !texts.is_empty();
        warm(&warmer, path, text, options.pin, may_be_short)
    };
    let prompts = bar.wrap_iter(prompts.into_iter()).filter_map(outcome).collect();
    let report = Report { model: endpoint.model.name.clone(), prompts };

    let mut lines: Vec<_> = report.prompts.iter().map(|own| describe(own, options.pin)).collect();
    if options.pin.is_some_and(|time| !time.is_zero())
        && report.prompts.iter().any(|own| own.pin.is_some())
    {
        lines.push(pins::restart_note(&pins::list(&options.daemon)?.not_saved));
    }
    output::print(&report, options.daemon.json, |_| lines.join("\n"))?;
    let failed = report.prompts.iter().filter(|own| own.error.is_some()).count();
    ensure!(failed == 0, "{failed} of {} prompts failed", report.prompts.len());
    Ok(())
}

/// Returns `None` for a text that `may_be_short`, if it does not fill a block.
fn warm(
    warmer: &Warmer,
    path: &Path,
    text: Text,
    pin: Option<Duration>,
    may_be_short: bool,
) -> Option<Outcome> {
    let mut outcome = Outcome { file: path.to_string_lossy().into(), ..Outcome::default() };
    let error = try_to_warm(warmer, text, pin, &mut outcome).err();
    if may_be_short && error.as_ref().is_some_and(|error| error.is::<target::TooShort>()) {
        return None;
    }
    Some(Outcome { error: error.map(|error| format!("{error:#}")), ..outcome })
}

fn try_to_warm(
    warmer: &Warmer,
    text: Text,
    pin: Option<Duration>,
    outcome: &mut Outcome,
) -> anyhow::Result<()> {
    let prefix = SharedPrefix::find(warmer.endpoint, text)?;
    if pin == Some(Duration::ZERO) {
        let target = warmer.target(&prefix)?;
        let key = target.keys.last().map(hex::encode);
        let earlier =
            pins::list(warmer.daemon)?.pins.into_iter().find(|pin| Some(&pin.key) == key.as_ref());
        warmer.pin(&target, Duration::ZERO)?;
        (outcome.tokens, outcome.pin) =
            (Some(target.keys.tokens), earlier.map(|pin| pins::id(&pin.key)));
        return Ok(());
    }
    let (target, mut stored) = warmer.store(&prefix)?;
    (outcome.tokens, outcome.cached_tokens) = (Some(target.keys.tokens), Some(stored));
    if let Some(time) = pin.filter(|_| stored > 0) {
        stored = warmer.pin(&target, time).context("it is not pinned")?;
        outcome.cached_tokens = Some(stored);
        outcome.pin = target.keys.last().map(|key| pins::id(&hex::encode(key)));
    }
    ensure!(stored > 0, NOTHING_STORED);
    ensure!(stored == target.keys.tokens, PART_STORED);
    Ok(())
}

fn describe(outcome: &Outcome, pin: Option<Duration>) -> String {
    let mut facts = Vec::new();
    if let Some((cached, tokens)) = outcome.cached_tokens.zip(outcome.tokens) {
        facts.push(format!("{cached} of {tokens} tokens are cached"));
    }
    match (pin, &outcome.pin) {
        (Some(Duration::ZERO), Some(id)) => facts.push(format!("the pin {id} has ended")),
        (Some(Duration::ZERO), None) if outcome.error.is_none() => {
            facts.push("it was not pinned".into())
        }
        (Some(time), Some(id)) => {
            facts.push(format!("pinned for {} as {id}", humantime::format_duration(time)));
        }
        _ => {}
    }
    facts.extend(outcome.error.iter().map(|error| format!("FAILED: {error}")));
    format!("{}: {}", output::printable(&outcome.file), facts.join(", "))
}
