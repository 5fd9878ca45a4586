//! The daemon's settings: flags, over `KVCACHE_*` variables, over a file.

mod file;
pub mod page;
mod variables;

use std::error::Error;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};

use crate::flags::{NEEDS, definition};
use crate::names;
use crate::output::LogFormat;

/// A setting as one source has it.
pub struct Setting {
    /// Its flag, without the dashes.
    pub name: String,
    values: Vec<OsString>,
    /// Where the user wrote it.
    pub origin: String,
}

/// Each setting from the first source that has it.
#[derive(Default)]
pub struct Sources {
    pub given: Vec<Setting>,
    /// What was assumed about an LMCache file, and what was left out.
    pub notes: Vec<String>,
}

impl Sources {
    /// `flags` are those of `serve` or `run`. After an error, this has what was read before it.
    pub fn gather(&mut self, flags: &ArgMatches) -> anyhow::Result<()> {
        for arg in definition().get_arguments() {
            let (id, name) = (arg.get_id().as_str(), arg.get_long().unwrap_or_default());
            if let Ok(Some(values)) = flags.try_get_raw(id)
                && flags.value_source(id) == Some(ValueSource::CommandLine)
            {
                let values = values.map(OsString::from).collect();
                self.add([Setting { name: name.into(), values, origin: format!("--{name}") }]);
            }
        }
        self.add(variables::read());
        variables::check_spelling()?;
        if let Some(path) = self.value("config").cloned() {
            let Self { given, notes } = file::read(Path::new(&path))?;
            self.add(given);
            self.notes = notes;
        }
        for given in &self.given {
            given.check().with_context(|| given.origin.clone())?;
            let needs = NEEDS.iter().find(|(name, _)| *name == given.name);
            if let Some((_, other)) = needs.filter(|(_, other)| self.value(other).is_none()) {
                let (variable, key) = (names::variable(other), names::key(other));
                let flags = definition();
                let flag = flags.get_arguments().find(|flag| flag.get_long() == Some(other));
                let value = flag.and_then(|flag| flag.get_value_names()?.first());
                let value = value.map(|value| format!(" <{value}>")).unwrap_or_default();
                bail!(
                    "{} needs --{other}{value} too (or {variable}, or the key {key})",
                    given.origin
                );
            }
        }
        Ok(())
    }

    pub fn apply(&self, flags: &mut impl FromArgMatches) -> anyhow::Result<()> {
        let args = self.given.iter().map(Setting::args).collect::<anyhow::Result<Vec<_>>>()?;
        Ok(flags.update_from_arg_matches(&definition().try_get_matches_from(args.concat())?)?)
    }

    /// Known even if another setting is bad, so that its error is in this format.
    pub fn log_format(&self) -> LogFormat {
        self.value("log-format").and_then(|text| text.to_str()?.parse().ok()).unwrap_or_default()
    }

    fn value(&self, name: &str) -> Option<&OsString> {
        self.given.iter().find(|given| given.name == name)?.values.first()
    }

    fn add(&mut self, source: impl IntoIterator<Item = Setting>) {
        for given in source {
            if self.value(&given.name).is_none() {
                self.given.push(given);
            }
        }
    }
}

impl Setting {
    fn args(&self) -> anyhow::Result<Vec<OsString>> {
        let (definition, flag) = (definition(), format!("--{}", self.name));
        let arg = definition.get_arguments().find(|arg| arg.get_long() == Some(&self.name));
        let arg = arg.context("there is no such setting")?;
        let with = |value: &OsString| OsString::from_iter([flag.as_ref(), "=".as_ref(), &**value]);
        let texts = self.values.iter().map(|value| value.to_string_lossy());
        match &self.values[..] {
            _ if arg.get_value_delimiter().is_some() => {
                let list = texts.collect::<Vec<_>>().join(",");
                Ok(list.split(',').map(|item| with(&item.trim().into())).collect())
            }
            [value] if arg.get_action().takes_values() => Ok(vec![with(value)]),
            [value] => match &*value.to_string_lossy().trim().to_lowercase() {
                "true" | "yes" | "on" | "1" => Ok(vec![flag.into()]),
                "false" | "no" | "off" | "0" => Ok(Vec::new()),
                _ => bail!("give true or false"),
            },
            _ => bail!("give one value, not a list"),
        }
    }

    /// By itself, so that an error can name its origin instead of a flag.
    fn check(&self) -> anyhow::Result<()> {
        definition().try_get_matches_from(self.args()?).map(drop).map_err(|error| {
            let text = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
        })
    }
}

/// The socket in the file that `KVCACHE_CONFIG` names, unless a variable overrides it.
pub fn socket() -> anyhow::Result<Option<OsString>> {
    let variables = Sources { given: variables::read(), notes: Vec::new() };
    let (None, Some(path)) = (variables.value("socket"), variables.value("config")) else {
        return Ok(None);
    };
    let file = file::read(Path::new(path)).context("cannot find the socket in KVCACHE_CONFIG")?;
    Ok(file.value("socket").cloned())
}
