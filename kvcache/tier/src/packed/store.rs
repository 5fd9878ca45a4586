//! What a store must offer to hold packs.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;

use crate::remote::store::{Store, StoreResult};
use crate::tier::Eviction;

/// Reading this much that is not needed costs less than a new connection.
const DRAIN_BYTES_MAX: usize = 64 << 10;

pub type Chunks = BoxStream<'static, StoreResult<Bytes>>;

#[async_trait]
pub trait PackStore: Store + 'static {
    const TUNING: Tuning;

    /// Starts to read the part of `range` that the object has. Returns `None` if it is absent.
    async fn open(&self, name: &str, range: Range<u64>) -> StoreResult<Option<Chunks>>;

    /// Stores the joined parts whole or not at all. Returns `false` if the name is taken.
    async fn create(&self, name: &str, parts: &[Bytes], taken: IfTaken) -> StoreResult<bool>;

    /// The names of the objects that start with `prefix`, which ends with a slash.
    fn list(&self, prefix: &str) -> BoxStream<'static, StoreResult<String>>;

    /// Marks the objects as used, in this order, if the store evicts by last use.
    async fn touch(&self, _names: &[String]) -> StoreResult<()> {
        Ok(())
    }

    /// Reads an object of version 1, which holds a single block and should have this size.
    async fn get_single(&self, _name: &str, _len: u64) -> StoreResult<Option<Bytes>> {
        Ok(None)
    }

    /// Says for each name whether the store has an object of version 1.
    async fn have_singles(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        Ok(vec![false; names.len()])
    }

    /// The store's size and the bytes in use, if kvcache is what keeps it within that size.
    fn space(&self) -> Option<(u64, u64)> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfTaken {
    Keep,
    Replace,
}

/// How one kind of store is best used.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub default_connections: usize,
    pub eviction: Eviction,
    /// A read of an absent block is repeated after each of these waits.
    pub absent_retry_waits: &'static [Duration],
}

/// The bytes of a read, as they arrive.
pub struct Body {
    chunks: Chunks,
    pending: Bytes,
    /// How long the store may be silent.
    wait_max: Duration,
}

impl Body {
    pub fn new(chunks: Chunks, wait_max: Duration) -> Self {
        Self { chunks, pending: Bytes::new(), wait_max }
    }

    /// Returns `None` if the object ends before `len` bytes.
    pub async fn take(&mut self, len: usize) -> StoreResult<Option<Bytes>> {
        let mut joined = BytesMut::new();
        while joined.len() < len {
            if self.pending.is_empty() {
                let next = tokio::time::timeout(self.wait_max, self.chunks.next()).await;
                let next = next.map_err(|_| format!("no answer within {:.1?}", self.wait_max))?;
                let Some(chunk) = next else { return Ok(None) };
                self.pending = chunk?;
            }
            let piece = self.pending.split_to(self.pending.len().min(len - joined.len()));
            if piece.len() == len {
                return Ok(Some(piece));
            }
            joined.reserve(len - joined.len());
            joined.extend_from_slice(&piece);
        }
        Ok(Some(joined.freeze()))
    }

    /// Reads a short rest, so that the connection can be used again.
    pub async fn close(mut self) {
        let _ = self.take(DRAIN_BYTES_MAX).await;
    }
}
