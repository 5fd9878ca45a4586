//! Valkey and Redis, as one server or as a cluster.

mod connections;
mod nodes;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use kvcache_core::ByteSize;
use redis::{RedisError, RedisResult, Value, cmd};

use self::connections::ConnectionPool;
use crate::remote::store::{PROBE_VALUE, Store, StoreResult, ValueStore, describe, probe_name};
use crate::remote::value_names::is_marker;
use crate::remote::value_tier::ValueTier;
use crate::remote::{AddressError, Settings};

const KEYS_PER_SCAN: usize = 1000;
/// A probe asks for this many names, so that it is likely to reach every node of a cluster.
const PROBE_NAMES: usize = 32;

pub fn create(settings: &Settings, buffers: ByteSize) -> Result<ValueTier<Valkey>, AddressError> {
    let nodes = Arc::default();
    ValueTier::start(settings, buffers, |count| {
        let pool = ConnectionPool::new(&settings.address, Arc::clone(&nodes), count);
        Ok(Valkey { pool: pool.map_err(describe)?, may_touch: true.into() })
    })
}

pub struct Valkey {
    pool: ConnectionPool,
    may_touch: AtomicBool,
}

impl Valkey {
    async fn for_each(&self, verb: &str, names: &[String]) -> RedisResult<Vec<bool>> {
        self.pool.with(async |connection| connection.for_each(verb, names).await).await
    }

    async fn reach_every_node(&self) -> StoreResult<()> {
        self.exist(&Vec::from_iter((0..PROBE_NAMES).map(probe_name))).await.map(drop)
    }

    /// `prefix` must have no character that is special in a glob pattern.
    async fn scan_and_unlink(&self, prefix: &str) -> RedisResult<u64> {
        let (mut connection, mut removed) = (self.pool.connect().await?, 0);
        for slot in connection.one_slot_of_each_range().await? {
            let mut cursor = Some(0);
            while let Some(from) = cursor {
                let mut scan = cmd("SCAN");
                scan.arg(from).arg("MATCH").arg(format!("{prefix}*"));
                scan.arg("COUNT").arg(KEYS_PER_SCAN);
                let (next, names): (u64, Vec<String>) = connection.query_owner(slot, scan).await?;
                let unlinked = connection.for_each("UNLINK", &names).await?;
                let blocks = names.iter().zip(unlinked).filter(|(name, _)| !is_marker(name));
                removed += blocks.map(|(_, was_there)| u64::from(was_there)).sum::<u64>();
                cursor = Some(next).filter(|&next| next != 0);
            }
        }
        Ok(removed)
    }
}

/// A `MOVED` reply means that the server is in a cluster, but refused `CLUSTER SLOTS`.
fn describe_query_error(error: RedisError) -> String {
    match describe(error) {
        text if text.to_uppercase().contains("MOVED") => format!("it needs CLUSTER SLOTS: {text}"),
        text => text,
    }
}

fn is_not_allowed(error: &RedisError) -> bool {
    ["NOPERM", "NoPerm", "unknown command"].iter().any(|text| error.to_string().contains(text))
}

#[async_trait]
impl ValueStore for Valkey {
    async fn get(&self, name: &str) -> StoreResult<Option<Bytes>> {
        let get = self.pool.with(async |connection| connection.query(cmd("GET").arg(name)).await);
        let value = get.await.map_err(describe)?;
        Ok(if let Value::BulkString(bytes) = value { Some(bytes.into()) } else { None })
    }

    async fn put(&self, name: &str, value: Bytes) -> StoreResult<()> {
        let mut set = cmd("SET");
        set.arg(name).arg(&value[..]);
        self.pool.with(async |connection| connection.query(&set).await).await.map_err(describe)
    }

    async fn exist(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        self.for_each("EXISTS", names).await.map_err(describe_query_error)
    }

    async fn touch(&self, names: &[String]) -> StoreResult<Vec<bool>> {
        if self.may_touch.load(Ordering::Relaxed) {
            match self.for_each("TOUCH", names).await {
                Err(error) if is_not_allowed(&error) => {
                    self.may_touch.store(false, Ordering::Relaxed);
                    tracing::warn!(
                        "the remote store does not allow TOUCH, so it may evict blocks that are \
                         in use here, which are then sent again"
                    );
                }
                result => return result.map_err(describe_query_error),
            }
        }
        self.exist(names).await
    }
}

#[async_trait]
impl Store for Valkey {
    async fn remove(&self, name: &str) -> StoreResult<()> {
        self.for_each("UNLINK", &[name.into()]).await.map(drop).map_err(describe)
    }

    async fn remove_all(&self, prefix: &str) -> StoreResult<u64> {
        self.scan_and_unlink(prefix).await.map_err(describe)
    }

    async fn probe_reads(&self) -> StoreResult<()> {
        self.reach_every_node().await?;
        self.get(&probe_name(0)).await.map(drop)
    }

    async fn probe_writes(&self) -> StoreResult<()> {
        self.reach_every_node().await?;
        self.put(&probe_name(0), PROBE_VALUE.into()).await
    }
}
