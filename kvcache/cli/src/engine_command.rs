//! Adds the connector's settings to a vLLM command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

const FLAG: &str = "--kv-transfer-config";
const CONNECTOR: &str = "KVCacheConnector";
const MULTI_CONNECTOR: &str = "MultiConnector";
const EXTRA: &str = "kv_connector_extra_config";

type Object = Map<String, Value>;

/// vLLM's arguments, split so that kvcache can add to `--kv-transfer-config` and keep the rest.
#[derive(Debug, Default)]
pub struct EngineArgs {
    /// Every argument except `--kv-transfer-config`.
    others: Vec<OsString>,
    /// The user's settings for this connector, without `extra`.
    config: Object,
    /// This connector's `kv_connector_extra_config`.
    extra: Object,
    /// Present if the command has other connectors too.
    multi: Option<MultiConnector>,
}

/// vLLM's wrapper for several connectors, with this connector taken out of its list.
#[derive(Debug)]
struct MultiConnector {
    config: Object,
    extra: Object,
    children: Vec<Value>,
    /// This connector's index in `children`.
    index: usize,
}

impl MultiConnector {
    /// Splits `config` into the other connectors and this connector's settings. A single other
    /// connector is wrapped in a new `MultiConnector`.
    fn split(mut config: Object) -> anyhow::Result<(Self, Object)> {
        if config["kv_connector"] != MULTI_CONNECTOR {
            // vLLM reads the role and the failure policy from the outer config, and copies the
            // outer `engine_id` to each child.
            let mut child = config.clone();
            child.remove("engine_id");
            config.retain(|key, _| key != EXTRA && key != "kv_connector_module_path");
            config.insert("kv_connector".into(), MULTI_CONNECTOR.into());
            let multi = Self { config, extra: Map::new(), children: vec![child.into()], index: 1 };
            return Ok((multi, Map::new()));
        }
        let mut extra = take_extra(&mut config)?;
        let Some(Value::Array(mut children)) = extra.remove("connectors") else {
            bail!("{FLAG} has a {MULTI_CONNECTOR} without a list of \"connectors\"");
        };
        let index = children.iter().position(|child| child["kv_connector"] == CONNECTOR);
        let own = index.and_then(|index| children.remove(index).as_object().cloned());
        let index = index.unwrap_or(children.len());
        Ok((Self { config, extra, children, index }, own.unwrap_or_default()))
    }

    fn with(mut self, own: Object) -> Object {
        self.children.insert(self.index, own.into());
        self.extra.insert("connectors".into(), self.children.into());
        self.config.insert(EXTRA.into(), self.extra.into());
        self.config
    }
}

fn take_extra(config: &mut Object) -> anyhow::Result<Object> {
    match config.remove(EXTRA) {
        None => Ok(Map::new()),
        Some(Value::Object(extra)) => Ok(extra),
        Some(_) => bail!("{EXTRA} is not a JSON object"),
    }
}

impl EngineArgs {
    pub fn parse(args: &[OsString]) -> anyhow::Result<Self> {
        let (mut others, mut config) = (Vec::new(), Map::new());
        let mut args = args.iter();
        while let Some(arg) = args.next() {
            let text = arg.to_str().unwrap_or_default();
            let (name, inline) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
            // vLLM accepts underscores in index of dashes.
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
        let mut multi = None;
        if config.get("kv_connector").is_some_and(|name| *name != CONNECTOR) {
            let (rest, own) = MultiConnector::split(config)?;
            (multi, config) = (Some(rest), own);
        }
        let extra = take_extra(&mut config)?;
        ensure!(extra.get("socket").is_none_or(Value::is_string), "the socket is not a string");
        let parsed = Self { others, config, extra, multi };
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

    /// The backend's name in capitals, or `None` if vLLM is left to choose.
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

    /// Treats every argument as a flag, and pairs it with the text after `=` or the next argument.
    fn flags(&self) -> impl Iterator<Item = (String, &str)> {
        let text = |at: usize| self.others.get(at).and_then(|arg| arg.to_str()).unwrap_or_default();
        (0..self.others.len()).map(move |at| {
            let (name, value) = text(at).split_once('=').unwrap_or((text(at), text(at + 1)));
            (name.replace('_', "-"), value)
        })
    }

    /// Whether the arguments may set the size of vLLM's own KV cache.
    pub fn may_size_own_cache(&self) -> bool {
        // These are prefixes, since vLLM accepts abbreviations. A config file may set either flag.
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
        self.config.insert(EXTRA.into(), self.extra.into());
        let config = match self.multi {
            Some(multi) => multi.with(self.config),
            None => self.config,
        };
        self.others.extend([FLAG.into(), Value::from(config).to_string().into()]);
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
    fn another_connector_is_kept_beside_this_one() {
        let merged = |given: &Value| {
            let args = parse(&[FLAG, &given.to_string()]).unwrap().with_connector(Path::new("/s"));
            serde_json::from_str::<Value>(args[1].to_str().unwrap()).unwrap()
        };
        let mut nixl = json!({"kv_connector": "NixlConnector", "kv_role": "kv_producer"});
        nixl[EXTRA] = json!({"backends": ["UCX"]});
        let mut named = nixl.clone();
        named["engine_id"] = "p".into();
        let mut both = merged(&named);
        let own = merged(&json!({}));
        let expected = json!({
            "kv_connector": MULTI_CONNECTOR,
            "kv_role": "kv_producer",
            "engine_id": "p",
            EXTRA: {"connectors": [nixl, own]},
        });
        assert_eq!(both, expected);
        both[EXTRA]["connectors"].as_array_mut().unwrap().reverse();
        assert_eq!(merged(&both), both);
        both[EXTRA]["connectors"].as_array_mut().unwrap().remove(0);
        assert_eq!(merged(&both), expected);
    }

    #[test]
    fn settings_that_cannot_be_merged_are_named() {
        for (args, cause) in [
            (&[FLAG, r#"{"kv_connector":"MultiConnector"}"#][..], "without a list"),
            (&[FLAG, "{"], "not a JSON object"),
            (&["--kv_offloading_size=4"], "its own connector"),
            (&[FLAG], "not a JSON object"),
            (&["--kv-transfer-config.kv_role", "kv_both"], "one JSON object"),
        ] {
            assert!(parse(args).unwrap_err().to_string().contains(cause), "{args:?}");
        }
    }
}
