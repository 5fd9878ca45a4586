//! What a store must offer, so that a tier can use it.

use std::error::Error;

use async_trait::async_trait;
use bytes::Bytes;

/// The start of every name. A new format gets a new root, so that releases can share a store.
pub const ROOT: &str = "kvcache/v1/";
pub const PROBE_VALUE: &[u8] = b"probe";

/// The error is the store's own text, which may hold secrets.
pub type StoreResult<T> = Result<T, String>;

/// A client of a store. It connects on first use, and its caller sets the deadlines.
#[async_trait]
pub trait Store: Send + Sync {
    async fn remove(&self, name: &str) -> StoreResult<()>;

    /// Returns how many values it deleted.
    async fn remove_all(&self, prefix: &str) -> StoreResult<u64>;

    /// Checks that the store can be read. It may need no right beyond those that loads need.
    async fn probe_reads(&self) -> StoreResult<()>;

    /// Checks that the store can be written. It may leave a value under the first probe name.
    async fn probe_writes(&self) -> StoreResult<()>;
}

/// A key-value store that answers quickly enough to hold each block by itself.
#[async_trait]
pub trait ValueStore: Store + 'static {
    async fn get(&self, name: &str) -> StoreResult<Option<Bytes>>;

    async fn put(&self, name: &str, value: Bytes) -> StoreResult<()>;

    async fn exist(&self, names: &[String]) -> StoreResult<Vec<bool>>;

    /// Answers like [`Self::exist`], and marks the values as used.
    async fn touch(&self, names: &[String]) -> StoreResult<Vec<bool>>;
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
