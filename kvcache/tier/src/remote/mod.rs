//! Turns a key-value store on the network into a tier that many daemons share.

mod address;
mod guard;
pub(crate) mod store;
mod threads;
pub(crate) mod value;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use kvcache_core::{Key, Namespace};
use kvcache_transfer::{heap, spans};

pub use self::address::{Address, AddressError, PASSWORD_VARIABLE};
use self::guard::{Direction, GuardedClient};
use self::store::{ROOT, Store, StoreResult, Tuning};
use self::threads::Threads;
use crate::compression::{Compressor, Mode};
use crate::support::checksum_seed;
use crate::tier::{
    Block, Eviction, Health, Profile, ReadResult, Scope, Selection, Tier, Usage, WriteResult,
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// Deadlines assume that the store moves at least this much, over all connections together.
const SLOWEST_BYTES_PER_SECOND: f64 = 20e6;
/// Reads share a connection until they add up to this size, since small ones mostly wait.
const PIPELINE_BYTES: usize = 512 << 10;
const SEARCHES_AT_ONCE: usize = 8;
const THREADS_MAX: usize = 8;
/// A batch is small, since a load that starts cannot stop the batch in progress.
const WRITE_BATCH_BYTES: u64 = 1 << 20;
const REMOVE_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub address: Address,
    /// The number of connections for reads. Writes get half as many.
    pub connections: Option<usize>,
    /// How long the store may take to answer. A transfer gets longer, in step with its size.
    pub timeout: Duration,
    pub compression: Mode,
}

/// Each kind of call has its own client, so that a lookup never waits behind a transfer or a touch.
pub(crate) struct RemoteTier {
    address: Address,
    tuning: Tuning,
    connections: usize,
    searches: Arc<GuardedClient>,
    reads: Arc<GuardedClient>,
    touches: Arc<GuardedClient>,
    writes: Arc<GuardedClient>,
    foreground: Threads,
    background: Threads,
    compressor: Arc<Compressor>,
}

/// Why the store is asked which blocks it has.
#[derive(Clone, Copy)]
enum Purpose {
    Search,
    Touch,
}

/// How many leading blocks of a chain the store has.
enum PrefixLength {
    Exactly(usize),
    /// A call failed after this many had been found.
    AtLeast(usize),
}

impl std::fmt::Debug for RemoteTier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

