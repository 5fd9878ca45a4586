//! Generates docs/reference/settings.md from the definition of the flags.

use clap::Arg;

use crate::flags::{NEEDS, definition};
use crate::names::{self, key};

const INTRODUCTION: &str = r#"# Settings

<!-- Generated from kvcache/cli/src/flags.rs: cargo run -p kvcache-sidecar -- settings-page > docs/reference/settings.md -->

`kvcache serve` and `kvcache run` take each setting from a flag, an environment variable, or a key in the file
that `--config` names. A flag overrides the variable, and the variable overrides the file. A file looks like this:

```toml
socket = "/run/kvcache/kvcache.sock"
dram = "64GiB"
numa_nodes = [0, 1]
disk = "/mnt/nvme/kvcache"
disk_size = "1TiB"
http = 9400
```

| Flag | Variable | Key | Default | Meaning |
|---|---|---|---|---|"#;

const RULES: &str = "\
## Rules

- A size needs a unit. `64G`, `64Gi` and `64 GiB` are powers of two, and `64GB` is a power of ten.
- Letter case does not matter in keys, units and names such as `lru`. A key may have `-` for `_`.
- Separate a list's items with commas, or use an array in the file. An on/off setting is `true` or `false`.
- An empty variable, string or array sets nothing. A relative path starts at the working directory.
- The daemon refuses to start with an unknown key, or with a variable that looks like a typo. The error
  suggests the right name. Other `KVCACHE_*` variables, such as those that Kubernetes sets, are ignored.
- The file is TOML without tables, of at most 64 KiB. It may instead be [LMCache's YAML](commands.md#from-lmcache).
- `kvcache status` and the other commands that call a daemon read `socket` from the file in `KVCACHE_CONFIG`.
  vLLM does not read the file: give it [the socket](connector.md#adding-it-to-vllm), or use `kvcache run`.
- Other users of a host can read a command line, so keep a URL with a password in the variable or the file.";

pub fn markdown() -> String {
    let definition = definition();
    let rows = definition.get_arguments().filter(|arg| !arg.is_hide_set()).map(row);
    let rows = rows.collect::<Vec<_>>().join("\n");
    let others = names::ENVIRONMENT_ONLY.map(|(name, meaning)| format!("| `{name}` | {meaning} |"));
    format!(
        "{INTRODUCTION}\n{rows}\n\nThese can be set only in the environment:\n\n\
         | Variable | Meaning |\n|---|---|\n{}\n\n{RULES}",
        others.join("\n")
    )
}

fn row(arg: &Arg) -> String {
    let name = arg.get_long().unwrap_or_default();
    let value = arg.get_value_names().and_then(<[_]>::first);
    let value = value.filter(|_| arg.get_action().takes_values());
    let value = value.map(|value| format!(" {value}")).unwrap_or_default();
    let variable = names::variable(name);
    let key = if name == "config" { String::new() } else { format!("`{}`", key(name)) };
    let help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    let (meaning, default) = help.split_once(" [default: ").unwrap_or((&help, ""));
    let default = default.trim_end_matches(']').replace(&format!("${variable}, or "), "");
    // Outside backticks, Markdown would render text between dollar signs as mathematics.
    let default = if default.contains('$') { format!("`{default}`") } else { default };
    let needs = NEEDS.iter().find(|(own, _)| *own == name);
    let needs = needs.map(|(_, other)| format!(". Needs `--{other}`")).unwrap_or_default();
    format!("| `--{name}{value}` | `{variable}` | {key} | {default} | {meaning}{needs} |")
}
