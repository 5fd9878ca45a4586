//! Reads runs of blocks from their packs, in parallel and by range.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use kvcache_core::Key;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::Shared;
use super::format::{Header, Layout};
use super::store::{Body, PackStore};
use super::walk::{AtGap, Probe, Trust, Walker, read_header};
use crate::compression::Timing;
use crate::remote::clients::transfer_time;
use crate::remote::{DEFAULT_TIMEOUT, value};
use crate::tier::{Block, ReadResult};

/// A pack is read in ranges of at most about this size.
pub const RANGE_BYTES: u64 = 8 << 20;
/// A store hands over at most this much at once, so a read's deadline allows for that much.
pub const CHUNK_BYTES: u64 = 1 << 20;
/// Blocks are reported in groups, since each report wakes the daemon's thread.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);

/// A block that is being read. Dropping this reports a failure.
pub struct Wanted {
    pub block: Block,
    pub done: oneshot::Sender<ReadResult>,
}

type Run = VecDeque<Wanted>;

/// An open read, which counts against the connections until it is dropped.
struct Download {
    body: Body,
    timing: Timing,
    _permit: OwnedSemaphorePermit,
    _memory: OwnedSemaphorePermit,
}

/// Why a range was not read to its end.
enum Interruption {
    /// The transfer broke off or stalled.
    Broken,
    /// The pack is gone, or is not what its header says.
    Mismatch,
}

pub struct Reader<S> {
    pub shared: Arc<Shared<S>>,
    pub layout: Layout,
    /// Set when a pack has changed under a read of these blocks, so that they are tried only twice.
    pub is_repeat: bool,
}

impl<S: PackStore> Reader<S> {
    pub fn start(self, run: Run) {
        let shared = Arc::clone(&self.shared);
        drop(shared.clients.foreground.run(async move { Arc::new(self).read(run).await }));
    }

    /// Hands each pack's share of the run to tasks of its own. Returns `None` if a call failed.
    async fn read(self: Arc<Self>, mut run: Run) -> Option<()> {
        let mut waits = S::TUNING.absent_retry_waits.iter();
        while let Some(key) = run.front().map(|first| first.block.key) {
            if self.start_pack(&key, &mut run).await? || self.read_singles(&mut run).await? {
                continue;
            }
            match waits.next() {
                Some(&wait) => tokio::time::sleep(wait).await,
                None => self.report_absent(std::mem::take(&mut run)),
            }
        }
        Some(())
    }

    /// Starts to read the blocks that share a pack with the first. Returns whether there is one.
    async fn start_pack(self: &Arc<Self>, key: &Key, run: &mut Run) -> Option<bool> {
        let walker = self.walker();
        let (chain, at) = walker.with_ancestors([*key]);
        let mut walk = walker.walk(&chain, at..at, AtGap::Stop).await;
        if walk.has_failed() {
            return None;
        }
        let inside = walk.packs.pop().filter(|(blocks, _)| blocks.contains(&at));
        let inside = inside.map(|(blocks, header)| (header, at - blocks.start));
        let Some((header, index)) =
            inside.or_else(|| Some((walker.remembered(key, Trust::All)?, 0)))
        else {
            return self.start_unknown_pack(key, run).await;
        };
        let count = header.matching(index, run.iter().map(|wanted| &wanted.block.key));
        let bytes = header.bytes_of(index..index + count);
        // A little slack keeps the checksums from splitting a pack of exactly one range.
        let ranges = (bytes.end - bytes.start).div_ceil(RANGE_BYTES + RANGE_BYTES / 8).max(1);
        let step = count.div_ceil(ranges as usize);
        for offset in (0..count).step_by(step) {
            let part = run.drain(..step.min(count - offset)).collect();
            tokio::spawn(Arc::clone(self).read_range(
                Arc::clone(&header),
                index + offset,
                part,
                None,
            ));
        }
        Some(true)
    }

