//! Where shards go: near their GPU in DRAM, and into its HBM tier once loaded.
#![cfg(test)]

mod common;

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use common::{keys, namespace};
use kvcache_core::{Cache, Error, Extent, FIRST_HBM_SEGMENT, Grant, Key, Namespace, Relocation};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CLIENT: u64 = 1;
const LINE: u32 = 64;
const SECOND: Duration = Duration::from_secs(1);

#[test]
fn each_shard_goes_to_its_gpus_node_while_that_has_room() {
    let mut cache = Cache::default();
    cache.add_client(CLIENT);
    cache.add_segment_on(6 * LINE, Some(0));
    cache.add_segment_on(2 * LINE, Some(1));
    let model = Namespace { shard_nodes: vec![Some(1), Some(0)], ..namespace(1, &[LINE, LINE]) };
    let mut segments = |shard| {
        let chain = keys(&model, 0..3);
        let grant = cache.begin_store(CLIENT, &model, shard, &model.digest, &chain, Duration::ZERO);
        lines(None, &grant.unwrap().extents).iter().map(|line| line.1).collect::<Vec<_>>()
    };
    assert_eq!([segments(0), segments(1)], [[1, 1, 0], [0, 0, 0]]);
}

#[test]
fn the_ranks_of_an_engine_keep_to_segments_of_their_own_in_a_large_pool() {
    const GIB: u32 = 1 << 30;
    for (ranks, nodes) in [(2, 1), (8, 1), (8, 2)] {
        let mut cache = Cache::default();
        cache.add_client(CLIENT);
        (0..64).for_each(|segment| cache.add_segment_on(GIB, Some(segment % nodes)));
        let shard_nodes = (0..ranks).map(|rank| Some(rank * nodes / ranks)).collect();
        let model = Namespace { shard_nodes, ..namespace(1, &vec![GIB / 8; ranks as usize]) };
        let mut users = HashMap::<u32, HashSet<usize>>::new();
        // Three times the pool, so that most of it is space that eviction has freed.
        for prompt in 0..3 * 64 / ranks {
            let (chain, now) = (keys(&model, 8 * prompt..8 * prompt + 8), prompt * 10 * SECOND);
            for shard in 0..ranks as usize {
                let grant = cache.begin_store(CLIENT, &model, shard, &model.digest, &chain, now);
                let Grant { lease, extents, .. } = grant.unwrap();
                lease.inspect(|&lease| cache.finish(CLIENT, lease, true).unwrap());
                extents
                    .iter()
                    .for_each(|own| _ = users.entry(own.segment).or_default().insert(shard));
            }
        }
        assert_eq!(users.len(), 64);
        assert!(users.values().all(|ranks| ranks.len() == 1), "{users:?}");
    }
}

/// A cache line's address: its GPU if it is in HBM, its segment and its offset.
type Line = (Option<usize>, u32, u32);

fn lines(gpu: Option<usize>, extents: &[Extent]) -> Vec<Line> {
    let of = |&Extent { segment, offset, len }: &Extent| {
        let gpu = gpu.filter(|_| segment >= FIRST_HBM_SEGMENT);
        (offset..offset + len).step_by(LINE as usize).map(move |at| (gpu, segment, at))
    };
    extents.iter().flat_map(of).collect()
}

struct Load {
    grant: Grant,
    gpu: usize,
    shard: usize,
    keys: Vec<Key>,
}

/// The cache, and what each line of its memory holds.
#[derive(Default)]
struct World {
    cache: Cache,
    memory: HashMap<Line, (Key, usize)>,
}

impl World {
    fn store(&mut self, model: &Namespace, keys: &[Key]) {
        for shard in 0..2 {
            let grant =
                self.cache.begin_store(CLIENT, model, shard, &model.digest, keys, Duration::ZERO);
            let Grant { lease, skipped, extents, .. } = grant.unwrap();
            let written = keys[skipped..].iter().map(|&key| (key, shard));
            self.memory.extend(lines(None, &extents).into_iter().zip(written));
            lease.inspect(|&lease| self.cache.finish(CLIENT, lease, true).unwrap());
        }
    }

