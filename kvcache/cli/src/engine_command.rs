//! Adds the connector's settings to a vLLM command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

const FLAG: &str = "--kv-transfer-config";
const CONNECTOR: &str = "KVCacheConnector";

/// vLLM's arguments, with whatever settings they already give for this connector kept.
#[derive(Debug, Default)]
pub struct EngineArgs {
    others: Vec<OsString>,
    config: Map<String, Value>,
    extra: Map<String, Value>,
}

impl EngineArgs {
    pub fn parse(args: &[OsString]) -> anyhow::Result<Self> {
        let (mut others, mut config) = (Vec::new(), Map::new());
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            let text = arg.to_str().unwrap_or_default();
            let (name, inline) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
            // vLLM takes underscores for dashes.
            match name.replace('_', "-").strip_prefix(FLAG) {
                Some("") => {
                    let json = inline.or_else(|| args.next()?.to_str()).unwrap_or_default();
                    config = serde_json::from_str(json)
                        .with_context(|| format!("{FLAG} is not a JSON object"))?;
                }
                Some(rest) if rest.starts_with('.') => {
                    bail!("{name}: give {FLAG} as one JSON object, so that kvcache can add to it")
                }
                _ => others.push(arg.clone()),
            }
        }
        if let Some(other) = config.get("kv_connector").filter(|name| *name != CONNECTOR) {
            bail!("{FLAG} names the connector {other}: remove it to use kvcache");
        }
        let extra = match config.remove("kv_connector_extra_config") {
            None => Map::new(),
            Some(Value::Object(extra)) => extra,
            Some(_) => bail!("kv_connector_extra_config is not a JSON object"),
        };
        ensure!(extra.get("socket").is_none_or(Value::is_string), "the socket is not a string");
        let parsed = Self { others, config, extra };
        ensure!(
            !parsed.has("--kv-offloading-size"),
            "--kv-offloading-size makes vLLM put its own connector in kvcache's place, and then \
             fail to start: remove it, and size the pool with --dram"
        );
        Ok(parsed)
    }

    pub fn socket(&self) -> Option<PathBuf> {
        self.extra.get("socket")?.as_str().map(PathBuf::from)
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags().any(|(name, _)| name == flag)
    }

    /// In capitals. `None` if the choice is left to vLLM.
    pub fn attention_backend(&self) -> Option<String> {
        let named = self.flags().filter_map(|(name, value)| match name.as_str() {
            "--attention-backend" | "--attention-config.backend" | "-ac.backend" => {
                Some(value.into())
            }
            "--attention-config" | "-ac" => {
                Some(serde_json::from_str::<Value>(value).ok()?["backend"].as_str()?.to_owned())
            }
            _ => None,
        });
        named.last().map(|name| name.to_uppercase()).filter(|name| name != "AUTO")
    }

    /// Each argument as a flag's name, with what would be its value.
    fn flags(&self) -> impl Iterator<Item = (String, &str)> {
        let text = |at: usize| self.others.get(at).and_then(|arg| arg.to_str()).unwrap_or_default();
        (0..self.others.len()).map(move |at| {
            let (name, value) = text(at).split_once('=').unwrap_or((text(at), text(at + 1)));
            (name.replace('_', "-"), value)
        })
    }

    pub fn may_size_own_cache(&self) -> bool {
        // Prefixes, since vLLM takes abbreviations. A config file may hold either flag.
        let flags = ["--gpu-mem", "--kv-cache-mem", "--config"];
        self.flags().any(|(name, _)| flags.iter().any(|flag| name.starts_with(flag)))
    }

    pub fn with_connector(mut self, socket: &Path) -> Vec<OsString> {
        let defaults = [
            ("kv_connector", CONNECTOR),
            ("kv_connector_module_path", "kvcache_connector"),
            ("kv_role", "kv_both"),
            ("kv_load_failure_policy", "recompute"),
        ];
        for (key, value) in defaults {
            self.config.entry(key).or_insert(value.into());
        }
        self.extra.insert("socket".into(), socket.to_string_lossy().into());
        self.config.insert("kv_connector_extra_config".into(), self.extra.into());
        self.others.extend([FLAG.into(), Value::from(self.config).to_string().into()]);
        self.others
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(args: &[&str]) -> anyhow::Result<EngineArgs> {
        EngineArgs::parse(&args.iter().map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_users_settings_are_kept_in_every_spelling() {
        let own = r#"{"kv_load_failure_policy":"fail","kv_connector_extra_config":{"a_b":"c=d"}}"#;
        let joined = format!("--kv_transfer_config={own}");
        for args in [&["serve", FLAG, own, "m"][..], &["serve", &joined, "m"]] {
            let args = parse(args).unwrap().with_connector(Path::new("/s"));
            assert_eq!(args[..3], ["serve", "m", FLAG]);
            let config: Value = serde_json::from_str(args[3].to_str().unwrap()).unwrap();
            assert_eq!(config["kv_connector"], CONNECTOR);
            assert_eq!(config["kv_load_failure_policy"], "fail");
            assert_eq!(config["kv_connector_extra_config"], json!({"a_b": "c=d", "socket": "/s"}));
        }
    }

    #[test]
    fn settings_that_cannot_be_merged_are_named() {
        for (args, cause) in [
            (&[FLAG, r#"{"kv_connector":"NixlConnector"}"#][..], "NixlConnector"),
            (&[FLAG, "{"], "not a JSON object"),
            (&["--kv_offloading_size=4"], "its own connector"),
            (&[FLAG], "not a JSON object"),
            (&["--kv-transfer-config.kv_role", "kv_both"], "one JSON object"),
        ] {
            assert!(parse(args).unwrap_err().to_string().contains(cause), "{args:?}");
        }
    }
}
