//! The cache, and a record of what its clients have done. Each call checks its answer against that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use kvcache_core::{
    Cache, ClientId, Error, FIRST_HBM_SEGMENT, GpuId, Grant, HINT_LIFETIME, Key, LeaseId,
    Namespace, PromptPart, Usage,
};

use crate::memory::Memory;

/// One rank's view of a prompt, from its block `from` on.
pub struct Request<'a> {
    pub session: ClientId,
    pub model: &'a Namespace,
    pub shard: usize,
    pub gpu: Option<GpuId>,
    pub keys: &'a [Key],
    pub from: usize,
}

/// A lease, and how far its copy has come.
struct Copy {
    session: ClientId,
    store: bool,
    /// The whole prefix, up to the last block of the lease.
    chain: Vec<Key>,
    shards: Vec<(Key, usize)>,
    reads: Vec<usize>,
    writes: Vec<usize>,
    /// The expected byte for each of `reads`, and then for each of `writes`.
    content: Vec<u8>,
    done: usize,
}

#[derive(Default)]
pub struct World {
    pub cache: Cache,
    pub now: Duration,
    memory: Memory,
    segments: u32,
    copies: BTreeMap<LeaseId, Copy>,
    /// Every shard that has ever been committed, even if it was evicted since.
    committed: HashSet<(Key, usize)>,
    /// When the hint of each protected hit may expire.
    hints: HashMap<Key, Duration>,
    loaded_bytes: u64,
    stored_bytes: u64,
}

impl World {
    pub fn new(cache: Cache) -> Self {
        Self { cache, ..Self::default() }
    }

    pub fn add_segment(&mut self, bytes: u32, node: Option<u32>) {
        self.memory.add_segment((None, self.segments), bytes);
        self.cache.add_segment_on(bytes, node);
        self.segments += 1;
    }

    pub fn add_gpu(&mut self, segments: &[u32]) {
        let gpu = self.cache.add_gpu(segments);
        for (segment, &bytes) in (FIRST_HBM_SEGMENT..).zip(segments) {
            self.memory.add_segment((Some(gpu), segment), bytes);
        }
    }

    pub fn leases_of(&self, session: ClientId) -> Vec<LeaseId> {
        self.copies.iter().filter(|(_, copy)| copy.session == session).map(|(&id, _)| id).collect()
    }

    pub fn lookup(&mut self, model: &Namespace, keys: &[Key]) -> usize {
        let hit = self.cache.lookup(keys, self.now);
        self.check_hit(model, keys, hit);
        self.hints.retain(|_, lapses| *lapses > self.now);
        self.hints.extend(keys[..hit].last().map(|&tip| (tip, self.now + HINT_LIFETIME)));
        hit
    }

    /// A hit of a chain, and of a window of two blocks beside it.
    pub fn match_parts(&mut self, chain: (&Namespace, &[Key]), window: (&Namespace, &[Key])) {
        let part = |keys, reach| PromptPart {
            reach_tokens: NonZeroU64::new(reach),
            ..PromptPart::chain(keys, NonZeroU32::MIN)
        };
        let parts = [part(chain.1, 0), part(window.1, 2)];
        let found = self.cache.match_parts(&parts, u64::MAX, false, self.now);
        self.check_hit(chain.0, chain.1, found.blocks[0]);
        let needed = &window.1[found.blocks[1].saturating_sub(2)..found.blocks[1]];
        self.check_hit(window.0, needed, needed.len());
    }

    pub fn begin_sparse_load(&mut self, request: &Request) {
        let &Request { session, model, shard, gpu, keys, from } = request;
        let grant =
            self.cache.begin_sparse_load(gpu, session, model, shard, &keys[from..]).unwrap();
        // The blocks after the first miss may well be there.
        let until_miss = &keys[from..keys.len().min(from + grant.blocks + 1)];
        self.check_hit(model, until_miss, grant.blocks);
        self.start_copy(request, &grant, false, until_miss[..grant.blocks].to_vec());
    }

    pub fn begin_sparse_store(&mut self, request: &Request, anchor: &Key) {
        let &Request { session, model, shard, keys, .. } = request;
        let found = self.cache.begin_sparse_store(session, model, shard, anchor, keys, self.now);
        let grant = found.unwrap();
        let places = &grant.places;
        let granted = places.iter().map(|&place| keys[place as usize]).collect();
        self.start_copy(request, &grant, true, granted);
    }

    pub fn begin_load(&mut self, request: &Request) {
        let &Request { session, model, shard, gpu, keys, from } = request;
        let grant = self.cache.begin_load_on(gpu, session, model, shard, &keys[from..]).unwrap();
        self.check_hit(model, &keys[from..], grant.blocks);
        // The last rank's load ends a hint.
        keys[from..][..grant.blocks].last().map(|tip| self.hints.remove(tip));
        self.start_copy(request, &grant, false, keys[..from + grant.blocks].to_vec());
    }

