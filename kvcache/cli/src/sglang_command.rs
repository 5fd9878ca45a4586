//! Adds the linker's settings to an SGLang command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Map, Value};

pub const CONFIG_FLAG: &str = "--unified-cache-external-linker-config";
const BACKEND_FLAG: &str = "--unified-cache-external-linker-backend";
const ENABLE_FLAG: &str = "--enable-unified-cache-external-linker";
const LINKER: &str = "KVCacheLinker";
const EXTRA: &str = "linker_extra_config";
/// Each of these gives SGLang another cache, and it does not start with two.
const OTHER_CACHES: [&str; 5] = [
    "--enable-hierarchical-cache",
    "--hicache-storage-backend",
    "--enable-lmcache",
    "--enable-flexkv",
    "--radix-cache-backend",
];

type Object = Map<String, Value>;

/// SGLang's arguments, split so that kvcache can add to the linker's config and keep the rest.
#[derive(Debug, Default)]
pub struct SglangArgs {
    /// Every argument except the linker's three flags.
    others: Vec<OsString>,
    /// The user's config for the linker, without `extra`.
    config: Object,
    extra: Object,
    /// Why SGLang would not start with a linker, if it would not.
    pub obstacle: Option<&'static str>,
}

/// Whether `command` starts SGLang's server. A wrapper such as `numactl` may come first.
pub fn is_sglang(command: &[OsString]) -> bool {
    command.windows(2).any(|pair| {
        let is_cli = Path::new(&pair[0]).ends_with("sglang") && pair[1] == "serve";
        is_cli || (pair[0] == "-m" && pair[1] == "sglang.launch_server")
    })
}

impl SglangArgs {
    pub fn parse(args: &[OsString]) -> anyhow::Result<Self> {
        let mut parsed = Self::default();
        let mut args = args.iter().peekable();
        while let Some(arg) = args.next() {
            let text = arg.to_str().unwrap_or_default();
            let (name, inline) = text.split_once('=').map_or((text, None), |(n, v)| (n, Some(v)));
            let value = inline.or_else(|| args.peek()?.to_str()).unwrap_or_default();
            match name {
                ENABLE_FLAG => continue,
                CONFIG_FLAG => {
                    parsed.config = serde_json::from_str(value)
                        .with_context(|| format!("{CONFIG_FLAG} is not a JSON object"))?;
                }
                BACKEND_FLAG => ensure!(
                    value == "dynamic",
                    "SGLang takes one linker, and {BACKEND_FLAG} names another: remove it"
                ),
                _ => {
                    ensure!(
                        !OTHER_CACHES.contains(&name),
                        "SGLang does not start with both {name} and kvcache: remove that flag, \
                         and size the pool with --dram"
                    );
                    parsed.obstacle = parsed.obstacle.or(obstacle(name, value));
                    parsed.others.push(arg.clone());
                    continue;
                }
            }
            args.next_if(|_| inline.is_none());
        }
        ensure!(
            parsed.config.get("linker").is_none_or(|name| name == LINKER),
            "SGLang takes one linker, and {CONFIG_FLAG} names another: remove it"
        );
        parsed.extra = match parsed.config.remove(EXTRA) {
            None => Map::new(),
            Some(Value::Object(extra)) => extra,
            Some(_) => bail!("{EXTRA} is not a JSON object"),
        };
        let socket = parsed.extra.get("socket");
        ensure!(socket.is_none_or(Value::is_string), "the socket is not a string");
        Ok(parsed)
    }

    pub fn socket(&self) -> Option<PathBuf> {
        self.extra.get("socket")?.as_str().map(PathBuf::from)
    }

    /// Leaves the linker out if there is an `obstacle`.
    pub fn with_linker(mut self, socket: &Path) -> Vec<OsString> {
        if self.obstacle.is_some() {
            return self.others;
        }
        // The linker has deadlines of its own, and SGLang's would drop a long load from a disk.
        let defaults = [
            ("linker", LINKER),
            ("linker_module_path", "kvcache_connector"),
            ("prefetch_policy", "wait_complete"),
        ];
        for (key, value) in defaults {
            self.config.entry(key).or_insert(value.into());
        }
        self.extra.insert("socket".into(), socket.to_string_lossy().into());
        self.config.insert(EXTRA.into(), self.extra.into());
        let config = Value::from(self.config).to_string();
        self.others
            .extend([ENABLE_FLAG, BACKEND_FLAG, "dynamic", CONFIG_FLAG, &config].map(Into::into));
        self.others
    }
}

