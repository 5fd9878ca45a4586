//! What a network store must offer, so that [`RemoteTier`](super::RemoteTier) can use it.

use std::error::Error;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;

use crate::tier::Eviction;

/// The start of every name. A new format gets a new root, so that releases can share a store.
pub const ROOT: &str = "kvcache/v1/";
pub const PROBE_VALUE: &[u8] = b"probe";

/// The error is the store's own text, which may hold secrets.
pub type StoreResult<T> = Result<T, String>;

/// A client of a key-value store. It connects on first use, and its caller sets the deadlines.
#[async_trait]
pub trait Store: Send + Sync {
    /// `len` is the size that the value should have.
    async fn get(&self, name: &str, len: u64) -> StoreResult<Option<Bytes>>;

    async fn put(&self, name: &str, value: Bytes) -> StoreResult<()>;

    async fn exist(&self, names: &[String]) -> StoreResult<Vec<bool>>;

    /// Answers like [`Self::exist`], and marks the values as used if the store tracks that.
    async fn touch(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        self.exist(names).await
    }

    async fn remove(&self, name: &str) -> StoreResult<()>;

    /// Returns how many values it deleted.
    async fn remove_all(&self, prefix: &str) -> StoreResult<u64>;

    /// Checks that the store can be read. It may need no right beyond those that loads need.
    async fn probe_reads(&self) -> StoreResult<()> {
        self.get(&probe_name(0), PROBE_VALUE.len() as u64).await.map(drop)
    }

    /// Checks that the store can be written, by putting `PROBE_VALUE` under the first probe name.
    async fn probe_writes(&self) -> StoreResult<()>;
}

/// How one kind of store is best used.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    pub default_connections: usize,
    /// How many reads may share one connection.
    pub pipeline_max: usize,
    pub keys_per_query: usize,
    pub eviction: Eviction,
    /// A read of an absent block is repeated after each of these waits.
    pub absent_retry_waits: &'static [Duration],
}

pub fn probe_name(number: usize) -> String {
    format!("{ROOT}probe/{number}")
}

/// Includes the error's causes, which is where an HTTP client says what happened.
pub fn describe(error: impl Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        if !text.contains(&cause.to_string()) {
            text += &format!(": {cause}");
        }
    }
    text
}
