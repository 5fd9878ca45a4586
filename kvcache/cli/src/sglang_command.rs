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

    pub fn with_linker(mut self, socket: &Path) -> Vec<OsString> {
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
