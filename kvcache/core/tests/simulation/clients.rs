//! Many clients, which copy a little at a time, and crash, stall and reconnect as they do.

use std::time::Duration;

use kvcache_core::{Cache, ClientId, Error, HINT_LIFETIME, Key, Namespace, Policy};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::common::{keys, namespace};
use crate::world::{Request, World};

const SEGMENTS: usize = 4;
const GPUS: usize = 2;
const LEASES_EACH: usize = 3;
/// The index of the model whose blocks are sparse. Model 0 is the full attention that goes with it.
const WINDOW: usize = 3;

/// Counts that show whether a run reached the cases that it is meant to test.
#[derive(Debug, Default)]
pub struct Tally {
    pub loaded_bytes: u64,
    pub loaded_from_hbm_bytes: u64,
    pub evicted_blocks: u64,
    pub declined_blocks: u64,
    pub steps_in_learned_order: u64,
    pub crashes_in_a_copy: u64,
    pub stalls_in_a_copy: u64,
}

struct Client {
    session: ClientId,
    model: usize,
    shard: usize,
    gpu: Option<usize>,
    stalled_until: Duration,
}

pub struct Simulation<'a> {
    world: World,
    random: StdRng,
    tally: &'a mut Tally,
    models: [Namespace; 4],
    clients: Vec<Client>,
    /// Sessions of dead clients, which the daemon has yet to notice.
    dying: Vec<ClientId>,
    last_session: ClientId,
    segment_bytes: u32,
    segments: usize,
}

impl<'a> Simulation<'a> {
    /// The seed also chooses how many clients there are, and how scarce memory is.
    pub fn new(cache: Cache, seed: u64, tally: &'a mut Tally) -> Self {
        let (mut world, mut random) = (World::new(cache), StdRng::seed_from_u64(seed));
        let near_gpus =
            Namespace { shard_nodes: vec![Some(1), Some(0)], ..namespace(2, &[150, 100]) };
        let models =
            [namespace(1, &[64]), near_gpus, namespace(3, &[40, 200, 64]), namespace(4, &[80, 64])];
        (0..GPUS).for_each(|_| world.add_gpu(&[448, 640]));
        let ranks = [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (WINDOW, 0), (WINDOW, 1)];
        let count = ranks.len() * random.random_range(1..=8);
        let clients = (1..=count).map(|number| {
            let (session, (model, shard)) = (number as ClientId, ranks[number % ranks.len()]);
            world.cache.add_client(session);
            let gpu = Some(random.random_range(0..=GPUS)).filter(|&gpu| gpu < GPUS);
            Client { session, model, shard, gpu, stalled_until: Duration::ZERO }
        });
        let clients = clients.collect();
        let segment_bytes = 1024 * random.random_range(1..8);
        let (dying, last_session, segments) = (Vec::new(), count as ClientId, 0);
        Self { world, random, tally, models, clients, dying, last_session, segment_bytes, segments }
    }

    pub fn step(&mut self) {
        self.world.now += HINT_LIFETIME.mul_f64(self.random.random_range(0.0..0.05));
        let who = self.random.random_range(0..self.clients.len());
        match self.random.random_range(0..1000) {
            0..10 => self.grow_the_pool(),
            10..18 => self.crash(who),
            18..40 => self.notice_a_death(),
            40..44 => self.stall(who),
            44..50 => self.check_that_heads_outlast_tails(who),
            50..60 => self.finish_anothers_lease(who),
            60..80 => self.report_duplicates(who),
            _ if self.clients[who].stalled_until <= self.world.now => self.work(who),
            _ => {}
        }
        let leader = self.world.check_accounts().leader;
        self.tally.steps_in_learned_order += u64::from(leader == Policy::Learned);
    }

    /// Once every client has died, one block can take the whole pool.
    pub fn end(mut self) {
        let sessions = self.clients.iter().map(|client| client.session);
        sessions.chain(self.dying).for_each(|session| self.world.end_session(session));
        self.world.check_accounts();
        let (cache, now) = (&mut self.world.cache, self.world.now + HINT_LIFETIME);
        let usage = cache.usage();
        self.tally.loaded_bytes += usage.counters.loaded_bytes;
        self.tally.loaded_from_hbm_bytes += usage.gpus.iter().map(|g| g.loaded_bytes).sum::<u64>();
        self.tally.evicted_blocks += usage.counters.evicted_blocks;
        self.tally.declined_blocks += usage.counters.declined_blocks;

        let whole = namespace(9, &vec![self.segment_bytes; self.segments]);
        cache.add_client(0);
        let grant = cache.begin_store(0, &whole, 0, &whole.digest, &keys(&whole, [0]), now);
        assert_eq!(grant.unwrap().blocks, 1, "part of the pool is held for good");
        let usage = cache.usage();
        assert_eq!(usage.namespaces.len(), 1);
        assert!(usage.gpus.iter().all(|gpu| gpu.used_bytes == 0), "HBM outlasts its DRAM block");
    }

