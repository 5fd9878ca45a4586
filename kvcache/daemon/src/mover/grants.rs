//! Gives a load or a store its next lease, from the pool or from the staging area.

use std::sync::Arc;

use kvcache_core::{Cache, ClientId, Error, GpuId, Grant, Namespace, StagedStore};
use kvcache_transfer::Direction;

use super::read;
use crate::state::State;
use crate::state::client::Cursor;

/// The client that asks for a grant, and where its blocks may come from or go.
#[derive(Clone, Copy)]
pub(crate) struct Requester {
    pub client: ClientId,
    /// The GPU whose HBM pool the client has mapped.
    pub gpu: Option<GpuId>,
    /// Whether the job may stream from or to a lower tier. Otherwise one grant ends it.
    pub may_use_tiers: bool,
}

/// A job's next grant, and whether another will follow. Either kind may have no blocks.
pub(crate) enum Step {
    /// The job should ask again after this grant.
    More(Grant),
    Last(Grant),
}

impl Step {
    fn more_if(has_more: bool, grant: Grant) -> Self {
        if has_more { Self::More(grant) } else { Self::Last(grant) }
    }
}

/// Grants the blocks that are ready at the cursor, and moves it past them.
pub(crate) async fn next(
    state: &Arc<State>,
    requester: Requester,
    cursor: &mut Cursor,
) -> Result<Step, Error> {
    let work = |cache: &mut Cache| match cursor.direction {
        Direction::Load => load(state, cache, requester, cursor),
        Direction::Store => store(state, cache, requester, cursor),
    };
    let step = loop {
        let (step, has_more_to_evict) = state.cache.lock().with_eviction_limit(cursor.len(), work);
        let step = step?;
        let (Step::More(grant) | Step::Last(grant)) = &step;
        if grant.lease.is_some() || !has_more_to_evict {
            break step;
        }
        tokio::task::yield_now().await;
    };
    let (Step::More(grant) | Step::Last(grant)) = &step;
    cursor.position += grant.skipped + grant.blocks;
    // A job that waits, and not for a read, may lack the room that unwritten blocks take.
    let is_waiting = matches!(step, Step::More(_)) && grant.skipped + grant.blocks == 0;
    let is_arriving = |key| state.cache.lock().is_in_memory(key);
    if is_waiting && !cursor.remaining().first().is_some_and(is_arriving) {
        state.tiers.hurry_writes();
    }
    Ok(step)
}

/// Leases the leading blocks that are in the pool, or else those that are staged. It also starts to
/// read the blocks after them into the staging area, unless they are being read already.
fn load(
    state: &Arc<State>,
    cache: &mut Cache,
    requester: Requester,
    cursor: &Cursor,
) -> Result<Step, Error> {
    let Requester { client, gpu, may_use_tiers } = requester;
    let (namespace, shard, keys) = (&cursor.namespace, cursor.shard, cursor.remaining());
    let tiers = &state.tiers;
    let mut grant = match cursor.is_sparse {
        true => cache.begin_sparse_load(gpu, client, namespace, shard, keys)?,
        false => cache.begin_load_on(gpu, client, namespace, shard, keys)?,
    };
    if grant.blocks == keys.len() || !may_use_tiers || tiers.is_empty() || !cache.admits(namespace)
    {
        return Ok(Step::Last(grant));
    }
    if grant.blocks == 0 {
        grant = cache.begin_staged_load(client, namespace, shard, keys)?;
    }
    // A load reads ahead by only half of the staging window, which leaves room for a second load.
    let (rest, readable) = (&keys[grant.blocks..], tiers.readable());
    let mut ahead = cache.staging_window_blocks(namespace).div_ceil(2);
    if ahead < rest.len() && tiers.iter().any(|tier| tier.backend.packing().is_some()) {
        // It moves on in large steps, or a pack would be read in many small ranges.
        ahead -= (cursor.position + grant.blocks) % ahead.div_ceil(2);
    }
    let expected = rest.iter().take(ahead).take_while(|key| {
        cache.is_on_host(namespace, key, readable)
            || tiers.iter().any(|tier| readable.contains(tier.id) && tier.may_have(key))
    });
    let expected = &rest[..expected.count()];
    if !tiers.is_paused() {
        let fills = cache.begin_staged_fill(namespace, expected, state.uptime());
        if !fills.is_empty() {
            // The lookup may be long past, or may have been served by the daemon before a takeover.
            let from = cursor.position + grant.blocks;
            tiers.note_chain(namespace, &cursor.keys()[..from + expected.len()], from);
        }
        read::start(state, namespace, fills);
    }
    let waits_for_opening = !rest.is_empty() && tiers.opening().is_some();
    Ok(Step::more_if(!expected.is_empty() || waits_for_opening, grant))
}

