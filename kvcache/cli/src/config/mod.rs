//! Merges the daemon's settings. Flags override `KVCACHE_*` variables, which override the file.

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

/// A setting as the user wrote it, not yet parsed.
pub struct Setting {
    /// The setting's flag, without the leading dashes.
    pub name: String,
    values: Vec<OsString>,
    /// The flag, variable or line of a file that it came from, for messages.
    pub origin: String,
}

/// The settings from all sources. Each comes from the source with the highest precedence.
#[derive(Default)]
pub struct Sources {
    pub settings: Vec<Setting>,
    /// Warnings about an LMCache file: what was assumed, and what could not be converted.
    pub notes: Vec<String>,
}

impl Sources {
    /// Reads and checks every source, starting with the `flags` of `serve` or `run`. After an
    /// error, `self` keeps the settings that were read before it.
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
            let Self { settings, notes } = file::read(Path::new(&path))?;
            self.add(settings);
            self.notes = notes;
        }
        for setting in &self.settings {
            setting.check().with_context(|| setting.origin.clone())?;
            let needs = NEEDS.iter().find(|(name, _)| *name == setting.name);
            if let Some((_, other)) = needs.filter(|(_, other)| self.value(other).is_none()) {
                let (variable, key) = (names::variable(other), names::key(other));
                let flags = definition();
                let flag = flags.get_arguments().find(|flag| flag.get_long() == Some(other));
                let value = flag.and_then(|flag| flag.get_value_names()?.first());
                let value = value.map(|value| format!(" <{value}>")).unwrap_or_default();
                bail!(
                    "{} needs --{other}{value} too (or {variable}, or the key {key})",
                    setting.origin
                );
            }
        }
        Ok(())
    }

    /// Parses the merged settings into `flags`.
    pub fn apply(&self, flags: &mut impl FromArgMatches) -> anyhow::Result<()> {
        let args = self.settings.iter().map(Setting::args).collect::<anyhow::Result<Vec<_>>>()?;
        Ok(flags.update_from_arg_matches(&definition().try_get_matches_from(args.concat())?)?)
    }

    /// Works even after `gather` fails, so that the error is logged in the requested format.
    pub fn log_format(&self) -> LogFormat {
        self.value("log-format").and_then(|text| text.to_str()?.parse().ok()).unwrap_or_default()
    }

    fn value(&self, name: &str) -> Option<&OsString> {
        self.settings.iter().find(|setting| setting.name == name)?.values.first()
    }

    fn add(&mut self, source: impl IntoIterator<Item = Setting>) {
        for setting in source {
            if self.value(&setting.name).is_none() {
                self.settings.push(setting);
            }
        }
    }
}

impl Setting {
    /// The setting as command-line arguments, so that clap parses every source in the same way.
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

    /// Parses this setting alone, so that an error can name its origin instead of a flag.
    fn check(&self) -> anyhow::Result<()> {
        definition().try_get_matches_from(self.args()?).map(drop).map_err(|error| {
            let text = error.source().map_or_else(|| error.to_string(), ToString::to_string);
            anyhow!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "))
        })
    }
}

/// The socket in the file that `KVCACHE_CONFIG` names, unless a variable overrides it.
pub fn socket() -> anyhow::Result<Option<OsString>> {
    let variables = Sources { settings: variables::read(), notes: Vec::new() };
    let (None, Some(path)) = (variables.value("socket"), variables.value("config")) else {
        return Ok(None);
    };
    let file = file::read(Path::new(path)).context("cannot find the socket in KVCACHE_CONFIG")?;
    Ok(file.value("socket").cloned())
}
