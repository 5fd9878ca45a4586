//! LMCache's settings as a flat list, whether they came from YAML, variables or flags.

use std::env;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Map, Value};
use yaml_rust2::parser::{Event, Parser};
use yaml_rust2::{ScanError, Yaml, YamlLoader};

use crate::output::shortened;

const PREFIX: &str = "LMCACHE_";
const DEPTH_MAX: usize = 16;
const GIB_MAX: f64 = 1e6;

pub struct Entry {
    /// The name in lower case with underscores, such as `local_cpu` or `extra_config.s3_region`.
    pub key: String,
    /// The name as the user wrote it, for messages.
    pub label: String,
    pub value: String,
}

impl Entry {
    pub fn gib(&self) -> anyhow::Result<f64> {
        let gib = self.value.parse().ok().filter(|gib| (0.0..=GIB_MAX).contains(gib));
        gib.with_context(|| format!("{} must be a number of GiB, such as 5 or 0.5", self.label))
    }

    pub fn is_true(&self) -> bool {
        ["true", "1", "yes", "on"].contains(&&*self.value.to_lowercase())
    }
}

#[derive(Default)]
pub struct Entries(pub Vec<Entry>);

impl Entries {
    pub fn from_yaml(text: &str) -> anyhow::Result<Self> {
        check_shape(text)?;
        let mut documents = YamlLoader::load_from_str(text).map_err(not_yaml)?;
        documents.retain(|document| !document.is_null() && !document.is_badvalue());
        let mut entries = Self::default();
        let map = match &documents[..] {
            [] => return Ok(entries),
            [Yaml::Hash(map)] => map,
            _ => bail!("it is not LMCache's YAML, which is one mapping of `key: value` lines"),
        };
        for (name, value) in map {
            let name = text_of(name);
            match value {
                Yaml::Hash(extra) if key(&name) == "extra_config" => {
                    for (inner, value) in extra {
                        let name = format!("extra_config.{}", text_of(inner));
                        entries.set(&name, &name, &text_of(value));
                    }
                }
                _ => entries.set(&name, &name, &text_of(value)),
            }
        }
        Ok(entries)
    }

    pub fn add_variables(&mut self) -> anyhow::Result<()> {
        let mut variables: Vec<_> = env::vars_os().collect();
        variables.sort();
        for (label, value) in variables {
            let (label, value) = (label.to_string_lossy(), value.to_string_lossy());
            match label.strip_prefix(PREFIX) {
                Some("EXTRA_CONFIG") if !value.trim().is_empty() => {
                    // As in LMCache, this variable replaces all of the file's `extra_config`.
                    self.0.retain(|entry| !entry.key.starts_with("extra_config."));
                    self.add_json("extra_config.", &label, value.trim().trim_matches('\''))?;
                }
                Some(name) => self.set(name, &label, value.trim().trim_matches(['"', '\''])),
                None => {}
            }
        }
        Ok(())
    }

    pub fn add_json(&mut self, prefix: &str, label: &str, json: &str) -> anyhow::Result<()> {
        let Ok(object) = serde_json::from_str::<Map<String, Value>>(json) else {
            bail!("{label} is not a JSON object: check its quotes");
        };
        for (name, value) in object {
            let text = value.as_str().map_or_else(|| value.to_string(), String::from);
            self.set(&format!("{prefix}{name}"), &format!("{name} in {label}"), &text);
        }
        Ok(())
    }

    /// Replaces any earlier value. An empty value, `null` or `none` removes the entry.
    pub fn set(&mut self, name: &str, label: &str, value: &str) {
        let (key, value) = (key(name), value.trim());
        self.take(&key);
        if !["", "null", "none"].contains(&&*value.to_lowercase()) {
            self.0.push(Entry { key, label: shortened(label), value: value.into() });
        }
    }

    pub fn take(&mut self, key: &str) -> Option<Entry> {
        self.0.iter().position(|entry| entry.key == key).map(|index| self.0.remove(index))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|entry| entry.key.as_str())
    }
}

pub fn key(name: &str) -> String {
    name.trim().to_lowercase().replace('-', "_")
}

/// Refuses deep nesting and aliases, with which a file could exhaust the loader's stack or memory.
fn check_shape(text: &str) -> anyhow::Result<()> {
    let (mut parser, mut depth) = (Parser::new_from_str(text), 0);
    loop {
        let (event, marker) = parser.next_token().map_err(not_yaml)?;
        match event {
            Event::StreamEnd => return Ok(()),
            Event::Alias(_) => bail!("line {} has an alias: write its value out", marker.line()),
            Event::MappingStart(..) | Event::SequenceStart(..) => depth += 1,
            Event::MappingEnd | Event::SequenceEnd => depth -= 1,
            _ => {}
        }
        ensure!(depth <= DEPTH_MAX, "line {} is nested over {DEPTH_MAX} deep", marker.line());
    }
}

fn not_yaml(error: ScanError) -> anyhow::Error {
    anyhow!("line {} is not valid YAML: {}", error.marker().line(), shortened(error.info()))
}

fn text_of(value: &Yaml) -> String {
    match value {
        Yaml::String(text) | Yaml::Real(text) => text.clone(),
        Yaml::Integer(number) => number.to_string(),
        Yaml::Boolean(truth) => truth.to_string(),
        Yaml::Array(items) => items.iter().map(text_of).collect::<Vec<_>>().join(","),
        Yaml::Hash(_) => "{}".into(),
        _ => String::new(),
    }
}