    /// Gets the header and the blocks with one request.
    async fn start_unknown_pack(self: &Arc<Self>, key: &Key, run: &mut Run) -> Option<bool> {
        let (walker, layout) = (self.walker(), &self.layout);
        let blocks = run.len().min(layout.blocks_max()) as u64;
        let end = layout.header_bytes_max() + blocks * layout.value_bytes_max;
        let Some(mut download) = self.open(key, 0..end).await? else { return Some(false) };
        let (probe, download) = match read_header(&mut download.body, layout, key).await {
            Ok(probe) => (walker.note(key, probe), Some(download)),
            Err(_) => (walker.fetch(key).await, None),
        };
        match probe {
            Probe::Pack(header) => {
                let count = header.matching(0, run.iter().map(|wanted| &wanted.block.key));
                let part = run.drain(..count).collect();
                tokio::spawn(Arc::clone(self).read_range(header, 0, part, download));
            }
            Probe::Damaged => self.report_damage(key, std::mem::take(run)).await,
            Probe::Absent => return Some(false),
            Probe::Failed => return None,
        }
        Some(true)
    }

    /// Reads `run`, whose first block is at `index` in the pack.
    async fn read_range(
        self: Arc<Self>,
        header: Arc<Header>,
        index: usize,
        mut run: Run,
        mut download: Option<Download>,
    ) -> Option<()> {
        let (first, end, mut left_at_break) = (&header.keys[0], index + run.len(), None);
        loop {
            let index = end - run.len();
            if download.is_none() {
                download = self.open(first, header.bytes_of(index..end)).await?;
            }
            match self.receive(&header, index, &mut run, download.take()).await {
                Ok(()) => return Some(()),
                Err(Interruption::Mismatch) => break,
                // A transfer is resumed for as long as it makes progress.
                Err(Interruption::Broken)
                    if left_at_break.replace(run.len()) == Some(run.len()) =>
                {
                    return None;
                }
                Err(Interruption::Broken) => {}
            }
        }
        // The header may be that of an earlier pack with this name.
        match self.walker().fetch(first).await {
            Probe::Failed => return None,
            Probe::Pack(now) if now == header => self.report_damage(first, run).await,
            Probe::Damaged => self.report_damage(first, run).await,
            Probe::Pack(_) | Probe::Absent if self.is_repeat => self.report_absent(run),
            Probe::Pack(_) | Probe::Absent => {
                let shared = Arc::clone(&self.shared);
                Self { shared, layout: self.layout, is_repeat: true }.start(run);
            }
        }
        Some(())
    }

    /// Fills and reports the blocks as their values arrive.
    async fn receive(
        &self,
        header: &Header,
        index: usize,
        run: &mut Run,
        download: Option<Download>,
    ) -> Result<(), Interruption> {
        let mut download = download.ok_or(Interruption::Mismatch)?;
        let bytes = header.bytes_of(index..index + run.len());
        let (mut filled, mut reported, mut result) = (0, Instant::now(), Ok(()));
        for index in index..index + run.len() {
            result =
                self.fill(&mut download.body, header.value_bytes(index), &run[filled].block).await;
            if result.is_err() {
                break;
            }
            filled += 1;
            if reported.elapsed() >= REPORT_INTERVAL {
                report(run.drain(..filled), ReadResult::Read);
                (filled, reported) = (0, Instant::now());
            }
        }
        report(run.drain(..filled), ReadResult::Read);
        result?;
        download.timing.end((bytes.end - bytes.start) as usize);
        download.body.close().await;
        Ok(())
    }

    async fn fill(&self, body: &mut Body, len: u64, block: &Block) -> Result<(), Interruption> {
        let value = body.take(len as usize).await.map_err(|_| Interruption::Broken)?;
        let (seed, compressor) = (self.layout.seed(&block.key), &self.shared.compressor);
        let is_intact =
            value.is_some_and(|own| value::decode(&own, &block.spans, seed, compressor));
        is_intact.then_some(()).ok_or(Interruption::Mismatch)
    }

