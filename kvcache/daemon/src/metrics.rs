//! Each tier's figures, for Prometheus.

use kvcache_proto::v1::{StatusResponse, Tier};

type Field = fn(&Tier) -> u64;

const FAMILIES: [(&str, &str, Field); 6] = [
    ("capacity_bytes", "The size of the pool.", |tier| tier.capacity_bytes),
    ("used_bytes", "The part of the pool that holds blocks.", |tier| tier.used_bytes),
    ("blocks", "Blocks held. In HBM each shard counts.", |tier| tier.blocks),
    ("loaded_bytes_total", "Bytes loaded into engines.", |tier| tier.loaded_bytes),
    ("stored_bytes_total", "Bytes stored, or in HBM promoted.", |tier| tier.stored_bytes),
    ("evicted_blocks_total", "Blocks evicted, or in HBM demoted.", |tier| tier.evicted_blocks),
];

/// No label comes from a client, so none needs escaping.
pub(crate) fn render(status: &StatusResponse) -> String {
    let dram = status.tiers.get("dram").map(|tier| (r#"tier="dram""#.to_owned(), tier));
    let gpus = status.gpus.iter().map(|(uuid, tier)| (format!(r#"tier="hbm",gpu="{uuid}""#), tier));
    let tiers: Vec<_> = dram.into_iter().chain(gpus).collect();
    let mut text = String::new();
    for (name, help, field) in FAMILIES {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP kvcache_tier_{name} {help}\n# TYPE kvcache_tier_{name} {kind}\n");
        for (labels, tier) in &tiers {
            text += &format!("kvcache_tier_{name}{{{labels}}} {}\n", field(tier));
        }
    }
    text
}
