//! Builds the answer to a status call.

use std::collections::BTreeMap;

use kvcache_core::{HbmUsage, Key, Namespace, SizeEstimate, Usage};
use kvcache_proto::{PROTOCOL_VERSION, v1};

use crate::state::State;

pub(crate) fn report(state: &State) -> v1::StatusResponse {
    let usage = state.cache.lock().usage();
    let describe = |namespace: &Namespace| v1::Model {
        name: namespace.model.clone(),
        namespace: hex::encode(namespace.digest),
        block_tokens: namespace.block_tokens,
        shards: namespace.shard_bytes.len() as u32,
        bytes_per_token: namespace.bytes_per_token(),
        capacity_tokens: namespace.capacity_tokens(state.dram.0),
        cached_tokens: 0,
        engines: 0,
    };

    let mut models = BTreeMap::<Key, v1::Model>::new();
    for held in &usage.namespaces {
        let cached_tokens = held.blocks * u64::from(held.namespace.block_tokens);
        models.insert(
            held.namespace.digest,
            v1::Model { cached_tokens, ..describe(&held.namespace) },
        );
    }
    let mut clients = Vec::new();
    for client in &state.clients {
        clients.push(v1::Client { name: client.name.clone(), pid: client.pid });
        if let Some(namespace) = &client.namespace {
            models.entry(namespace.digest).or_insert_with(|| describe(namespace)).engines += 1;
        }
    }
    clients.sort_by(|a, b| a.name.cmp(&b.name));

    let eviction = Some(eviction(&usage, state.dram.0));
    let hbm = hbm_tier(&usage.gpus);
    let dram = v1::Tier {
        capacity_bytes: state.dram.0,
        ready_bytes: usage.pool_bytes,
        used_bytes: usage.used_bytes,
        blocks: usage.blocks,
        loaded_bytes: usage.counters.loaded_bytes - hbm.loaded_bytes,
        stored_bytes: usage.counters.stored_bytes,
        evicted_blocks: usage.counters.evicted_blocks,
    };
    let hbm = (!usage.gpus.is_empty()).then(|| ("hbm".into(), hbm));
    let gpus =
        state.gpus.iter().zip(usage.gpus).map(|(gpu, own)| (gpu.uuid.clone(), hbm_tier(&[own])));
    v1::StatusResponse {
        version: env!("CARGO_PKG_VERSION").into(),
        protocol_version: PROTOCOL_VERSION,
        uptime_seconds: state.uptime().as_secs(),
        tiers: [("dram".into(), dram)].into_iter().chain(hbm).collect(),
        gpus: gpus.collect(),
        leases: usage.leases,
        loaded_bytes: usage.counters.loaded_bytes,
        stored_bytes: usage.counters.stored_bytes,
        lookups: usage.counters.lookups,
        looked_up_blocks: usage.counters.looked_up_blocks,
        hit_blocks: usage.counters.hit_blocks,
        evicted_blocks: usage.counters.evicted_blocks,
        models: models.into_values().collect(),
        clients,
        eviction,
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
    }
}
