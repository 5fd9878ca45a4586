//! The remote tier: a store that many daemons share. Its work runs on threads of its own.

mod address;
mod line;
mod nodes;
mod s3;
mod store;
mod valkey;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use kvcache_core::{Key, Namespace};
use kvcache_transfer::{heap, spans};
use tokio::runtime::{Builder, Runtime};
use twox_hash::XxHash3_64;

pub use self::address::{Address, AddressError, PASSWORD_VARIABLE};
use self::line::{Line, PIPELINE_MAX, Way};
use crate::{Block, Outcome, checksum_seed};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);

/// A new format of values gets a new name, so that releases can share a store.
const ROOT: &str = "kvcache/v1/";
const CHECKSUM_BYTES: usize = size_of::<u64>();
/// A store that moves less than this in all, in bytes a second, misses its deadlines.
const SLOWEST_RATE: f64 = 20e6;
const PIPELINE_BYTES: usize = 512 << 10;
const SEARCHES_AT_ONCE: usize = 8;
const THREADS_MAX: usize = 8;
/// In S3 a search asks for only some blocks, and one before them may still be on its way there.
const LATE_BLOCK_WAITS: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];
const CLEAR_TIMEOUT: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub address: Address,
    /// For reads. Writes have half as many.
    pub connections: Option<usize>,
    /// How long the store may take to answer. A transfer gets longer, by its size.
    pub timeout: Duration,
}

pub struct Remote {
    address: Address,
    connections: usize,
    searches: Arc<Line>,
    reads: Arc<Line>,
    /// Apart from searches, so that no lookup waits behind one.
    refreshes: Arc<Line>,
    writes: Arc<Line>,
    foreground: Threads,
    background: Threads,
}

/// Why the store is asked which blocks it has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Search,
    Refresh,
}

/// A runtime that may be dropped from within another.
struct Threads(Option<Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Threads {
    fn start(name: &str, count: usize, prepare: fn()) -> Result<Self, String> {
        let mut builder = Builder::new_multi_thread();
        builder.enable_all().worker_threads(count).thread_name(name).on_thread_start(prepare);
        builder.build().map(|runtime| Self(Some(runtime))).map_err(|error| error.to_string())
    }

    /// Starts at once, and goes on if the answer is not awaited.
    fn run<T, F>(&self, work: F) -> impl Future<Output = Option<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Option<T>> + Send + 'static,
    {
        let task = self.0.as_ref().map(|runtime| runtime.spawn(work));
        async { task?.await.ok()? }
    }
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.address.fmt(f)
    }
}

fn prefix(digest: &Key) -> String {
    format!("{ROOT}{}/", hex::encode(digest))
}

fn name(digest: &Key, key: &Key) -> String {
    prefix(digest) + &hex::encode(key)
}

