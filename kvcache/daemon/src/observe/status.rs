//! Builds the answer to a status call.

use std::collections::BTreeMap;

use kvcache_core::{HbmUsage, Key, Namespace, NamespaceUsage, SizeEstimate, Usage};
use kvcache_proto::{PROTOCOL_REVISION, PROTOCOL_VERSION, v1};

use crate::state::State;

pub(crate) fn report(state: &State) -> v1::StatusResponse {
    let usage = state.cache.lock().usage();
    let dram_bytes = state.dram().0;
    let describe = |namespace: &Namespace| v1::Model {
        name: namespace.model.to_string(),
        namespace: hex::encode(namespace.digest),
        block_tokens: namespace.block_tokens,
        shards: namespace.shard_bytes.len() as u32,
        bytes_per_token: namespace.bytes_per_token(),
        capacity_tokens: namespace.capacity_tokens(dram_bytes),
        quota_bytes: usage.quota_of(namespace),
        ..v1::Model::default()
    };
    let tokens = |stored: &NamespaceUsage| stored.blocks * u64::from(stored.namespace.block_tokens);

    let mut models = BTreeMap::<Key, v1::Model>::new();
    for stored @ NamespaceUsage { namespace, blocks } in &usage.namespaces {
        let (cached_tokens, used_bytes) = (tokens(stored), blocks * namespace.block_footprint());
        models.insert(
            namespace.digest,
            v1::Model { cached_tokens, used_bytes, ..describe(namespace) },
        );
    }
    for stored in state.tiers.iter().flat_map(|tier| tier.backend.usage().namespaces) {
        let model =
            models.entry(stored.namespace.digest).or_insert_with(|| describe(&stored.namespace));
        model.disk_tokens += tokens(&stored);
    }
    let mut clients = Vec::new();
    for client in &state.clients {
        let model = client.namespace.as_ref().map(|own| own.model.to_string()).unwrap_or_default();
        clients.push(v1::Client { name: client.name.clone(), pid: client.pid, model });
        if let Some(namespace) = &client.namespace {
            models.entry(namespace.digest).or_insert_with(|| describe(namespace)).engines += 1;
        }
    }
    clients.sort_by(|a, b| a.name.cmp(&b.name));

    let eviction = Some(eviction(&usage, dram_bytes));
    let hbm = hbm_tier(&usage.gpus);
    let dram = v1::Tier {
        capacity_bytes: dram_bytes,
        ready_bytes: usage.pool_bytes,
        used_bytes: usage.used_bytes,
        blocks: usage.blocks,
        loaded_bytes: usage.counters.loaded_bytes - hbm.loaded_bytes,
        stored_bytes: usage.counters.stored_bytes,
        evicted_blocks: usage.counters.evicted_blocks,
        hit_blocks: usage.counters.hit_blocks,
        ..v1::Tier::default()
    };
    let hbm = (!usage.gpus.is_empty()).then(|| ("hbm".into(), hbm));
    let gpus =
        state.gpus.iter().zip(usage.gpus).map(|(gpu, own)| (gpu.uuid.clone(), hbm_tier(&[own])));
    let lower = state.tiers.iter().map(|tier| (tier.name().into(), tier.report()));
    let tiers: BTreeMap<_, _> =
        [("dram".into(), dram)].into_iter().chain(hbm).chain(lower).collect();
    let stats = state.stats.lock();
    v1::StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        protocol_version: PROTOCOL_VERSION,
        protocol_revision: PROTOCOL_REVISION,
        uptime_seconds: state.uptime().as_secs(),
        hit_blocks: tiers.values().map(|tier| tier.hit_blocks).sum(),
        tiers,
        gpus: gpus.collect(),
        leases: usage.leases,
        loaded_bytes: usage.counters.loaded_bytes,
        stored_bytes: usage.counters.stored_bytes,
        lookups: usage.counters.lookups,
        looked_up_blocks: usage.counters.looked_up_blocks,
        evicted_blocks: usage.counters.evicted_blocks,
        models: models.into_values().collect(),
        clients,
        eviction,
        latencies: stats.latencies.clone(),
        loaded_tokens: stats.loaded_tokens,
        saved_seconds: stats.saved_seconds,
        pins: usage.pins,
        pinned_bytes: usage.pinned_bytes,
        quotas: usage.quotas,
        pid: std::process::id(),
    }
}

fn eviction(usage: &Usage, pool_bytes: u64) -> v1::Eviction {
    let describe = |estimate: &SizeEstimate| v1::SizeEstimate {
        scale: estimate.scale,
        capacity_bytes: (pool_bytes as f64 * estimate.scale) as u64,
        hit_rate: estimate.hit_blocks as f64 / estimate.looked_up_blocks as f64,
    };
    let estimates = usage.estimates.iter().filter(|estimate| estimate.looked_up_blocks > 0);
    v1::Eviction {
        policy: usage.policy.to_string(),
        leader: usage.leader.to_string(),
        declined_blocks: usage.counters.declined_blocks,
        remembered_blocks: usage.remembered_blocks,
        estimates: estimates.map(describe).collect(),
    }
}

fn hbm_tier(gpus: &[HbmUsage]) -> v1::Tier {
    let sum = |field: fn(&HbmUsage) -> u64| gpus.iter().map(field).sum();
    v1::Tier {
        capacity_bytes: sum(|gpu| gpu.pool_bytes),
        ready_bytes: sum(|gpu| gpu.pool_bytes),
        used_bytes: sum(|gpu| gpu.used_bytes),
        blocks: sum(|gpu| gpu.shards),
        loaded_bytes: sum(|gpu| gpu.loaded_bytes),
        stored_bytes: sum(|gpu| gpu.promoted_bytes),
        evicted_blocks: sum(|gpu| gpu.demoted_shards),
        ..v1::Tier::default()
    }
}
