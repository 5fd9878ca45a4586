//! Turns a key-value store into a tier that many daemons share, with one value for each block.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use kvcache_core::{ByteSize, Key, Namespace};
use kvcache_transfer::spans;

use super::clients::{Clients, transfer_time};
use super::store::{ROOT, StoreResult, ValueStore};
use super::value_names::{KnownNames, MARKER_VALUE};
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
/// A value is copied between the client's buffers, and a connection's can grow to twice its size.
const COPIES_OF_A_READ: usize = 3;
const COPIES_OF_A_WRITE: usize = 4;

pub(crate) struct ValueTier<S> {
    clients: Clients<S>,
    compressor: Arc<Compressor>,
    names: KnownNames,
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
        buffers: ByteSize,
        new_store: impl Fn(usize) -> StoreResult<S>,
    ) -> Result<Self, AddressError> {
        let clients = Clients::start(settings, DEFAULT_CONNECTIONS, buffers, new_store)?;
        let compressor = Arc::new(Compressor::new(settings.compression));
        Ok(Self { clients, compressor, names: KnownNames::default() })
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
            let (client, names, keys) = (Arc::clone(client), self.names.of(digest), chunk.to_vec());
            let answer = threads.run(async move {
                for _ in 0..2 {
                    let question = names.question(&keys);
                    let call = client.call(Duration::ZERO, 1, |store| match purpose {
                        Purpose::Search => store.exist(&question.names),
                        Purpose::Touch => store.touch(&question.names),
                    });
                    if let Some(found) = names.interpret(&question, &call.await?) {
                        return Some(found);
                    }
                }
                None
            });
            match answer.await {
                Some(answer) if answer.len() == chunk.len() => found.extend(answer),
                _ => break,
            }
        }
        found
    }

    /// The first compressed block of a batch takes the namespace's marker along.
    async fn write_block(
        &self,
        digest: &Key,
        block: Block,
        is_marked: Arc<AtomicBool>,
    ) -> WriteResult {
        let (client, names) = (Arc::clone(&self.clients.writes), self.names.of(digest));
        let seed = checksum_seed(digest, &block.key);
        let extra_time = self.transfer_time(spans::len(&block.spans));
        let compressor = Arc::clone(&self.compressor);
        let memory =
            self.clients.write_buffers.reserve(COPIES_OF_A_WRITE * spans::len(&block.spans));
        let write = self.clients.background.run(async move {
            let _memory = memory.await?;
            let value = value::encode(&block.spans, seed, &compressor);
            let len = value.len();
            let is_compressed = len < value::CHECKSUM_BYTES + spans::len(&block.spans);
            let mut puts = vec![(names.block(&block.key, is_compressed), value)];
            if is_compressed && !is_marked.swap(true, Ordering::Relaxed) {
                puts.push((names.marker(), MARKER_VALUE.into()));
            }
            let timing = compressor.begin_write();
            let call = client.call(extra_time, 1, |store| {
                Box::pin(try_join_all(
                    puts.iter().map(|(name, value)| store.put(name, value.clone())),
                ))
            });
            call.await.map(|_| timing.end(len))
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
        let (location, compression) = (self.clients.address.to_string(), self.compressor.totals());
        Usage { location, compression, ..Usage::default() }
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
        let (client, names) = (Arc::clone(&self.clients.reads), self.names.of(&namespace.digest));
        let (seed, len) = (checksum_seed(&namespace.digest, &block.key), spans::len(&block.spans));
        let (extra_time, pipeline) = (self.transfer_time(len), pipeline(len));
        let compressor = Arc::clone(&self.compressor);
        let memory = self.clients.read_buffers.reserve(COPIES_OF_A_READ * len);
        let read = self.clients.foreground.run(async move {
            let _memory = memory.await?;
            let mut result = ReadResult::Absent;
            for is_compressed in names.read_order() {
                let (name, timing) =
                    (names.block(&block.key, is_compressed), compressor.begin_read());
                let value = client.call(extra_time, pipeline, |store| store.get(&name)).await?;
                timing.end(value.as_ref().map_or(0, |value| value.len()));
                let Some(value) = value else { continue };
                if value::decode(&value, &block.spans, seed, &compressor) {
                    names.note_read(is_compressed);
                    return Some(ReadResult::Read);
                }
                // The deletion bypasses the breaker, or a daemon that may only read would open it.
                let _ = tokio::time::timeout(DEFAULT_TIMEOUT, client.store.remove(&name)).await;
                // If it could not be deleted, it may have been written again under its other name.
                result = ReadResult::Corrupt;
            }
            Some(result)
        });
        read.await.unwrap_or(ReadResult::Failed)
    }

    async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult> {
        let is_marked = Arc::default();
        let write = |block| self.write_block(&namespace.digest, block, Arc::clone(&is_marked));
        join_all(blocks.into_iter().map(write)).await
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