    /// The outer `None` means that the call failed, and the inner one that the pack is absent.
    async fn open(&self, first: &Key, range: Range<u64>) -> Option<Option<Download>> {
        let Shared { clients, downloads, timeout, compressor, .. } = &*self.shared;
        let memory = clients.read_buffers.reserve(self.layout.value_bytes_max as usize).await?;
        let permit = Arc::clone(downloads).acquire_owned().await.ok()?;
        let running = (clients.connections - downloads.available_permits()) as u64;
        let extra_time = transfer_time(running * CHUNK_BYTES.min(range.end - range.start));
        let (name, timing) = (self.layout.name(first), compressor.begin_read());
        let chunks = clients.reads.call(extra_time, 1, |store| store.open(&name, range.clone()));
        let body = chunks.await?.map(|chunks| Body::new(chunks, *timeout + extra_time));
        Some(body.map(|body| Download { body, timing, _permit: permit, _memory: memory }))
    }

    /// Reads the leading blocks that version 1 has objects for. Returns whether there were any.
    async fn read_singles(&self, run: &mut Run) -> Option<bool> {
        let mut has_read = false;
        // The first block is asked for alone, since it is usually absent.
        for count in [1, run.len() - 1] {
            let blocks = Vec::from_iter(run.iter().take(count).map(|wanted| wanted.block.clone()));
            let reads = stream::iter(blocks).map(|block| self.read_single(block));
            let mut results = reads.buffered(self.shared.clients.connections);
            while let Some(result) = results.next().await {
                if result? == ReadResult::Absent {
                    return Some(has_read);
                }
                report(run.pop_front(), result?);
                has_read = true;
            }
        }
        Some(has_read)
    }

    async fn read_single(&self, Block { key, spans, .. }: Block) -> Option<ReadResult> {
        let Shared { clients, compressor, .. } = &*self.shared;
        let (name, len) = (value::name(&self.layout.digest, &key), self.layout.value_bytes_max);
        let _memory = clients.read_buffers.reserve(len as usize).await?;
        let extra_time = transfer_time(len * clients.connections as u64);
        let Some(value) =
            clients.reads.call(extra_time, 1, |store| store.get_single(&name, len)).await?
        else {
            return Some(ReadResult::Absent);
        };
        if value::decode(&value, &spans, self.layout.seed(&key), compressor) {
            return Some(ReadResult::Read);
        }
        self.delete(&name).await;
        Some(ReadResult::Corrupt)
    }

    /// Drops a pack whose header, or whose value for the run's first block, is damaged.
    async fn report_damage(&self, first: &Key, mut run: Run) {
        let is_deleted = self.delete(&self.layout.name(first)).await;
        let mut directory = self.shared.directory.lock();
        directory.forget(&self.layout, first);
        directory.note_missing(&self.layout, first);
        if !is_deleted {
            directory.note_damaged(&self.layout, first);
        }
        drop(directory);
        report(run.pop_front(), ReadResult::Corrupt);
        self.report_absent(run);
    }

    fn report_absent(&self, run: Run) {
        if let Some(first) = run.front() {
            self.shared.directory.lock().note_missing(&self.layout, &first.block.key);
        }
        report(run, ReadResult::Absent);
    }

    /// This bypasses the breaker, or a daemon that may only read would open it.
    async fn delete(&self, name: &str) -> bool {
        let remove = self.shared.clients.reads.store.remove(name);
        matches!(tokio::time::timeout(DEFAULT_TIMEOUT, remove).await, Ok(Ok(())))
    }

    fn walker(&self) -> Walker<'_, S> {
        let (shared, layout) = (&*self.shared, &self.layout);
        Walker {
            shared,
            client: &shared.clients.searches,
            layout,
            trust: Trust::All,
            deadline: None,
        }
    }
}

fn report(blocks: impl IntoIterator<Item = Wanted>, result: ReadResult) {
    blocks.into_iter().for_each(|wanted| _ = wanted.done.send(result));
}