    pub fn begin_store(&mut self, request: &Request) {
        let &Request { session, model, shard, keys, from, .. } = request;
        let parent = from.checked_sub(1).map_or(model.digest, |before| keys[before]);
        let grant = self
            .cache
            .begin_store(session, model, shard, &parent, &keys[from..], self.now)
            .unwrap();
        let start = from + grant.skipped;
        if grant.skipped + grant.blocks > 0 {
            let has = |key: &Key| self.committed.contains(&(*key, shard));
            assert!(keys[..start].iter().all(has), "a store builds on a block that is not there");
        }
        self.start_copy(request, &grant, true, keys[..start + grant.blocks].to_vec());
    }

    /// Moves up to `bytes` more. Returns whether the copy is complete.
    pub fn advance(&mut self, lease: LeaseId, bytes: usize) -> bool {
        let copy = self.copies.get_mut(&lease).unwrap();
        let end = copy.content.len().min(copy.done + bytes);
        for place in copy.done..end {
            let byte = copy.content[place];
            match copy.reads.get(place) {
                Some(&at) => assert_eq!(self.memory.read(at), byte, "a load reads a wrong byte"),
                None => self.memory.write(copy.writes[place - copy.reads.len()], byte),
            }
        }
        copy.done = end;
        end == copy.content.len()
    }

    pub fn finish(&mut self, lease: LeaseId, copied: bool) {
        let copy = self.drop_copy(lease);
        self.cache.finish(copy.session, lease, copied).unwrap();
        assert_eq!(self.cache.finish(copy.session, lease, true), Err(Error::UnknownLease(lease)));
        if copied && copy.store {
            self.stored_bytes += copy.writes.len() as u64;
            self.committed.extend(copy.shards);
        } else if copied {
            self.loaded_bytes += copy.reads.len() as u64;
        }
    }

    pub fn end_session(&mut self, session: ClientId) {
        self.leases_of(session).into_iter().for_each(|lease| drop(self.drop_copy(lease)));
        self.cache.remove_client(session);
    }

    pub fn check_accounts(&self) -> Usage {
        let usage = self.cache.usage();
        assert_eq!(usage.leases, self.copies.len() as u64);
        assert_eq!(usage.counters.loaded_bytes, self.loaded_bytes);
        assert_eq!(usage.counters.stored_bytes, self.stored_bytes);
        let (mut blocks, mut bytes) = (0, 0);
        for held in &usage.namespaces {
            let slots = held.namespace.shard_bytes.iter().map(|bytes| bytes.next_multiple_of(64));
            blocks += held.blocks;
            bytes += held.blocks * u64::from(slots.sum::<u32>());
        }
        assert_eq!((usage.blocks, usage.used_bytes), (blocks, bytes), "space has leaked");
        assert!(usage.used_bytes <= usage.pool_bytes);
        assert!(usage.gpus.iter().all(|gpu| gpu.used_bytes <= gpu.pool_bytes));
        usage
    }

    fn check_hit(&self, model: &Namespace, keys: &[Key], hit: usize) {
        for key in &keys[..hit] {
            let mut shards = 0..model.shard_bytes.len();
            let whole = shards.all(|shard| self.committed.contains(&(*key, shard)));
            assert!(whole, "a block is a hit before all its shards are committed");
        }
        assert!(!keys[hit..].iter().any(|key| self.is_kept(key)), "a held block was evicted");
    }

    fn is_kept(&self, key: &Key) -> bool {
        self.hints.get(key).is_some_and(|&lapses| lapses > self.now)
            || self.copies.values().any(|copy| !copy.store && copy.chain.contains(key))
    }

    /// `chain` is all that the lease keeps, and ends with the blocks that it copies.
    fn start_copy(&mut self, request: &Request, grant: &Grant, store: bool, chain: Vec<Key>) {
        assert_eq!(grant.lease.is_some(), grant.blocks > 0);
        let Some(lease) = grant.lease else { return };
        let &Request { session, model, shard, gpu, .. } = request;
        let granted = &chain[chain.len() - grant.blocks..];
        for key in granted.iter().filter(|_| store) {
            let is_writing = |copy: &Copy| copy.store && copy.shards.contains(&(*key, shard));
            let twice = self.is_kept(key) || self.copies.values().any(is_writing);
            assert!(!twice, "a shard is stored twice");
        }
        let promoted = grant.promoted.iter().map(|&place| &granted[place as usize]);
        let bytes_of = |&key: &Key| {
            (0..model.shard_bytes[shard] as usize).map(move |at| key[at % 32] ^ (at + shard) as u8)
        };
        let content: Vec<u8> = granted.iter().chain(promoted).flat_map(bytes_of).collect();
        let slots = self.memory.addresses(gpu, &grant.extents);
        let (reads, writes) = match store {
            true => (Vec::new(), slots),
            false => (slots, self.memory.addresses(gpu, &grant.promoted_extents)),
        };
        assert_eq!(reads.len() + writes.len(), content.len());
        self.memory.lease(&reads, &writes);
        let shards = granted.iter().map(|key| (*key, shard)).collect();
        let copy = Copy { session, store, chain, shards, reads, writes, content, done: 0 };
        assert!(self.copies.insert(lease, copy).is_none(), "a lease's id is used twice");
    }

    fn drop_copy(&mut self, lease: LeaseId) -> Copy {
        let copy = self.copies.remove(&lease).unwrap();
        self.memory.release(&copy.reads, &copy.writes);
        copy
    }
}