impl Remote {
    /// It does not wait for the store, which may come later.
    pub fn start(settings: &Settings) -> Result<Self, AddressError> {
        #[expect(deprecated, reason = "the provider that replaces ring takes minutes to compile")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        heap::keep_freed_buffers();
        let Settings { address, connections, timeout } = settings.clone();
        let connections = connections.unwrap_or(if address.is_s3() { 32 } else { 8 });
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
        let nodes = &Arc::default();
        let start = || {
            Ok(Self {
                searches: Line::new(&address, nodes, Way::Read, SEARCHES_AT_ONCE, timeout)?,
                refreshes: Line::new(&address, nodes, Way::Read, 1, 2 * timeout)?,
                reads: Line::new(&address, nodes, Way::Read, connections, timeout)?,
                writes: Line::new(
                    &address,
                    nodes,
                    Way::Write,
                    connections.div_ceil(2),
                    2 * timeout,
                )?,
                foreground: Threads::start("kvcache-get", threads, || ())?,
                background: Threads::start(
                    "kvcache-put",
                    threads.div_ceil(2),
                    crate::lower_priority,
                )?,
                address: address.clone(),
                connections,
            })
        };
        let remote =
            start().map_err(|cause: String| AddressError(format!("cannot be used: {cause}")))?;
        for (threads, line) in
            [(&remote.foreground, &remote.searches), (&remote.background, &remote.writes)]
        {
            let line = Arc::clone(line);
            drop(threads.run(async {
                line.check().await;
                Some(())
            }));
        }
        Ok(remote)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// How many of these blocks are asked for at once.
    pub fn read_depth(&self, namespace: &Namespace) -> usize {
        self.connections * self.pipeline(namespace.block_bytes() as usize)
    }

    pub fn write_depth(&self) -> usize {
        self.connections.div_ceil(2)
    }

    /// How many reads of this size share a connection. Small ones would spend their time waiting.
    fn pipeline(&self, bytes: usize) -> usize {
        if self.address.is_s3() { 1 } else { (PIPELINE_BYTES / bytes).clamp(1, PIPELINE_MAX) }
    }

    pub fn can_read(&self) -> bool {
        self.searches.is_up() && self.reads.is_up()
    }

    pub fn can_write(&self) -> bool {
        self.writes.is_up()
    }

    /// Why it cannot do one or the other just now.
    pub fn fault(&self) -> Option<String> {
        let writes = || self.writes.fault().map(|cause| format!("it takes no writes: {cause}"));
        self.searches.fault().or_else(|| self.reads.fault()).or_else(writes)
    }

    /// How many blocks one question to the store should name.
    pub fn keys_in_a_question(&self) -> usize {
        if self.address.is_s3() { 16 } else { 2048 }
    }

    /// Whether it has each of `keys`. A failure counts as none.
    pub async fn has_each(&self, digest: &Key, keys: &[Key]) -> Vec<bool> {
        let mut found = self.ask(Purpose::Search, digest, keys).await;
        found.resize(keys.len(), false);
        found
    }

    /// How many leading blocks of a chain it has. A miss costs one small question.
    pub async fn leading(&self, digest: &Key, keys: &[Key]) -> usize {
        let (Ok(count) | Err(count)) = self.count_leading(Purpose::Search, digest, keys).await;
        count
    }

    /// Counts as a use of these blocks of a chain. Returns those to send again, or none on failure.
    pub async fn refresh(&self, digest: &Key, keys: &[Key]) -> Vec<Key> {
        if self.address.is_s3() {
            // A bucket drops objects by their age, so those after a lost one are next to go.
            let kept = self.count_leading(Purpose::Refresh, digest, keys).await;
            return kept.map_or_else(|_| Vec::new(), |kept| keys[kept..].to_vec());
        }
        let present = self.ask(Purpose::Refresh, digest, keys).await;
        if present.len() != keys.len() {
            return Vec::new();
        }
        keys.iter().zip(present).filter(|(_, present)| !present).map(|(key, _)| *key).collect()
    }

    /// The answers end early if a call fails.
    async fn ask(&self, purpose: Purpose, digest: &Key, keys: &[Key]) -> Vec<bool> {
        let (threads, line) = match purpose {
            Purpose::Search => (&self.foreground, &self.searches),
            Purpose::Refresh => (&self.background, &self.refreshes),
        };
        let mut found = Vec::with_capacity(keys.len());
        for keys in keys.chunks(4 * self.keys_in_a_question()) {
            let (line, digest, keys) = (Arc::clone(line), *digest, keys.to_vec());
            let answer = threads.run(async move {
                let names: Vec<_> = keys.iter().map(|key| name(&digest, key)).collect();
                let is_use = purpose == Purpose::Refresh;
                line.call(Duration::ZERO, 1, |store| Box::pin(store.exist(&names, is_use))).await
            });
            let Some(answer) = answer.await else { break };
            found.extend(answer);
        }
        found
    }

    /// After a failure, the error is how many it is known to have.
    async fn count_leading(
        &self,
        purpose: Purpose,
        digest: &Key,
        keys: &[Key],
    ) -> Result<usize, usize> {
        // The answer is in `low..=high`.
        let (mut low, mut high) = (0, keys.len());
        while low < high {
            let count = if low == 0 { 1 } else { self.keys_in_a_question().min(high - low) };
            // Valkey evicts single blocks, so each is asked for. In S3 that would take too long.
            let span = if self.address.is_s3() && low > 0 { high - low } else { count };
            let places: Vec<_> = (1..=count).map(|turn| low + turn * span / count - 1).collect();
            let asked: Vec<_> = places.iter().map(|&place| keys[place]).collect();
            let answers = self.ask(purpose, digest, &asked).await;
            if answers.len() < asked.len() {
                return Err(low);
            }
            let present = answers.iter().take_while(|&&has| has).count();
            low = places[..present].last().map_or(low, |last| last + 1);
            high = places.get(present).copied().unwrap_or(high);
        }
        Ok(low)
    }

    /// Starts at once. The spans are in use until the answer comes.
    pub fn read(
        &self,
        namespace: &Namespace,
        block: Block,
    ) -> impl Future<Output = Outcome> + use<> {
        let (line, name) = (Arc::clone(&self.reads), name(&namespace.digest, &block.key));
        let (seed, len) = (checksum_seed(&namespace.digest, &block.key), spans::len(&block.spans));
        let allowance = self.allowance(len);
        let pipeline = self.pipeline(len);
        let mut waits = self.address.is_s3().then_some(LATE_BLOCK_WAITS).into_iter().flatten();
        let read = self.foreground.run(async move {
            let value = loop {
                let stored = (CHECKSUM_BYTES + len) as u64;
                let value = line
                    .call(allowance, pipeline, |store| Box::pin(store.get(&name, stored)))
                    .await?;
                match (value, waits.next()) {
                    (Some(value), _) => break value,
                    (None, Some(wait)) => tokio::time::sleep(wait).await,
                    (None, None) => return Some(Outcome::Absent),
                }
            };
            if let Some((checksum, bytes)) = value.split_first_chunk()
                && bytes.len() == len
                && XxHash3_64::oneshot_with_seed(seed, bytes) == u64::from_le_bytes(*checksum)
            {
                spans::scatter(bytes, &block.spans);
                return Some(Outcome::Read);
            }
            // A daemon that may only read cannot, which is no fault of the store's.
            let _ = tokio::time::timeout(DEFAULT_TIMEOUT, line.store.remove(&name)).await;
            Some(Outcome::Corrupt)
        });
        async { read.await.unwrap_or(Outcome::Failed) }
    }

    /// Starts at once, and answers whether the store took the block.
    pub fn write(&self, namespace: &Namespace, block: Block) -> impl Future<Output = bool> + use<> {
        let (line, name) = (Arc::clone(&self.writes), name(&namespace.digest, &block.key));
        let (seed, len) = (checksum_seed(&namespace.digest, &block.key), spans::len(&block.spans));
        let allowance = self.allowance(len);
        let write = self.background.run(async move {
            let mut value = Vec::with_capacity(CHECKSUM_BYTES + len);
            value.extend([0; CHECKSUM_BYTES]);
            spans::gather(&block.spans, &mut value);
            let (checksum, bytes) = value.split_at_mut(CHECKSUM_BYTES);
            checksum.copy_from_slice(&XxHash3_64::oneshot_with_seed(seed, bytes).to_le_bytes());
            let value = Bytes::from(value);
            line.call(allowance, 1, |store| Box::pin(store.put(&name, value.clone()))).await
        });
        async { write.await.is_some() }
    }

    /// Deletes one namespace's blocks, or all blocks, and returns how many.
    pub async fn clear(&self, digest: Option<&Key>) -> Result<u64, String> {
        let (line, prefix) = (Arc::clone(&self.writes), digest.map_or(ROOT.into(), prefix));
        let clear = async move {
            tokio::time::timeout(CLEAR_TIMEOUT, line.store.remove_all(&prefix)).await.ok()
        };
        let result = self.background.run(clear).await.unwrap_or(Err("it took too long".into()));
        result.map_err(|error| self.address.scrub(&error))
    }

    fn allowance(&self, bytes: usize) -> Duration {
        Duration::from_secs_f64(
            (bytes * self.pipeline(bytes) * self.connections) as f64 / SLOWEST_RATE,
        )
    }
}
