//! Settings from a file. No error repeats a line, which may hold a password.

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

/// The least Jaro-Winkler similarity at which a key is suggested.
const ALIKE: f64 = 0.8;

pub fn read(written: &Path) -> anyhow::Result<Sources> {
    let path =
        &user_path::expand(written.into()).map_err(|cause| anyhow!("{written:?}: {cause}"))?;
    let text = kvcache_plan::read_text(path, CONFIG_SIZE_MAX)?;
    let place = |offset: usize| {
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{path:?}, line {line}")
    };
    let ending = path.extension().unwrap_or_default().to_ascii_lowercase();
    let table = match toml::from_str::<BTreeMap<Spanned<String>, Value>>(&text) {
        Ok(table) if !table.is_empty() || (ending != "yaml" && ending != "yml") => table,
        Ok(_) => return from_lmcache(path, &text),
        Err(_) if ending == "yaml" || ending == "yml" => return from_lmcache(path, &text),
        Err(error) => {
            let place = place(error.span().map_or(0, |span| span.start));
            let fault = anyhow!(
                "{place} is not TOML ({}): write each setting once, as in dram = \"64GiB\"",
                error.message().trim()
            );
            // A pipe or a mounted file may have no telling name.
            return from_lmcache(path, &text).map_err(|_| fault);
        }
    };
    let mut given: Vec<Setting> = Vec::new();
    for (written, value) in table {
        let place = place(written.span().start);
        let name = name_of(written.get_ref(), &value).context(place.clone())?;
        let origin = format!("{} in {place}", key(&name));
        ensure!(given.iter().all(|other| other.name != name), "{origin} is there twice: keep one");
        given.push(Setting { name, values: values(value).context(origin.clone())?, origin });
    }
    given.retain(|given| !given.values.is_empty());
    Ok(Sources { given, notes: Vec::new() })
}

fn from_lmcache(path: &Path, text: &str) -> anyhow::Result<Sources> {
    let (settings, notes) = migrate::for_daemon(text).with_context(|| format!("{path:?}"))?;
    let given = settings.into_iter().map(|(name, value)| Setting {
        name: name.into(),
        values: vec![value.into()],
        origin: format!("{} from {path:?}", key(name)),
    });
    let notes = notes.iter().map(|note| format!("LMCache's {path:?}: {note}")).collect();
    Ok(Sources { given: given.collect(), notes })
}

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
    let likeness = |other: &&str| strsim::jaro_winkler(&name, other);
    let closest = known.clone().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    match names::correction(&name, known.clone())
        .or(closest.filter(|other| likeness(other) >= ALIKE))
    {
        Some(meant) => bail!("unknown key {shown}: did you mean {}?", key(meant)),
        None => bail!("unknown key {shown}: use {}", known.map(key).collect::<Vec<_>>().join(", ")),
    }
}

/// An empty string or list, as a template leaves, sets nothing.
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
