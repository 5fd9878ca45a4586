//! The examples at the end of `--help`.

pub const KVCACHE: &str = "\
Examples:
  kvcache run --dram 64GiB -- vllm serve Qwen/Qwen3-8B
  kvcache serve --config /etc/kvcache.toml
  kvcache status
  kvcache migrate lmcache.yaml --workers 8 > kvcache.toml";

pub const SERVE: &str = "\
Each flag can also be set as an environment variable, or as a key in the --config file.
For example, --disk-size overrides KVCACHE_DISK_SIZE, which overrides the key disk_size.

Examples:
  kvcache serve --dram 64GiB --http 9400
  kvcache serve --dram 64GiB --disk /mnt/nvme/kvcache --disk-size 1TiB
  kvcache serve --dram 64GiB --remote valkey://cache.internal:6379
  kvcache serve --config /etc/kvcache.toml --takeover";

pub const RUN: &str = "\
Each flag can also be set as an environment variable, or as a key in the --config file.
See `kvcache serve --help`.

Examples:
  kvcache run --dram 64GiB -- vllm serve Qwen/Qwen3-8B
  kvcache run --config kvcache.toml -- vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2";

pub const STATUS: &str = "\
Examples:
  kvcache status
  kvcache status --socket /run/kvcache/kvcache.sock --json";

pub const TOP: &str = "\
Examples:
  kvcache top
  kvcache top --interval 10 --count 6 > a-minute.txt";

pub const MODELS: &str = "\
Examples:
  kvcache models --json";

pub const CLEAR: &str = "\
Examples:
  kvcache clear --model Qwen/Qwen3-32B
  kvcache clear --all --remote";

pub const PIN: &str = "\
Examples:
  kvcache pin --model Qwen/Qwen3-32B --tokens prompt.json --for 12h";

pub const PREFETCH: &str = "\
Examples:
  kvcache prefetch --model Qwen/Qwen3-32B --tokens prompt.json";

pub const QUOTA: &str = "\
Examples:
  kvcache quota --model Qwen/Qwen3-32B --dram 40GiB
  kvcache quota --model Qwen/Qwen3-32B --none";

pub const RESIZE: &str = "\
Examples:
  kvcache resize --dram 96GiB";

pub const PLAN: &str = "\
Examples:
  kvcache plan --model Qwen/Qwen3-32B --gpu h100 --tp 2
  kvcache plan --model config.json --gpu mi300x --tp 2 --users 32 --context 100k --target-ttft 2s
  kvcache plan --model config.json --gpu h200 --trace trace.jsonl --html plan.html
  kvcache plan replay trace.jsonl --capacity-tokens 1Mi";

pub const REPLAY: &str = "\
Examples:
  kvcache plan replay trace.jsonl --capacity-tokens 1Mi
  kvcache plan replay trace.jsonl --capacity-tokens 4Mi --policy lru --json";

pub const DOCTOR: &str = "\
Examples:
  kvcache doctor --dram 256GiB
  kvcache doctor --gpu --json";

pub const BENCH: &str = "\
Examples:
  kvcache bench bandwidth
  kvcache bench lookup";

pub const BANDWIDTH: &str = "\
Examples:
  kvcache bench bandwidth --page-sizes 32KiB,1MiB --working-set 256MiB
  kvcache bench bandwidth --gpu --plot bandwidth.svg";

pub const LOOKUP: &str = "\
Examples:
  kvcache bench lookup --tokens 32000 --blocks 1000000 --json";

pub const MIGRATE: &str = "\
Examples:
  kvcache migrate lmcache.yaml --workers 8 > kvcache.toml
  LMCACHE_MAX_LOCAL_CPU_SIZE=20 kvcache migrate --workers 2
  kvcache migrate -- lmcache server --l1-size-gb 100 --eviction-policy LRU";

pub const COMPLETIONS: &str = "\
Examples:
  kvcache completions bash > ~/.local/share/bash-completion/completions/kvcache
  kvcache completions zsh > \"${fpath[1]}/_kvcache\"
  kvcache completions fish > ~/.config/fish/completions/kvcache.fish";
