//! Turns a bucket or a folder into a tier that many daemons share, with many blocks in each object.

mod directory;
pub(crate) mod format;
pub(crate) mod read;
mod search;
pub(crate) mod store;
mod walk;
mod write;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::join_all;
use futures_util::{FutureExt, TryStreamExt};
use kvcache_core::{ByteSize, Key, Namespace};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use self::directory::Directory;
use self::format::{Layout, PREAMBLE_BYTES};
use self::read::{RANGE_BYTES, Reader, Wanted};
use self::store::{Body, PackStore};
use self::walk::{PROBES_AT_ONCE, Trust, Walker};
use self::write::Writer;
use crate::compression::Compressor;
use crate::remote::clients::{Clients, transfer_time};
use crate::remote::store::StoreResult;
use crate::remote::{AddressError, Settings, store as single, value};
use crate::tier::{
    Block, Eviction, Health, Packing, PendingRead, Profile, ReadResult, Scope, Selection, Tier,
    Usage, WriteResult,
};

/// After this time a search answers with what it has found, since the daemon soon stops waiting.
const SEARCH_TIME_MAX: Duration = Duration::from_secs(1);
/// Where packs expire by age, one that was seen this lately is not checked again in the background.
const RECHECK_INTERVAL: Duration = Duration::from_secs(30);
/// An upload needs a copy of its blocks, so this also limits the tier's memory.
const WRITE_BATCH_BYTES: u64 = 256 << 20;
/// However small the pool is, a batch may have this many blocks within that limit.
const WRITE_BLOCKS_MIN: usize = 32;
/// A store of a known size holds at least this many packs, so that eviction takes small steps.
const PACKS_MIN: u64 = 32;
const MARKS_MAX: usize = 16;

pub(crate) struct PackedTier<S>(Arc<Shared<S>>);

pub(crate) struct Shared<S> {
    clients: Clients<S>,
    timeout: Duration,
    /// A read holds a permit until its last byte has arrived.
    downloads: Arc<Semaphore>,
    /// Hits are not marked as used while too many others wait for that.
    marks: Arc<Semaphore>,
    directory: Mutex<Directory>,
    compressor: Compressor,
}

impl<S: PackStore> Shared<S> {
    fn pack_blocks_max(&self, layout: &Layout) -> usize {
        let size = self.clients.writes.store.space().map_or(u64::MAX, |(size, _)| size);
        (size / PACKS_MIN / layout.value_bytes_max).clamp(1, layout.blocks_max() as u64) as usize
    }

    fn searcher<'a>(&'a self, layout: &'a Layout) -> Walker<'a, S> {
        let (client, now) = (&self.clients.searches, Instant::now());
        let (trust, deadline) = (Trust::Since(now), Some(now + SEARCH_TIME_MAX));
        Walker { shared: self, client, layout, trust, deadline }
    }

    fn toucher<'a>(&'a self, layout: &'a Layout) -> Walker<'a, S> {
        let (client, now) = (&self.clients.touches, Instant::now());
        let lately = now.checked_sub(RECHECK_INTERVAL);
        let lately = lately.filter(|_| S::TUNING.eviction == Eviction::ByAge);
        let trust = Trust::Since(lately.unwrap_or(now));
        Walker { shared: self, client, layout, trust, deadline: None }
    }

    /// Marks the packs that a search has just found as used. A read alone would not do so, and the
    /// daemon touches only the prefixes that its pool keeps.
    fn mark_used(self: Arc<Self>, layout: Layout, keys: Vec<Key>) {
        if S::TUNING.eviction == Eviction::ByLastUse
            && !keys.is_empty()
            && let Ok(permit) = Arc::clone(&self.marks).try_acquire_owned()
        {
            let shared = Arc::clone(&self);
            drop(self.clients.background.run(async move {
                let _permit = permit;
                Walker { trust: Trust::All, ..shared.toucher(&layout) }.touch(&keys).await
            }));
        }
    }