    fn work(&mut self, who: usize) {
        let Client { session, model, shard, gpu, .. } = self.clients[who];
        let leases = self.world.leases_of(session);
        if let Some(&lease) = leases.choose(&mut self.random)
            && (leases.len() == LEASES_EACH || self.random.random_bool(0.8))
        {
            let complete = self.world.advance(lease, self.random.random_range(1..2000));
            if complete || self.random.random_bool(0.05) {
                self.world.finish(lease, complete);
            }
            return;
        }
        let (tokens, is_window) = (self.tokens(), model == WINDOW);
        let chain = &keys(&self.models[0], tokens.clone());
        let (keys, model) = (&keys(&self.models[model], tokens), &self.models[model]);
        let from = self.random.random_range(0..3 * keys.len()).saturating_sub(2 * keys.len());
        let request = Request { session, model, shard, gpu, keys, from };
        match self.random.random_bool(0.6) {
            true if is_window => self.world.match_parts((&self.models[0], chain), (model, keys)),
            true => drop(self.world.lookup(model, keys)),
            false => {}
        }
        match self.random.random_range(0..5) {
            0 => {}
            1 | 2 if is_window => self.world.begin_sparse_load(&request),
            3 if is_window => self.world.begin_sparse_store(&request, &chain[from]),
            4 if is_window => self.world.begin_sparse_store(&request, &model.digest),
            1 | 2 => self.world.begin_load(&request),
            _ => self.world.begin_store(&request),
        }
    }

    /// A small alphabet makes prompts share prefixes, and a drifting one makes old ones go cold.
    fn tokens(&mut self) -> Vec<u32> {
        let (era, len) = (self.world.now.as_secs() as u32 / 40, self.random.random_range(1..8));
        (0..len).map(|_| era + u32::from(self.random.random_bool(0.25))).collect()
    }

    fn prompt(&mut self, model: usize) -> Vec<Key> {
        let tokens = self.tokens();
        keys(&self.models[model], tokens)
    }

    fn grow_the_pool(&mut self) {
        if self.segments < SEGMENTS {
            self.world.add_segment(self.segment_bytes, Some(self.segments as u32 % 2));
            self.segments += 1;
        }
    }

    /// The client's replacement connects before the daemon has noticed the crash.
    fn crash(&mut self, who: usize) {
        self.last_session += 1;
        self.world.cache.add_client(self.last_session);
        let dead = std::mem::replace(&mut self.clients[who].session, self.last_session);
        self.tally.crashes_in_a_copy += u64::from(!self.world.leases_of(dead).is_empty());
        self.dying.push(dead);
    }

    /// Ends a dead client's session. Calls that the client had already sent arrive afterwards.
    fn notice_a_death(&mut self) {
        let Some(dead) = self.dying.pop() else { return };
        let leases = self.world.leases_of(dead);
        self.world.end_session(dead);
        let (keys, model, now) = (self.prompt(0), &self.models[0], self.world.now);
        let late_store = self.world.cache.begin_store(dead, model, 0, &model.digest, &keys, now);
        assert_eq!(late_store, Err(Error::UnknownClient));
        for lease in leases {
            assert_eq!(self.world.cache.finish(dead, lease, true), Err(Error::UnknownClient));
        }
    }

    fn stall(&mut self, who: usize) {
        let client = &mut self.clients[who];
        client.stalled_until = self.world.now + HINT_LIFETIME * self.random.random_range(1..60);
        self.tally.stalls_in_a_copy += u64::from(!self.world.leases_of(client.session).is_empty());
    }

    /// These claims are random, since no invariant may depend on them.
    fn report_duplicates(&mut self, who: usize) {
        let (session, keys) = (self.clients[who].session, self.prompt(self.clients[who].model));
        match self.random.random_range(0..16) {
            0..8 => self.world.cache.mark_duplicates(session, &keys),
            8 => self.world.cache.forget_duplicates(session),
            blocks => _ = self.world.cache.unmark_duplicates(session, &keys, blocks - 8),
        }
    }

    fn finish_anothers_lease(&mut self, who: usize) {
        let other = (who + 1) % self.clients.len();
        for lease in self.world.leases_of(self.clients[other].session) {
            let refusal = self.world.cache.finish(self.clients[who].session, lease, true);
            assert_eq!(refusal, Err(Error::UnknownLease(lease)));
        }
    }

    fn check_that_heads_outlast_tails(&mut self, who: usize) {
        let model = self.clients[who].model % WINDOW;
        let (keys, model) = (self.prompt(model), &self.models[model]);
        let present: Vec<_> = keys.iter().map(|&key| self.world.lookup(model, &[key])).collect();
        assert!(present.is_sorted_by(|head, tail| head >= tail), "{present:?}");
        assert_eq!(self.world.lookup(model, &keys), present.iter().sum::<usize>());
    }
}
