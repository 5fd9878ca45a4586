//! Belady's upper bound on hits: always evict the block whose next use is furthest away.
//!
//! A block is needed no later than the blocks after it in a prompt, so the cache always holds whole
//! prefixes. It is therefore enough to count, for each future request, the blocks that are kept for
//! it.

use std::collections::BTreeMap;

use crate::Workload;

pub(crate) fn hit_blocks(workload: &Workload, capacity: u64) -> u64 {
    let mut kept_for = BTreeMap::<usize, u64>::new();
    let (mut held, mut hits) = (0, 0);
    for (request, next_uses) in next_uses(workload).into_iter().enumerate() {
        let hit = kept_for.remove(&request).unwrap_or(0);
        (hits, held) = (hits + hit, held - hit);
        for (next, blocks) in next_uses {
            *kept_for.entry(next).or_default() += blocks;
            held += blocks;
        }
        while held > capacity
            && let Some(mut furthest) = kept_for.last_entry()
        {
            let evicted = (held - capacity).min(*furthest.get());
            held -= evicted;
            *furthest.get_mut() -= evicted;
            if *furthest.get() == 0 {
                furthest.remove();
            }
        }
    }
    hits
}

/// For each request, the later requests that are next to use its blocks, and how many each uses.
fn next_uses(workload: &Workload) -> Vec<Vec<(usize, u64)>> {
    let mut last_use = vec![None; workload.distinct_blocks];
    let mut uses = vec![Vec::new(); workload.requests.len()];
    for (index, request) in workload.requests.iter().enumerate() {
        for &block in &request.blocks {
            let Some(earlier) = last_use[block as usize].replace(index) else { continue };
            match uses[earlier].last_mut() {
                Some((next, blocks)) if *next == index => *blocks += 1,
                _ => uses[earlier].push((index, 1)),
            }
        }
    }
    uses
}