    /// Ends a load, and checks its bytes at the last moment that the lease protects them.
    fn end(&mut self, Load { grant, gpu, shard, keys }: Load, copied: bool) {
        let sources = lines(Some(gpu), &grant.extents);
        assert_eq!(sources.len(), grant.blocks);
        assert!(sources.iter().zip(&keys).all(|(line, &key)| self.memory[line] == (key, shard)));
        for (line, &at) in
            lines(Some(gpu), &grant.promoted_extents).into_iter().zip(&grant.promoted)
        {
            self.memory.insert(line, (if copied { keys[at as usize] } else { [0; 32] }, shard));
        }
        grant.lease.inspect(|&lease| self.cache.finish(CLIENT, lease, copied).unwrap());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_load_reads_its_own_bytes_from_whichever_tier(
        steps in prop::collection::vec((0..4u8, 0..5u32, 1..7u32, 0..4usize, 0..8usize), 1..200)
    ) {
        let (mut world, model) = (World::default(), namespace(1, &[LINE, LINE]));
        world.cache.add_client(CLIENT);
        world.cache.add_segment(28 * LINE);
        for _ in 0..2 {
            world.cache.add_gpu(&[3 * LINE, 4 * LINE]);
        }
        let mut loads: Vec<Load> = Vec::new();
        for (kind, prompt, len, rank, choice) in steps {
            let chain = keys(&model, 10 * prompt..10 * prompt + len);
            if kind == 0 {
                world.store(&model, &chain);
            } else if kind == 1 && !loads.is_empty() {
                world.end(loads.swap_remove(choice % loads.len()), choice > 0);
            } else if loads.len() < 3 {
                let (gpu, shard, keys) = (rank / 2, rank % 2, chain[choice % chain.len() / 2..].to_vec());
                let grant = world.cache.begin_load_on(Some(gpu), CLIENT, &model, shard, &keys);
                loads.push(Load { grant: grant.unwrap(), gpu, shard, keys });
            }
        }
        loads.into_iter().for_each(|load| world.end(load, true));
        // Evicting every block from DRAM leaves no copy of one behind.
        world.store(&model, &keys(&model, 100..114));
        prop_assert!(world.cache.usage().gpus.iter().all(|gpu| gpu.used_bytes == 0));
    }
}

#[test]
fn a_shrink_reuses_no_byte_that_a_lease_still_reads() {
    let mut cache = Cache::default();
    cache.add_client(CLIENT);
    cache.add_segment_on(8 * LINE, Some(0));
    cache.add_segment_on(2 * LINE, Some(1));
    let model = Namespace { shard_nodes: vec![Some(0), Some(1)], ..namespace(1, &[LINE, LINE]) };
    let store = |cache: &mut Cache, chain: &[Key]| {
        [0, 1].map(|shard| {
            let grant =
                cache.begin_store(CLIENT, &model, shard, &model.digest, chain, Duration::ZERO);
            let Grant { lease, extents, .. } = grant.unwrap();
            cache.finish(CLIENT, lease.unwrap(), true).unwrap();
            extents
        })
    };
    let read = keys(&model, 0..2);
    store(&mut cache, &read);
    let leased = cache.begin_load(CLIENT, &model, 0, &read).unwrap().extents[0];

    cache.close_segment(1, 2 * LINE);
    let (mut pass, mut written) = (Relocation::default(), Vec::<Extent>::new());
    while cache.relocate(&mut pass, |_, to| written.extend(to)) {}
    assert_eq!((pass.left, written.len(), cache.leading_hits(&read)), (0, 2, 2));
    written.extend(store(&mut cache, &keys(&model, 5..7)).concat());
    assert!(written.iter().all(|own| own.segment == 0 && own.offset >= leased.offset + leased.len));
}

#[test]
fn a_pin_must_name_the_whole_prefix_that_it_keeps() {
    let (mut cache, model, hour) =
        (Cache::default(), namespace(1, &[LINE]), Duration::from_secs(3600));
    cache.add_client(CLIENT);
    cache.add_segment(8 * LINE);
    let chain = keys(&model, 0..6);
    let grant =
        cache.begin_store(CLIENT, &model, 0, &model.digest, &chain, Duration::ZERO).unwrap();
    cache.finish(CLIENT, grant.lease.unwrap(), true).unwrap();
    assert_eq!(cache.pin(&chain[5..], hour, Duration::ZERO), Err(Error::BrokenChain));
    assert_eq!(cache.pin(&chain[..4], hour, Duration::ZERO), Ok(4));
}