    /// Cuts blocks into runs that are consecutive, and have no boundary after their first block.
    fn stretches<'a>(&self, layout: &Layout, blocks: &'a [Block]) -> Vec<&'a [Block]> {
        let mut directory = self.directory.lock();
        for Block { key, parent, .. } in blocks {
            parent.inspect(|parent| directory.link(layout, parent, key));
        }
        let follows = |before: &Block, Block { key, .. }: &Block| {
            !layout.is_boundary(key) && directory.parent(layout, key) == Some(before.key)
        };
        blocks.chunk_by(follows).collect()
    }

    /// Deletes the objects under both formats' prefixes, and returns how many blocks they had.
    async fn remove(&self, singles: &str, packs: &str) -> StoreResult<u64> {
        let store = &self.clients.writes.store;
        let count_blocks = |name: String| async move {
            let range = 0..PREAMBLE_BYTES as u64;
            let Some(chunks) = store.open(&name, range).await? else { return Ok(0) };
            let preamble = Body::new(chunks, Duration::MAX).take(PREAMBLE_BYTES).await?;
            Ok(preamble.and_then(|bytes| format::block_count(&bytes)).unwrap_or(0) as u64)
        };
        let counts = store.list(packs).map_ok(count_blocks);
        let counts = counts.try_buffer_unordered(self.clients.connections);
        let packed = counts.try_fold(0, |sum, count| std::future::ready(Ok(sum + count))).await?;
        store.remove_all(packs).await?;
        self.directory.lock().forget_packs();
        Ok(packed + store.remove_all(singles).await?)
    }
}

impl<S: PackStore> PackedTier<S> {
    pub fn start(
        settings: &Settings,
        buffers: ByteSize,
        new_store: impl Fn() -> StoreResult<S>,
    ) -> Result<Self, AddressError> {
        let clients =
            Clients::start(settings, S::TUNING.default_connections, buffers, |_| new_store())?;
        Ok(Self(Arc::new(Shared {
            downloads: Arc::new(Semaphore::new(clients.connections)),
            clients,
            timeout: settings.timeout,
            marks: Arc::new(Semaphore::new(MARKS_MAX)),
            directory: Mutex::default(),
            compressor: Compressor::new(settings.compression),
        })))
    }

    /// What a task on the tier's own threads needs.
    fn owned(&self, namespace: &Namespace, keys: &[Key]) -> (Arc<Shared<S>>, Layout, Vec<Key>) {
        (Arc::clone(&self.0), Layout::of(namespace), keys.to_vec())
    }
}

impl<S> fmt::Debug for PackedTier<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.clients.address.fmt(f)
    }
}

#[async_trait]
impl<S: PackStore> Tier for PackedTier<S> {
    fn profile(&self) -> Profile {
        Profile {
            name: "remote",
            scope: Scope::Shared,
            eviction: S::TUNING.eviction,
            write_depth: WRITE_BLOCKS_MIN,
            write_batch_bytes: WRITE_BATCH_BYTES,
            keys_per_query: PROBES_AT_ONCE,
        }
    }

    fn health(&self) -> Health {
        self.0.clients.health()
    }

    fn usage(&self) -> Usage {
        let (capacity_bytes, used_bytes) = self.0.clients.writes.store.space().unwrap_or_default();
        Usage {
            location: self.0.clients.address.to_string(),
            capacity_bytes,
            allocated_bytes: used_bytes,
            used_bytes,
            compression: self.0.compressor.totals(),
            ..Usage::default()
        }
    }

    /// The daemon asks for twice this, which gives each connection one range.
    fn read_depth(&self, namespace: &Namespace) -> usize {
        let range_blocks = RANGE_BYTES.div_ceil(namespace.block_bytes().max(1)) as usize;
        (self.0.clients.connections * range_blocks).div_ceil(2)
    }

    fn packing(&self) -> Option<&dyn Packing> {
        Some(self)
    }

