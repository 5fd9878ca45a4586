//! Builds the answer to a status call.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use kvcache_core::{HbmUsage, Key, ModelLabel, Namespace, NamespaceUsage, SizeEstimate, Usage};
use kvcache_proto::{PROTOCOL_REVISION, PROTOCOL_VERSION, v1};

use super::causes;
use crate::state::State;
use crate::state::requests::Reported;

pub(crate) fn report(state: &State) -> v1::StatusResponse {
    let usage = state.cache.lock().usage();
    let dram_bytes = state.dram().0;
    let notes = state.notes.lock();
    let describe = |namespace: &Namespace| v1::Model {
        name: notes.relabelled(namespace.clone()).model.to_string(),
        prefill_tokens_per_second: Some(notes.prefill_rate(&namespace.digest))
            .filter(|&rate| rate > 0.0),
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
    let recent: Vec<_> = stats.requests.recent(state.uptime()).collect();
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
        models: by_use(models, &recent),
        clients,
        eviction,
        latencies: stats.latencies.clone(),
        loaded_tokens: stats.loaded_tokens,
        saved_seconds: stats.saved_seconds,
        pins: usage.pins,
        pinned_bytes: usage.pinned_bytes,
        quotas: usage.quotas,
        pid: std::process::id(),
        recent: Some(recent.iter().map(|own| &own.outcome).collect()),
        causes: causes::of(recent.iter().map(|own| &own.outcome)),
        total: Some(stats.requests.total.clone()),
        unestimated_tokens: stats.unestimated_tokens,
        started_at: state.started_at.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        took_over: stats.took_over,
    }
}

/// Sorts by recent prompt tokens, then by engines, and then by size. A model's rows stay together.
fn by_use(models: BTreeMap<Key, v1::Model>, recent: &[&Reported]) -> Vec<v1::Model> {
    let mut tokens = BTreeMap::<Key, u64>::new();
    for reported in recent {
        *tokens.entry(reported.namespace).or_default() += reported.outcome.prompt_tokens();
    }
    let own_use = |digest: &Key, own: &v1::Model| {
        (tokens.get(digest).copied().unwrap_or(0), own.engines, own.used_bytes, own.disk_tokens)
    };
    let name = |model: &v1::Model| ModelLabel::from(model.name.as_str()).name;
    let mut busiest = BTreeMap::new();
    for (digest, model) in &models {
        let most = busiest.entry(name(model)).or_default();
        *most = own_use(digest, model).max(*most);
    }
    let mut models = Vec::from_iter(models);
    models.sort_by_cached_key(|(digest, model)| {
        (Reverse(busiest.get(&name(model)).copied()), name(model), Reverse(own_use(digest, model)))
    });
    models.into_iter().map(|(_, model)| model).collect()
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
