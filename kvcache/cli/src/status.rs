//! `kvcache status`.

use std::path::Path;

use kvcache_core::ByteSize;
use kvcache_proto::v1::{Client, Eviction, Model, StatusResponse, Tier};

use crate::flags::ClientFlags;
use crate::headline;
use crate::output::{self, printable, table};

pub fn show(options: &ClientFlags) -> anyhow::Result<()> {
    output::print(&fetch(&options.socket.path())?, options.json, describe)
}

pub fn fetch(socket: &Path) -> anyhow::Result<StatusResponse> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(kvcache_client::fetch_status(socket))?)
}

fn describe(status: &StatusResponse) -> String {
    let mut parts = vec![
        format!("kvcache {}, up {} s", status.version, status.uptime_seconds),
        headline::recent(&status.recent.clone().unwrap_or_default()),
        table(
            &["TIER", "CAPACITY", "READY", "USED", "BLOCKS", "HITS", "LOADED"],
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
    parts.extend(status.tiers.iter().filter_map(describe_storage));
    parts.extend(describe_limits(status));
    parts.extend(status.eviction.as_ref().map(describe_eviction));
    if !status.models.is_empty() {
        parts.push(model_table(&status.models));
    }
    if !status.clients.is_empty() {
        parts.push(table(&["CLIENT", "PID"], status.clients.iter().map(client_row)));
    }
    parts.join("\n\n")
}

/// Describes a disk or remote tier. The other tiers have no location, and give `None`.
fn describe_storage((name, tier): (&String, &Tier)) -> Option<String> {
    let Tier { queued_blocks, dropped_blocks, corrupt_blocks, bypassed_blocks, .. } = tier;
    let mut text = format!(
        "The {name} tier: {}\n  Blocks: {queued_blocks} to write, {dropped_blocks} never written, \
         {corrupt_blocks} damaged, {bypassed_blocks} skipped as faster to compute",
        printable(&tier.location)
    );
    if tier.compression_ratio > 0.0 {
        text += &format!("\n  Compression: {:.2}x", tier.compression_ratio);
    }
    if !tier.fault.is_empty() {
        text += &format!("\n  FAULT: {}", printable(&tier.fault));
    }
    (!tier.location.is_empty()).then_some(text)
}

fn describe_limits(status: &StatusResponse) -> Option<String> {
    let pins = (status.pins > 0)
        .then(|| format!("Pins: {}, holding {}", status.pins, ByteSize(status.pinned_bytes)));
    let quota = |(model, &bytes): (&String, _)| {
        format!("Quota of {}: {}", printable(model), ByteSize(bytes))
    };
    let lines: Vec<_> = pins.into_iter().chain(status.quotas.iter().map(quota)).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}

pub fn model_table(models: &[Model]) -> String {
    let header = ["MODEL", "NAMESPACE", "ENGINES", "BYTES/TOKEN", "TOKENS", "CAPACITY", "ON DISK"];
    table(&header, models.iter().map(model_row))
}

fn describe_eviction(eviction: &Eviction) -> String {
    let Eviction { policy, leader, declined_blocks, estimates, .. } = eviction;
    let mut text = format!("Eviction: {policy}");
    if policy != leader {
        text += &format!(" (using {leader} until {policy} gets more hits)");
    }
    if *declined_blocks > 0 {
        text += &format!("; {declined_blocks} block stores declined as unlikely to be reused");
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
    let [blocks, hits] = [tier.blocks, tier.hit_blocks].map(|count| count.to_string());
    vec![name.clone(), capacity, ready, used, blocks, hits, loaded]
}

fn model_row(model: &Model) -> Vec<String> {
    vec![
        printable(&model.name),
        model.namespace.chars().take(12).collect(),
        model.engines.to_string(),
        model.bytes_per_token.to_string(),
        model.cached_tokens.to_string(),
        model.capacity_tokens.to_string(),
        model.disk_tokens.to_string(),
    ]
}

fn client_row(client: &Client) -> Vec<String> {
    let pid = if client.pid == 0 { "-".into() } else { client.pid.to_string() };
    vec![printable(&client.name), pid]
}
