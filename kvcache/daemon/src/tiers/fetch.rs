//! Reads blocks from the lower tiers into room that the core has set aside.

use std::collections::VecDeque;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use kvcache_core::{Fill, Key, Namespace};
use kvcache_storage::{Block, Outcome};

use super::{Busy, Lower};
use crate::journal;
use crate::state::State;

/// Blocks become hits in groups, so that a load that follows makes few calls.
const GROUP_BYTES: u64 = 8 << 20;
const GROUP_TIME: Duration = Duration::from_millis(20);

/// It goes on by itself, and ends at the first block that cannot be read.
pub(super) fn start(state: &Arc<State>, namespace: &Namespace, fills: Vec<Fill>) {
    if !fills.is_empty() {
        tokio::spawn(run(Busy::new(state), namespace.clone(), fills));
    }
}

async fn run(busy: Busy, namespace: Namespace, fills: Vec<Fill>) {
    let (state, mut waiting) = (&*busy.0, fills.into_iter());
    let ahead = state.tiers.each().map(|tier| tier.read_ahead(&namespace)).max().unwrap_or(1);
    let (mut running, mut started, mut group) =
        (FuturesOrdered::new(), VecDeque::new(), Vec::new());
    let (mut goes_on, mut since, mut uses_disk) = (true, Instant::now(), false);
    let mut disk_is_hung = pin!(state.tiers.disk_is_hung.notified());
    loop {
        goes_on &= !state.tiers.is_paused();
        while goes_on
            && running.len() < ahead
            && let Some(fill) = waiting.next()
        {
            let on_disk = state.tiers.with_disk(&[&namespace], |has| has(0, &fill.key));
            uses_disk |= on_disk;
            started.push_back(fill.id());
            running.push_back(read(state, &namespace, fill, on_disk));
        }
        let next = tokio::select! {
            biased;
            next = running.next() => next,
            // Loads must not wait for these blocks, which the remote tier may have.
            () = &mut disk_is_hung, if uses_disk => {
                disk_is_hung.set(state.tiers.disk_is_hung.notified());
                if !state.tiers.disk.as_ref().is_some_and(Lower::is_hung) {
                    continue;
                }
                (goes_on, uses_disk) = (false, false);
                let mut cache = state.cache.lock();
                started.iter().for_each(|&id| cache.abandon_fill(id));
                waiting.as_slice().iter().for_each(|fill| cache.abandon_fill(fill.id()));
                drop(cache);
                commit(state, group.drain(..).chain(waiting.by_ref().map(|fill| (fill, None))));
                continue;
            }
        };
        let Some((fill, source)) = next else { break };
        started.pop_front();
        goes_on &= source.is_some();
        group.push((fill, source));
        let bytes = group.len() as u64 * namespace.block_bytes();
        if bytes >= GROUP_BYTES || since.elapsed() >= GROUP_TIME {
            commit(state, group.drain(..));
            since = Instant::now();
        }
    }
    commit(state, group.into_iter().chain(waiting.map(|fill| (fill, None))));
}

/// Returns the name of the tier that had it.
async fn read(
    state: &State,
    namespace: &Namespace,
    fill: Fill,
    on_disk: bool,
) -> (Fill, Option<&'static str>) {
    let (key, tiers) = (fill.key, &state.tiers);
    for tier in tiers.disk.iter().filter(|_| on_disk).chain(tiers.readable_remote()) {
        let block = Block { key, parent: None, spans: state.pool.borrow().spans(&fill.extents) };
        let started = Instant::now();
        let outcome = tier.read(namespace, block).await;
        if tier.remote().is_some() && outcome != Outcome::Failed {
            journal::note_remote(state, [(key, outcome == Outcome::Read)]);
        }
        if outcome == Outcome::Read {
            let step = if tier.remote().is_some() { "remote_read" } else { "disk_read" };
            state.figures.lock().time(step, started.elapsed());
            return (fill, Some(tier.name()));
        }
    }
    (fill, None)
}

fn commit(state: &State, ended: impl Iterator<Item = (Fill, Option<&'static str>)>) {
    let (mut cache, now, mut new_to_disk) = (state.cache.lock(), state.uptime(), Vec::new());
    for (fill, source) in ended {
        let key = fill.key;
        if cache.end_fill(fill, source.is_some(), now)
            && source == Some("remote")
            && cache.has(&key)
        {
            new_to_disk.push(key);
        }
    }
    state.tiers.disk.iter().for_each(|disk| disk.enqueue(&mut cache, &new_to_disk));
    state.tiers.progress.notify_waiters();
}

/// Reads those of a prefix's blocks that only lower tiers have, whatever the policy thinks of them.
pub(crate) async fn bring_into_pool(state: &Arc<State>, namespace: &Namespace, keys: &[Key]) {
    let (tiers, is_sparse) = (&state.tiers, namespace.is_named_sparse());
    let is_near = |key: &Key| {
        let cache = state.cache.lock();
        cache.is_at_hand(key) || tiers.with_disk(&[namespace], |has| has(0, key))
    };
    let remote = tiers.readable_remote().and_then(|tier| tier.remote());
    let found: Vec<_> = if is_sparse {
        let far = match remote {
            Some(remote) => remote.has_each(&namespace.digest, keys).await,
            None => vec![false; keys.len()],
        };
        keys.iter()
            .zip(far)
            .filter(|(key, far)| *far || is_near(key))
            .map(|(key, _)| *key)
            .collect()
    } else {
        let mut count = keys.iter().take_while(|key| is_near(key)).count();
        if let Some(remote) = remote {
            count += remote.leading(&namespace.digest, &keys[count..]).await;
        }
        keys[..count].to_vec()
    };
    let mut best = None;
    while !tiers.is_paused() {
        let (fills, held, is_arriving) = {
            let (mut cache, now) = (state.cache.lock(), state.uptime());
            let held = found.iter().filter(|key| cache.has(key)).count();
            let is_arriving = found.iter().any(|key| cache.is_filling(key));
            let fills = match is_sparse {
                _ if is_arriving || best >= Some(held) => Vec::new(),
                true => cache.begin_sparse_fill(namespace, &found, now),
                false => cache.begin_chain_fill(namespace, &found, true, now),
            };
            (fills, held, is_arriving)
        };
        if is_arriving && tiers.each().any(|tier| tier.can_read()) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        } else if fills.is_empty() {
            break;
        } else {
            best = Some(held);
            // A task of its own, since the caller may hang up while reads use the slots.
            let _ = tokio::spawn(run(Busy::new(state), namespace.clone(), fills)).await;
        }
    }
}
