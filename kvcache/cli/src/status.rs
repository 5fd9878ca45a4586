//! `kvcache status`.

use std::path::Path;

use clap::Args;
use kvcache_core::ByteSize;
use kvcache_proto::v1::{Client, Eviction, Model, StatusResponse, Tier};

use crate::Socket;
use crate::output::{self, table};

#[derive(Debug, Args)]
pub struct Options {
    #[command(flatten)]
    socket: Socket,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn show(options: &Options) -> anyhow::Result<()> {
    output::print(&fetch(&options.socket.path())?, options.json, describe)
}

pub fn fetch(socket: &Path) -> anyhow::Result<StatusResponse> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(kvcache_client::fetch_status(socket))?)
}

fn describe(status: &StatusResponse) -> String {
    let mut parts = vec![
        format!("kvcache {}, up {} s", status.version, status.uptime_seconds),
        table(
            &["TIER", "CAPACITY", "READY", "USED", "BLOCKS", "LOADED"],
            status.tiers.iter().chain(&status.gpus).map(tier_row),
        ),
        table(
            &["STORED", "LOADED", "LEASES", "LOOKUPS", "BLOCKS HIT", "BLOCKS EVICTED"],
            [vec![
                ByteSize(status.stored_bytes).to_string(),
                ByteSize(status.loaded_bytes).to_string(),
                status.leases.to_string(),
                status.lookups.to_string(),
                format!("{} of {}", status.hit_blocks, status.looked_up_blocks),
                status.evicted_blocks.to_string(),
            ]],
        ),
    ];
    parts.extend(status.eviction.as_ref().map(describe_eviction));
    if !status.models.is_empty() {
        let header = ["MODEL", "NAMESPACE", "ENGINES", "BYTES/TOKEN", "TOKENS", "CAPACITY"];
        parts.push(table(&header, status.models.iter().map(model_row)));
    }
    if !status.clients.is_empty() {
        parts.push(table(&["CLIENT", "PID"], status.clients.iter().map(client_row)));
    }
    parts.join("\n\n")
}

fn describe_eviction(eviction: &Eviction) -> String {
    let Eviction { policy, leader, declined_blocks, estimates, .. } = eviction;
    let mut text = format!("Eviction: {policy}");
    if policy != leader {
        text += &format!(", which follows {leader} until it can do better");
    }
    if *declined_blocks > 0 {
        text += &format!("; it has declined {declined_blocks} offers of a block");
    }
    if !estimates.is_empty() {
        let rows = estimates.iter().map(|estimate| {
            let size = ByteSize(estimate.capacity_bytes).to_string();
            vec![format!("{}x", estimate.scale), size, output::percent(estimate.hit_rate)]
        });
        text += &format!("\n{}", table(&["POOL", "DRAM", "HIT RATE (MODELLED)"], rows));
    }
    text
}

fn tier_row((name, tier): (&String, &Tier)) -> Vec<String> {
    let [capacity, ready, used, loaded] =
        [tier.capacity_bytes, tier.ready_bytes, tier.used_bytes, tier.loaded_bytes]
            .map(|bytes| ByteSize(bytes).to_string());
    vec![name.clone(), capacity, ready, used, tier.blocks.to_string(), loaded]
}

fn model_row(model: &Model) -> Vec<String> {
    vec![
        printable(&model.name),
        model.namespace.chars().take(12).collect(),
        model.engines.to_string(),
        model.bytes_per_token.to_string(),
        model.cached_tokens.to_string(),
        model.capacity_tokens.to_string(),
    ]
}

fn client_row(client: &Client) -> Vec<String> {
    let pid = if client.pid == 0 { "-".into() } else { client.pid.to_string() };
    vec![printable(&client.name), pid]
}

/// Clients choose their names, which must not steer the terminal.
fn printable(name: &str) -> String {
    name.escape_debug().to_string()
}
