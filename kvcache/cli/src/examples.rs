//! The examples at the end of `--help`.

use clap::Command;

const OVERVIEW: &str = "
  kvcache run --dram 64GiB -- vllm serve Qwen/Qwen3-8B
  kvcache serve --config /etc/kvcache.toml
  kvcache status
  kvcache migrate lmcache.yaml --workers 8 > kvcache.toml";

/// Each subcommand shows the lines that run it.
const EXAMPLES: &str = r#"
  kvcache serve --dram 64GiB --http 9400
  kvcache serve --dram 64GiB --disk /mnt/nvme/kvcache --disk-size 1TiB
  kvcache serve --dram 64GiB --remote valkey://cache.internal:6379
  kvcache serve --config /etc/kvcache.toml --takeover
  kvcache run --dram 64GiB -- vllm serve Qwen/Qwen3-8B
  kvcache run --config kvcache.toml -- vllm serve Qwen/Qwen3-32B --tensor-parallel-size 2
  kvcache run --dram 64GiB -- sglang serve Qwen/Qwen3-8B --page-size 64
  kvcache status
  kvcache status --socket /run/kvcache/kvcache.sock --json
  kvcache top
  kvcache top --interval 10 --count 6 > a-minute.txt
  kvcache explain
  kvcache explain --request chatcmpl-8a1f2c7d9e0b4c35 --json
  kvcache models --json
  kvcache clear --model Qwen/Qwen3-32B
  kvcache clear --all --remote
  kvcache warm --url http://localhost:8000 --system system.txt --pin 12h
  kvcache warm --url http://localhost:8000 --system system.txt manual.md contract.txt
  kvcache pins
  kvcache unpin 3fa9c1d27b40
  kvcache pin --model Qwen/Qwen3-32B --tokens prompt.json --for 12h
  kvcache prefetch --model Qwen/Qwen3-32B --tokens prompt.json
  kvcache quota --model Qwen/Qwen3-32B --dram 40GiB
  kvcache quota --model Qwen/Qwen3-32B --none
  kvcache resize --dram 96GiB
  kvcache plan --live
  kvcache plan --live --dram 64GiB,256GiB --disk 0,1TiB
  kvcache plan --model Qwen/Qwen3-32B --gpu h100 --tp 2
  kvcache plan --model Qwen/Qwen3-32B --gpu h200 --tp 2 --agents 32 --context 40k
  kvcache plan --model config.json --gpu mi300x --tp 2 --users 32 --context 100k --target-ttft 2s
  kvcache plan --model config.json --gpu h200 --trace trace.jsonl --html plan.html
  kvcache plan replay trace.jsonl --capacity-tokens 1Mi
  kvcache plan replay trace.jsonl --capacity-tokens 4Mi --policy lru --json
  kvcache doctor --dram 256GiB
  kvcache doctor --gpu --json
  kvcache doctor --model Qwen/Qwen3-32B -- --tensor-parallel-size 2
  kvcache run --dram 64GiB -- sglang serve Qwen/Qwen3-8B --page-size 64
  kvcache bench serve --url http://localhost:8000 --plot first-tokens.svg
  kvcache bench serve --url http://before:8000 --url http://after:8000 --workload agent
  kvcache bench serve --url https://llm.internal/v1 --trace trace.jsonl --cache-tokens 400k --json
  kvcache bench bandwidth --page-sizes 32KiB,1MiB --working-set 256MiB
  kvcache bench bandwidth --disk /mnt/nvme --model Qwen/Qwen3-32B --datasheet h100 --html study.html
  kvcache bench bandwidth --gpu --plot bandwidth.svg
  kvcache bench lookup --tokens 32000 --blocks 1000000 --json
  kvcache bench stalls --blocks 1000000
  kvcache bench ranks --engines 2 --ranks 4 --json
  kvcache migrate lmcache.yaml --workers 8 > kvcache.toml
  LMCACHE_MAX_LOCAL_CPU_SIZE=20 kvcache migrate --workers 2
  kvcache migrate -- lmcache server --l1-size-gb 100 --eviction-policy LRU
  kvcache completions bash > ~/.local/share/bash-completion/completions/kvcache
  kvcache completions zsh > "${fpath[1]}/_kvcache"
  kvcache completions fish > ~/.config/fish/completions/kvcache.fish"#;

/// Appends examples to the help of `kvcache` and of all its subcommands.
pub fn add(kvcache: Command) -> Command {
    let kvcache = kvcache.after_help(format!("Examples:{OVERVIEW}"));
    kvcache.mut_subcommands(|command| add_matching(command, "kvcache"))
}

fn add_matching(command: Command, parent: &str) -> Command {
    let name = format!("{parent} {}", command.get_name());
    let lines: Vec<_> =
        EXAMPLES.lines().filter(|line| format!("{line} ").contains(&format!("{name} "))).collect();
    let note = command.get_after_help().map(|note| format!("{note}\n\n")).unwrap_or_default();
    let command = command.after_help(format!("{note}Examples:\n{}", lines.join("\n")));
    command.mut_subcommands(|inner| add_matching(inner, &name))
}
