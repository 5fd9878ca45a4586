//! Leases for clients that let blocks pass through the pool. Each grant says whether more follows.

use std::sync::Arc;

use kvcache_core::{Cache, ClientId, Error, GpuId, Grant, Key, Namespace, SparseGrant};

use super::fetch;
use crate::state::State;

/// A call for a lease.
pub(crate) struct Asked<'a> {
    pub client: ClientId,
    pub namespace: Namespace,
    pub shard: usize,
    pub keys: &'a [Key],
    pub is_sparse: bool,
    pub is_tiered: bool,
}

pub(crate) fn begin_load(
    state: &Arc<State>,
    asked: &Asked,
    gpu: Option<GpuId>,
) -> Result<(Grant, bool), Error> {
    let &Asked { client, ref namespace, shard, keys, .. } = asked;
    let (mut cache, tiers) = (state.cache.lock(), &state.tiers);
    let mut grant = match asked.is_sparse {
        true => cache.begin_sparse_load(gpu, client, namespace, shard, keys)?,
        false => cache.begin_load_on(gpu, client, namespace, shard, keys)?,
    };
    if !asked.is_tiered
        || tiers.is_empty()
        || grant.blocks == keys.len()
        || !cache.admits(namespace)
    {
        return Ok((grant, false));
    }
    if grant.blocks == 0 {
        grant = cache.begin_transit_load(client, namespace, shard, keys)?;
    }
    // Half of the window, so that a second load is not shut out.
    let (rest, remote) = (&keys[grant.blocks..], tiers.readable_remote());
    let ahead = rest.iter().take(cache.window_blocks(namespace).div_ceil(2));
    let coming = tiers.with_disk(&[namespace], |on_disk| {
        let may_be_remote = |key| remote.is_some_and(|remote| !remote.has_missed(key));
        ahead
            .take_while(|key| cache.is_at_hand(key) || on_disk(0, key) || may_be_remote(key))
            .count()
    });
    if !tiers.is_paused() {
        let fills = cache.begin_transit_fill(namespace, &rest[..coming], state.uptime());
        fetch::start(state, namespace, fills);
    }
    let is_opening = !rest.is_empty() && tiers.each().any(|tier| tier.is_opening());
    Ok((grant, coming > 0 || is_opening))
}

/// For a chain, `places` is empty.
pub(crate) fn begin_store(
    state: &State,
    asked: &Asked,
    parent: &Key,
) -> Result<(SparseGrant, bool), Error> {
    let &Asked { client, ref namespace, shard, keys, is_sparse, .. } = asked;
    let (mut cache, now) = (state.cache.lock(), state.uptime());
    let room = asked.is_tiered.then(|| room_for_unwritten(state, &cache, namespace)).flatten();
    let held = if is_sparse || room.is_none() { 0 } else { cache.leading_hits(keys) };
    let offered = &keys[..room.map_or(keys.len(), |room| keys.len().min(held + room))];
    let kept = if is_sparse {
        cache.begin_sparse_store(client, namespace, shard, parent, offered, now)?
    } else {
        let grant = cache.begin_store(client, namespace, shard, parent, offered, now)?;
        SparseGrant { grant, places: Vec::new() }
    };
    let reached = kept.grant.skipped + kept.grant.blocks;
    if room.is_none() || reached > 0 || offered.is_empty() {
        return Ok((kept, room.is_some() && reached < keys.len()));
    }

    // The pool will not keep the next block, so it passes through.
    let parent = Some(parent).filter(|&parent| !is_sparse && *parent != namespace.digest);
    if cache.is_filling(&keys[0]) {
        return Ok((kept, true)); // If that read fails, this copy is needed.
    }
    if cache.is_unfinished(&keys[0]) && !is_sparse {
        return Ok((kept, false)); // Another client is storing the same.
    }
    if parent.is_some_and(|parent| cache.is_unfinished(parent)) {
        return Ok((kept, true)); // Making room could evict it before other ranks have added theirs.
    }
    state.tiers.with_disk(&[namespace], |on_disk| {
        let is_below = |key: &Key| on_disk(0, key);
        let is_known = |key| state.tiers.remote.is_some() || cache.knows(key) || is_below(key);
        if !parent.is_none_or(is_known) {
            return Ok((kept, false));
        }
        let head = Some(&namespace.digest).filter(|_| !is_sparse);
        let run = (parent.or(head), offered);
        let grant = cache.begin_transit_store(client, (namespace, shard), run, is_below, now)?;
        let reached = grant.skipped + grant.blocks;
        let places = (grant.skipped as u32..reached as u32).filter(|_| is_sparse).collect();
        Ok((SparseGrant { grant, places }, reached < keys.len()))
    })
}

/// How many more blocks may wait to be written, which leaves half of the pool to loads. `None` if
/// no tier is keeping up, so that a store has nothing to wait for.
fn room_for_unwritten(state: &State, cache: &Cache, namespace: &Namespace) -> Option<usize> {
    let keeping_up = state.tiers.each().filter(|tier| tier.can_write() || tier.is_opening());
    let queues = keeping_up.map(|tier| tier.queue.lock()).filter(|queue| !queue.is_behind());
    let held = queues.map(|queue| queue.held_bytes).max().filter(|_| cache.admits(namespace))?;
    let blocks = (cache.pool_bytes() / 2).saturating_sub(held) / namespace.block_footprint();
    Some((blocks as usize).max(usize::from(held == 0)))
}
