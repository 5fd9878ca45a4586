//! Settings from a config file. Errors never quote a line, since it may contain a password.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use kvcache_proto::user_path;
use toml::{Spanned, Value};

use super::{Setting, Sources};
use crate::flags::CONFIG_SIZE_MAX;
use crate::migrate;
use crate::names::{self, key};
use crate::output::shortened;

/// A known key is suggested for an unknown one from this Jaro-Winkler similarity up.
const SIMILARITY_MIN: f64 = 0.8;

pub fn read(written: &Path) -> anyhow::Result<Sources> {
    let path =
        &user_path::expand(written.into()).map_err(|cause| anyhow!("{written:?}: {cause}"))?;
    let text = kvcache_plan::read_text(path, CONFIG_SIZE_MAX)?;
    let location = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{path:?}, line {line}")
    };
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_yaml = extension == "yaml" || extension == "yml";
    let table = match toml::from_str::<BTreeMap<Spanned<String>, Value>>(&text) {
        Ok(table) if !table.is_empty() || !is_yaml => table,
        Ok(_) => return from_lmcache(path, &text),
        Err(_) if is_yaml => return from_lmcache(path, &text),
        Err(error) => {
            let location = location(error.span().map_or(0, |span| span.start));
            let not_toml = anyhow!(
                "{location} is not TOML ({}): write each setting once, as in dram = \"64GiB\"",
                error.message().trim()
            );
            // It may still be YAML: a pipe or a mounted file often has no extension.
            return from_lmcache(path, &text).map_err(|_| not_toml);
        }
    };
    let mut settings: Vec<Setting> = Vec::new();
    for (written, value) in table {
        let location = location(written.span().start);
        let name = name_of(written.get_ref(), &value).context(location.clone())?;
        let origin = format!("{} in {location}", key(&name));
        ensure!(
            settings.iter().all(|other| other.name != name),
            "{origin} is there twice: keep one"
        );
        settings.push(Setting { name, values: values(value).context(origin.clone())?, origin });
    }
    settings.retain(|setting| !setting.values.is_empty());
    Ok(Sources { settings, notes: Vec::new() })
}

fn from_lmcache(path: &Path, text: &str) -> anyhow::Result<Sources> {
    let conversion = migrate::for_daemon(text).with_context(|| format!("{path:?}"))?;
    let settings = conversion.settings.into_iter().map(|(name, value)| Setting {
        name: name.into(),
        values: vec![value.into()],
        origin: format!("{} from {path:?}", key(name)),
    });
    let left_out = conversion.left_out.iter().map(|line| format!("left out {line}"));
    let notes = conversion.notes.into_iter().chain(left_out);
    let notes = notes.map(|note| format!("LMCache's {path:?}: {note}")).collect();
    Ok(Sources { settings: settings.collect(), notes })
}

/// The setting that a key stands for, or an error that suggests the right key.
fn name_of(written: &str, value: &Value) -> anyhow::Result<String> {
    let name = written.trim().to_lowercase().replace('_', "-");
    let shown = format!("{:?}", shortened(written));
    let (known, variable) = (names::all(), names::variable(&name));
    ensure!(!value.is_table(), "{shown} is a table: put every key at the top level, as disk_size");
    ensure!(name != "config", "one file cannot name another: remove {shown}");
    if known.contains(&name) {
        return Ok(name);
    }
    let is_variable = names::ENVIRONMENT_ONLY.iter().any(|(other, _)| *other == variable);
    ensure!(!is_variable, "{shown} is not read from this file: set {variable} instead");
    let known = known.iter().map(String::as_str).filter(|other| *other != "config");
    let similarity = |other: &&str| strsim::jaro_winkler(&name, other);
    let closest = known.clone().max_by(|a, b| similarity(a).total_cmp(&similarity(b)));
    match names::correction(&name, known.clone())
        .or(closest.filter(|other| similarity(other) >= SIMILARITY_MIN))
    {
        Some(meant) => bail!("unknown key {shown}: did you mean {}?", key(meant)),
        None => bail!("unknown key {shown}: use {}", known.map(key).collect::<Vec<_>>().join(", ")),
    }
}

/// An empty string or list sets nothing, since templates write those for unset values.
fn values(value: Value) -> anyhow::Result<Vec<OsString>> {
    let items = if let Value::Array(items) = value { items } else { vec![value] };
    let text = |item| match item {
        Value::String(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
            bail!("it is not UTF-8: save the file as UTF-8")
        }
        Value::String(text) => Ok(text.trim().into()),
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Ok(item.to_string().into()),
        _ => bail!("give a string, a number, or a list of those"),
    };
    let texts = items.into_iter().map(text).collect::<anyhow::Result<Vec<OsString>>>()?;
    Ok(texts.into_iter().filter(|text| !text.is_empty()).collect())
}
