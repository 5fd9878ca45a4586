//! Writes the blocks of one stretch that the store lacks, as new packs.
//!
//! A pack is never changed once it exists. A new one starts exactly where the store's copy of the
//! chain ends or branches off, since that is where every reader will look for it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::Shared;
use super::format::{Header, Layout};
use super::store::{IfTaken, PackStore};
use super::walk::{AtGap, Probe, Trust, Walker};
use crate::remote::value;
use crate::tier::{Block, WriteResult};

/// How often other hosts may take a pack's name first, before the write counts as failed.
const CONFLICTS_MAX: usize = 4;

pub struct Writer<S> {
    pub shared: Arc<Shared<S>>,
    pub layout: Layout,
    /// The time that an upload gets on top of the timeout.
    pub extra_time: Duration,
}

impl<S: PackStore> Writer<S> {
    /// The blocks must be consecutive. Only the first may be a boundary.
    pub async fn write(&self, blocks: &[Block]) -> Vec<WriteResult> {
        let (shared, layout) = (&*self.shared, &self.layout);
        let (client, trust) = (&shared.clients.writes, Trust::Since(Instant::now()));
        let walker = Walker { shared, client, layout, trust, deadline: None };
        let (chain, start) = walker.with_ancestors(blocks.iter().map(|block| block.key));
        let (mut results, mut conflicts) = (Vec::new(), 0);
        while results.len() < blocks.len() && conflicts <= CONFLICTS_MAX {
            let walk = walker.walk(&chain, start + results.len()..chain.len(), AtGap::Stop).await;
            results.resize(
                results.len().max(walk.end.saturating_sub(start)),
                WriteResult::AlreadyThere,
            );
            let taken = match walk.obstacle {
                Some(Probe::Absent) => IfTaken::Keep,
                Some(Probe::Damaged) => IfTaken::Replace,
                _ => break,
            };
            let rest = &blocks[results.len()..];
            let pack = &rest[..rest.len().min(shared.pack_blocks_max(layout))];
            match self.upload(pack, taken).await {
                Some(true) => results.extend(pack.iter().map(|_| WriteResult::Written)),
                Some(false) => conflicts += 1,
                None => break,
            }
        }
        results.resize(blocks.len(), WriteResult::Failed);
        results
    }

    /// Returns whether the pack was stored, or `None` if the call failed.
    async fn upload(&self, blocks: &[Block], taken: IfTaken) -> Option<bool> {
        let Shared { clients, compressor, directory, .. } = &*self.shared;
        let mut parts = vec![Bytes::new()];
        for block in blocks {
            parts.push(value::encode(&block.spans, self.layout.seed(&block.key), compressor));
            // The other uploads on this thread must keep moving.
            tokio::task::yield_now().await;
        }
        let lengths = parts[1..].iter().map(|value| value.len() as u64);
        let header = Header::new(blocks.iter().map(|block| block.key).zip(lengths));
        parts[0] = header.encode(&self.layout);
        let (name, timing) = (self.layout.name(&blocks[0].key), compressor.begin_write());
        let create =
            clients.writes.call(self.extra_time, 1, |own| own.create(&name, &parts, taken));
        let is_stored = create.await?;
        timing.end(header.bytes_of(0..blocks.len()).end as usize);
        if is_stored {
            directory.lock().remember(&self.layout, Arc::new(header));
        }
        Some(is_stored)
    }
}