/// Leases slots in the pool, or in the staging area if only the lower tiers will keep the blocks.
fn store(
    state: &State,
    cache: &mut Cache,
    requester: Requester,
    cursor: &Cursor,
) -> Result<Step, Error> {
    let (client, is_sparse) = (requester.client, cursor.is_sparse);
    let (namespace, shard, all_keys) = (&cursor.namespace, cursor.shard, cursor.remaining());
    if cache.is_frozen() {
        // A takeover is under way, and the new daemon will serve the job.
        return Ok(Step::more_if(requester.may_use_tiers, Grant::default()));
    }
    let now = state.uptime();
    let store_in_pool = |cache: &mut Cache, keys| match is_sparse {
        true => cache.begin_sparse_store(client, namespace, shard, cursor.parent(), keys, now),
        false => cache.begin_store(client, namespace, shard, cursor.parent(), keys, now),
    };
    let goes_to_tiers = requester.may_use_tiers && !cursor.is_write_back;
    let room = goes_to_tiers.then(|| write_queue_room(state, cache, namespace));
    let Some(room) = room.flatten() else {
        return store_in_pool(cache, all_keys).map(Step::Last);
    };
    let already_stored = if is_sparse { 0 } else { cache.leading_hits(all_keys) };
    let keys = &all_keys[..all_keys.len().min(already_stored + room)];
    let step = |grant: Grant| Step::more_if(grant.skipped + grant.blocks < all_keys.len(), grant);
    let grant = store_in_pool(cache, keys)?;
    if grant.skipped + grant.blocks > 0 || keys.is_empty() {
        return Ok(step(grant));
    }

    // The pool has not taken the next block, so it may have to be staged for the lower tiers.
    let parent = Some(cursor.parent()).filter(|_| !is_sparse);
    let earlier_block = parent.filter(|&parent| *parent != namespace.digest);
    if cache.is_filling(&keys[0]) {
        // The block is being read from a tier. If that fails, this store is needed after all.
        return Ok(Step::More(grant));
    }
    if cache.is_incomplete(&keys[0]) && !is_sparse {
        // Another client is storing the same blocks.
        return Ok(Step::Last(grant));
    }
    if earlier_block.is_some_and(|key| cache.is_incomplete(key)) {
        // Staging could evict the parent before the other ranks have added their shards to it.
        return Ok(Step::More(grant));
    }
    let tiers = state.tiers.readable();
    let may_exist = |key| {
        state.tiers.shared().next().is_some()
            || cache.has_slots(key)
            || cache.is_on_host(namespace, key, tiers)
    };
    if !earlier_block.is_none_or(may_exist) {
        // Without its parent, the block could never be hit.
        return Ok(Step::Last(grant));
    }
    cache
        .begin_staged_store(client, StagedStore { namespace, shard, parent, keys, tiers }, now)
        .map(step)
}

/// How many more blocks may wait to be written, which leaves half of the pool to loads. Returns
/// `None` if no tier is keeping up, so that a store has nothing to wait for.
fn write_queue_room(state: &State, cache: &Cache, namespace: &Namespace) -> Option<usize> {
    let working = state.tiers.iter().filter(|tier| tier.can_write() || tier.is_opening());
    let queues = working.map(|tier| tier.write_queue.lock()).filter(|queue| !queue.is_behind());
    let queued =
        queues.map(|queue| queue.referenced_bytes).max().filter(|_| cache.admits(namespace))?;
    let blocks = (cache.pool_bytes() / 2).saturating_sub(queued) / namespace.block_footprint();
    // One block always fits an empty queue, even if it is larger than half of the pool.
    Some((blocks as usize).max(usize::from(queued == 0)))
}