fn obstacle(flag: &str, value: &str) -> Option<&'static str> {
    match flag {
        "--pp-size" | "--pipeline-parallel-size" if value != "1" => {
            Some("SGLang allows no outside linker under pipeline parallelism")
        }
        "--enable-kv-cache-sharding" => Some("SGLang allows no outside linker with KV sharding"),
        "--disable-radix-cache" => Some("a linker needs SGLang's radix cache, which is disabled"),
        "--enable-mis" => Some("a linker needs SGLang's radix cache, which --enable-mis disables"),
        "--enable-unified-memory" => Some("SGLang allows no linker with --enable-unified-memory"),
        "--enable-prefill-weight-versions" => {
            Some("SGLang allows no linker with --enable-prefill-weight-versions")
        }
        "--enable-dsa-fp4-indexer" => Some("SGLang allows no linker with --enable-dsa-fp4-indexer"),
        // No draft model is cached, and beside a linker SGLang refuses some, such as multi-layer
        // EAGLE, which a model can turn on by itself.
        "--speculative-algorithm" | "--speculative-algo"
            if !value.eq_ignore_ascii_case("NGRAM") =>
        {
            Some("the KV of a draft model is not supported")
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn words(command: &str) -> Vec<OsString> {
        command.split(' ').map(OsString::from).collect()
    }

    fn merged(command: &str) -> Vec<OsString> {
        SglangArgs::parse(&words(command)).unwrap().with_linker(Path::new("/s"))
    }

    #[test]
    fn both_ways_to_start_sglang_are_known() {
        for command in [
            "sglang serve m",
            "numactl -N0 /env/bin/sglang serve m",
            "python3 -u -m sglang.launch_server --model-path m",
        ] {
            assert!(is_sglang(&words(command)), "{command}");
        }
        assert!(!is_sglang(&words("vllm serve sglang")));
    }

    #[test]
    fn the_users_settings_are_kept_in_every_spelling() {
        let own = r#"{"prefetch_policy":"timeout","linker_extra_config":{"weights_id":"a=b"}}"#;
        for separator in [' ', '='] {
            let flags = format!("{BACKEND_FLAG}{separator}dynamic {CONFIG_FLAG}{separator}{own}");
            let args = merged(&format!("serve {ENABLE_FLAG} m {flags} --pp-size 1"));
            let kept =
                format!("serve m --pp-size 1 {ENABLE_FLAG} {BACKEND_FLAG} dynamic {CONFIG_FLAG}");
            assert_eq!(args[..args.len() - 1], words(&kept));
            let config: Value = serde_json::from_str(args[8].to_str().unwrap()).unwrap();
            assert_eq!(config["linker"], LINKER);
            assert_eq!(config["prefetch_policy"], "timeout");
            assert_eq!(config[EXTRA], json!({"weights_id": "a=b", "socket": "/s"}));
        }
    }

    #[test]
    fn an_engine_that_can_have_no_linker_is_left_as_it_is() {
        for command in [
            "serve m --pp-size=2",
            "serve m --disable-radix-cache --port 1",
            "serve m --enable-mis",
            "serve m --enable-unified-memory",
            "serve m --enable-prefill-weight-versions",
            "serve m --enable-dsa-fp4-indexer",
            "serve m --speculative-algorithm EAGLE --enable-multi-layer-eagle",
            "serve m --speculative-algo=NEXTN",
        ] {
            assert_eq!(merged(command), words(command));
        }
        assert!(merged("serve m --speculative-algorithm ngram").contains(&ENABLE_FLAG.into()));
    }

    #[test]
    fn settings_that_cannot_be_merged_are_named() {
        for (command, cause) in [
            (format!("{CONFIG_FLAG} {{"), "not a JSON object"),
            (CONFIG_FLAG.into(), "not a JSON object"),
            (format!(r#"{CONFIG_FLAG} {{"linker":"Other"}}"#), "names another"),
            (format!("{BACKEND_FLAG} mooncake"), "names another"),
            ("--enable-hierarchical-cache".into(), "both --enable-hierarchical-cache and"),
        ] {
            let error = SglangArgs::parse(&words(&command)).unwrap_err();
            assert!(error.to_string().contains(cause), "{command}");
        }
    }
}