impl RemoteTier {
    /// `new_store` makes a client with a given number of connections. The store need not be up yet.
    pub fn start<S: Store + 'static>(
        settings: &Settings,
        tuning: Tuning,
        new_store: impl Fn(usize) -> StoreResult<S>,
    ) -> Result<Self, AddressError> {
        #[expect(deprecated, reason = "the provider that replaces ring takes minutes to compile")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        heap::keep_freed_buffers();
        let Settings { address, connections, timeout, .. } = settings.clone();
        let connections = connections.unwrap_or(tuning.default_connections);
        let unusable =
            |cause: &str| AddressError(format!("cannot be used: {}", address.scrub(cause)));
        let client = |direction, connections, timeout| {
            let store = Box::new(new_store(connections).map_err(|error| unusable(&error))?);
            Ok(GuardedClient::new(store, address.clone(), direction, connections, timeout))
        };
        let threads =
            |name, count| Threads::start(name, count).map_err(|error| unusable(&error.to_string()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
        let tier = Self {
            searches: client(Direction::Read, SEARCHES_AT_ONCE, timeout)?,
            touches: client(Direction::Read, 1, 2 * timeout)?,
            reads: client(Direction::Read, connections, timeout)?,
            writes: client(Direction::Write, connections.div_ceil(2), 2 * timeout)?,
            foreground: threads("kvcache-get", cores)?,
            background: threads("kvcache-put", cores.div_ceil(2))?,
            compressor: Arc::new(Compressor::new(settings.compression)),
            address: address.clone(),
            tuning,
            connections,
        };
        for (threads, client) in
            [(&tier.foreground, &tier.searches), (&tier.background, &tier.writes)]
        {
            let check = Arc::clone(client).check();
            drop(threads.run(async {
                check.await;
                Some(())
            }));
        }
        Ok(tier)
    }

    /// How many reads of this size share a connection.
    fn pipeline(&self, bytes: usize) -> usize {
        (PIPELINE_BYTES / bytes).clamp(1, self.tuning.pipeline_max)
    }

    /// The time that a transfer of this size gets on top of the timeout.
    fn transfer_time(&self, bytes: usize) -> Duration {
        let in_flight = bytes * self.pipeline(bytes) * self.connections;
        Duration::from_secs_f64(in_flight as f64 / SLOWEST_BYTES_PER_SECOND)
    }

    /// Says for each key whether the store has it. The answers end early if a call fails.
    async fn query(&self, purpose: Purpose, digest: &Key, keys: &[Key]) -> Vec<bool> {
        let (threads, client) = match purpose {
            Purpose::Search => (&self.foreground, &self.searches),
            Purpose::Touch => (&self.background, &self.touches),
        };
        let mut found = Vec::with_capacity(keys.len());
        for chunk in keys.chunks(4 * self.tuning.keys_per_query) {
            let (client, digest, keys) = (Arc::clone(client), *digest, chunk.to_vec());
            let answer = threads.run(async move {
                let names: Vec<_> = keys.iter().map(|key| value::name(&digest, key)).collect();
                let call = client.call(Duration::ZERO, 1, |store| match purpose {
                    Purpose::Search => store.exist(&names),
                    Purpose::Touch => store.touch(&names),
                });
                call.await
            });
            match answer.await {
                Some(answer) if answer.len() == chunk.len() => found.extend(answer),
                _ => break,
            }
        }
        found
    }

    /// Asks for the first block alone, so that a miss costs one small query.
    async fn prefix_length(&self, purpose: Purpose, digest: &Key, keys: &[Key]) -> PrefixLength {
        // The answer is always in `low..=high`.
        let (mut low, mut high) = (0, keys.len());
        while low < high {
            let count = if low == 0 { 1 } else { self.tuning.keys_per_query.min(high - low) };
            // Eviction by last use can leave a gap anywhere, so then every block must be asked for.
            // Otherwise evenly spaced samples find the end in far fewer queries.
            let may_sample = self.tuning.eviction == Eviction::ByAge && low > 0;
            let span = if may_sample { high - low } else { count };
            let positions: Vec<_> = (1..=count).map(|n| low + n * span / count - 1).collect();
            let asked: Vec<_> = positions.iter().map(|&position| keys[position]).collect();
            let answers = self.query(purpose, digest, &asked).await;
            if answers.len() < asked.len() {
                return PrefixLength::AtLeast(low);
            }
            let present = answers.iter().take_while(|&&has| has).count();
            low = positions[..present].last().map_or(low, |last| last + 1);
            high = positions.get(present).copied().unwrap_or(high);
        }
        PrefixLength::Exactly(low)
    }

    async fn write_block(&self, digest: &Key, block: Block) -> WriteResult {
        let (client, name) = (Arc::clone(&self.writes), value::name(digest, &block.key));
        let seed = checksum_seed(digest, &block.key);
        let extra_time = self.transfer_time(spans::len(&block.spans));
        let compressor = Arc::clone(&self.compressor);
        let write = self.background.run(async move {
            let value = value::encode(&block.spans, seed, &compressor);
            client.call(extra_time, 1, |store| store.put(&name, value.clone())).await
        });
        write.await.map_or(WriteResult::Failed, |()| WriteResult::Written)
    }
}

#[async_trait]
impl Tier for RemoteTier {
    fn profile(&self) -> Profile {
        Profile {
            name: "remote",
            scope: Scope::Shared,
            eviction: self.tuning.eviction,
            write_depth: self.connections.div_ceil(2),
            write_batch_bytes: WRITE_BATCH_BYTES,
            keys_per_query: self.tuning.keys_per_query,
        }
    }

    fn health(&self) -> Health {
        let read_fault = self.searches.fault().or_else(|| self.reads.fault());
        Health { read_fault, write_fault: self.writes.fault() }
    }

    fn usage(&self) -> Usage {
        Usage { location: self.address.to_string(), ..Usage::default() }
    }

    fn read_depth(&self, namespace: &Namespace) -> usize {
        self.connections * self.pipeline(namespace.block_bytes() as usize)
    }

    async fn contains(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool> {
        let mut found = self.query(Purpose::Search, &namespace.digest, keys).await;
        found.resize(keys.len(), false);
        found
    }

    async fn count_prefix(&self, namespace: &Namespace, keys: &[Key]) -> usize {
        let (PrefixLength::Exactly(count) | PrefixLength::AtLeast(count)) =
            self.prefix_length(Purpose::Search, &namespace.digest, keys).await;
        count
    }

    async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult {
        let (client, name) = (Arc::clone(&self.reads), value::name(&namespace.digest, &block.key));
        let (seed, len) = (checksum_seed(&namespace.digest, &block.key), spans::len(&block.spans));
        let (extra_time, pipeline) = (self.transfer_time(len), self.pipeline(len));
        let mut waits = self.tuning.absent_retry_waits.iter();
        let compressor = Arc::clone(&self.compressor);
        let read = self.foreground.run(async move {
            let value_len = (value::CHECKSUM_BYTES + len) as u64;
            let value = loop {
                let get = client.call(extra_time, pipeline, |store| store.get(&name, value_len));
                match (get.await?, waits.next()) {
                    (Some(value), _) => break value,
                    (None, Some(&wait)) => tokio::time::sleep(wait).await,
                    (None, None) => return Some(ReadResult::Absent),
                }
            };
            if value::decode(&value, &block.spans, seed, &compressor) {
                return Some(ReadResult::Read);
            }
            // The deletion bypasses the breaker, or a daemon that may only read would open it.
            let _ = tokio::time::timeout(DEFAULT_TIMEOUT, client.store.remove(&name)).await;
            Some(ReadResult::Corrupt)
        });
        read.await.unwrap_or(ReadResult::Failed)
    }

    async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult> {
        join_all(blocks.into_iter().map(|block| self.write_block(&namespace.digest, block))).await
    }

    async fn touch(&self, namespace: &Namespace, keys: &[Key]) -> Vec<Key> {
        if self.tuning.eviction == Eviction::ByAge {
            // The blocks after a lost one are about as old, so they are written again too.
            return match self.prefix_length(Purpose::Touch, &namespace.digest, keys).await {
                PrefixLength::Exactly(kept) => keys[kept..].to_vec(),
                PrefixLength::AtLeast(_) => Vec::new(),
            };
        }
        let present = self.query(Purpose::Touch, &namespace.digest, keys).await;
        if present.len() != keys.len() {
            return Vec::new();
        }
        keys.iter().zip(present).filter(|(_, present)| !present).map(|(key, _)| *key).collect()
    }

    async fn remove(&self, selection: &Selection) -> Result<u64, String> {
        let prefixes = match selection {
            Selection::All => vec![ROOT.into()],
            Selection::Namespaces(digests) => digests.iter().map(value::prefix).collect(),
        };
        let mut removed = 0;
        for prefix in prefixes {
            let client = Arc::clone(&self.writes);
            let remove = self.background.run(async move {
                tokio::time::timeout(REMOVE_TIMEOUT, client.store.remove_all(&prefix)).await.ok()
            });
            let result = remove.await.ok_or("it took too long")?;
            removed += result.map_err(|error| self.address.scrub(&error))?;
        }
        Ok(removed)
    }
}
