//! Turns a key-value store into a tier that many daemons share, with one value for each block.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::join_all;
use kvcache_core::{Key, Namespace};
use kvcache_transfer::spans;

use super::clients::{Clients, transfer_time};
use super::store::{ROOT, StoreResult, ValueStore};
use super::{AddressError, DEFAULT_TIMEOUT, Settings, value};
use crate::compression::Compressor;
use crate::support::checksum_seed;
use crate::tier::{
    Block, Eviction, Health, Profile, ReadResult, Scope, Selection, Tier, Usage, WriteResult,
};

const DEFAULT_CONNECTIONS: usize = 8;
/// Reads share a connection until they add up to this size, since small ones mostly wait.
const PIPELINE_BYTES: usize = 512 << 10;
const PIPELINE_READS_MAX: usize = 16;
const KEYS_PER_QUERY: usize = 2048;
/// A batch is small, since a load that starts cannot stop the batch in progress.
const WRITE_BATCH_BYTES: u64 = 1 << 20;

pub(crate) struct ValueTier<S> {
    clients: Clients<S>,
    compressor: Arc<Compressor>,
}

/// Why the store is asked which blocks it has.
#[derive(Clone, Copy)]
enum Purpose {
    Search,
    Touch,
}

impl<S> std::fmt::Debug for ValueTier<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.clients.address.fmt(f)
    }
}

/// How many reads of this size share a connection.
fn pipeline(bytes: usize) -> usize {
    (PIPELINE_BYTES / bytes).clamp(1, PIPELINE_READS_MAX)
}

impl<S: ValueStore> ValueTier<S> {
    /// `new_store` makes a client with a given number of connections.
    pub fn start(
        settings: &Settings,
        new_store: impl Fn(usize) -> StoreResult<S>,
    ) -> Result<Self, AddressError> {
        let clients = Clients::start(settings, DEFAULT_CONNECTIONS, new_store)?;
        Ok(Self { clients, compressor: Arc::new(Compressor::new(settings.compression)) })
    }

    fn transfer_time(&self, bytes: usize) -> Duration {
        transfer_time((bytes * pipeline(bytes) * self.clients.connections) as u64)
    }

    /// Says for each key whether the store has it. The answers end early if a call fails.
    async fn query(&self, purpose: Purpose, digest: &Key, keys: &[Key]) -> Vec<bool> {
        let (threads, client) = match purpose {
            Purpose::Search => (&self.clients.foreground, &self.clients.searches),
            Purpose::Touch => (&self.clients.background, &self.clients.touches),
        };
        let mut found = Vec::with_capacity(keys.len());
        for chunk in keys.chunks(4 * KEYS_PER_QUERY) {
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

    async fn write_block(&self, digest: &Key, block: Block) -> WriteResult {
        let (client, name) = (Arc::clone(&self.clients.writes), value::name(digest, &block.key));
        let seed = checksum_seed(digest, &block.key);
        let extra_time = self.transfer_time(spans::len(&block.spans));
        let compressor = Arc::clone(&self.compressor);
        let write = self.clients.background.run(async move {
            let value = value::encode(&block.spans, seed, &compressor);
            client.call(extra_time, 1, |store| store.put(&name, value.clone())).await
        });
        write.await.map_or(WriteResult::Failed, |()| WriteResult::Written)
    }
}

#[async_trait]
impl<S: ValueStore> Tier for ValueTier<S> {
    fn profile(&self) -> Profile {
        Profile {
            name: "remote",
            scope: Scope::Shared,
            eviction: Eviction::ByLastUse,
            write_depth: self.clients.connections.div_ceil(2),
            write_batch_bytes: WRITE_BATCH_BYTES,
            keys_per_query: KEYS_PER_QUERY,
        }
    }

    fn health(&self) -> Health {
        self.clients.health()
    }

    fn usage(&self) -> Usage {
        Usage { location: self.clients.address.to_string(), ..Usage::default() }
    }

    fn read_depth(&self, namespace: &Namespace) -> usize {
        self.clients.connections * pipeline(namespace.block_bytes() as usize)
    }

    async fn contains(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool> {
        let mut found = self.query(Purpose::Search, &namespace.digest, keys).await;
        found.resize(keys.len(), false);
        found
    }

    async fn count_prefix(&self, namespace: &Namespace, keys: &[Key]) -> usize {
        // The first block is asked for alone, so that a miss costs one small query. Eviction by
        // last use can leave a gap anywhere, so after that every block must be asked for.
        let (first, rest) = keys.split_at(keys.len().min(1));
        let mut count = 0;
        for chunk in std::iter::once(first).chain(rest.chunks(KEYS_PER_QUERY)) {
            let answers = self.query(Purpose::Search, &namespace.digest, chunk).await;
            let present = answers.into_iter().take_while(|&has| has).count();
            count += present;
            if present < chunk.len() {
                break;
            }
        }
        count
    }

    async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult {
        let (client, name) =
            (Arc::clone(&self.clients.reads), value::name(&namespace.digest, &block.key));
        let (seed, len) = (checksum_seed(&namespace.digest, &block.key), spans::len(&block.spans));
        let (extra_time, pipeline) = (self.transfer_time(len), pipeline(len));
        let compressor = Arc::clone(&self.compressor);
        let read = self.clients.foreground.run(async move {
            let get = client.call(extra_time, pipeline, |store| store.get(&name));
            let Some(value) = get.await? else { return Some(ReadResult::Absent) };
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
            let client = Arc::clone(&self.clients.writes);
            removed +=
                self.clients.remove(async move { client.store.remove_all(&prefix).await }).await?;
        }
        Ok(removed)
    }
}