    async fn contains(&self, namespace: &Namespace, keys: &[Key]) -> Vec<bool> {
        let (shared, layout, owned) = self.owned(namespace, keys);
        let search = async move {
            let found = shared.searcher(&layout).contains(&owned).await;
            // A hit takes the last sparse blocks. Only routers ask this of a chain.
            let hits = owned.into_iter().zip(&found).filter(|(_, has)| **has && layout.is_sparse);
            shared.mark_used(layout, hits.map(|(key, _)| key).collect());
            Some(found)
        };
        self.0.clients.foreground.run(search).await.unwrap_or_else(|| vec![false; keys.len()])
    }

    async fn count_prefix(&self, namespace: &Namespace, keys: &[Key]) -> usize {
        let (shared, layout, mut keys) = self.owned(namespace, keys);
        let search = async move {
            let count = shared.searcher(&layout).count_prefix(&keys).await;
            keys.truncate(count);
            shared.mark_used(layout, keys);
            Some(count)
        };
        self.0.clients.foreground.run(search).await.unwrap_or(0)
    }

    async fn read(&self, namespace: &Namespace, block: Block) -> ReadResult {
        let read = self.start_reads(namespace, vec![block]).pop();
        if let Some(read) = read { read.await } else { ReadResult::Failed }
    }

    async fn write(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<WriteResult> {
        let layout = Layout::of(namespace);
        let extra_time = transfer_time(blocks.len() as u64 * layout.value_bytes_max);
        let write = |stretch: &[Block]| {
            let writer = Writer { shared: Arc::clone(&self.0), layout, extra_time };
            let (blocks, failed) = (stretch.to_vec(), vec![WriteResult::Failed; stretch.len()]);
            let write = async move { Some(writer.write(&blocks).await) };
            self.0.clients.background.run(write).map(|results| results.unwrap_or(failed))
        };
        join_all(self.0.stretches(&layout, &blocks).into_iter().map(write)).await.concat()
    }

    async fn touch(&self, namespace: &Namespace, keys: &[Key]) -> Vec<Key> {
        let (shared, layout, keys) = self.owned(namespace, keys);
        let touch = async move { shared.toucher(&layout).touch(&keys).await };
        self.0.clients.background.run(touch).await.unwrap_or_default()
    }

    async fn remove(&self, selection: &Selection) -> Result<u64, String> {
        let prefixes = match selection {
            Selection::All => vec![(single::ROOT.into(), format::ROOT.into())],
            Selection::Namespaces(digests) => {
                digests.iter().map(|own| (value::prefix(own), format::prefix(own))).collect()
            }
        };
        let mut removed = 0;
        for (singles, packs) in prefixes {
            let shared = Arc::clone(&self.0);
            removed +=
                self.0.clients.remove(async move { shared.remove(&singles, &packs).await }).await?;
        }
        Ok(removed)
    }
}

impl<S: PackStore> Packing for PackedTier<S> {
    fn note_chain(&self, namespace: &Namespace, keys: &[Key], from: usize) {
        let layout = Layout::of(namespace);
        let leading = &keys[..keys.len().min(from + 1)];
        let start = leading.iter().rposition(|key| layout.is_boundary(key)).unwrap_or(0);
        self.0.directory.lock().link_all(&layout, &keys[start..]);
    }

    fn parent(&self, namespace: &Namespace, key: &Key) -> Option<Key> {
        self.0.directory.lock().parent(&Layout::of(namespace), key)
    }

    fn is_boundary(&self, namespace: &Namespace, key: &Key) -> bool {
        Layout::of(namespace).is_boundary(key)
    }

    fn pack_blocks_max(&self, namespace: &Namespace) -> usize {
        self.0.pack_blocks_max(&Layout::of(namespace))
    }

    fn start_reads(&self, namespace: &Namespace, blocks: Vec<Block>) -> Vec<PendingRead> {
        let want = |block| {
            let (done, result) = oneshot::channel();
            (Wanted { block, done }, result.map(|own| own.unwrap_or(ReadResult::Failed)).boxed())
        };
        let (run, results) = blocks.into_iter().map(want).unzip();
        let (shared, layout) = (Arc::clone(&self.0), Layout::of(namespace));
        Reader { shared, layout, is_repeat: false }.start(run);
        results
    }
}
