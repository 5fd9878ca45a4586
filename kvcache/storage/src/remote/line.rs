//! Calls to a store, with a limit on how many run at once, deadlines, retries and a circuit breaker.
//!
//! While the breaker is open calls fail at once. A probe in the background closes it, so that no
//! request pays for finding out that the store is still down.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::store::Store;

pub const PIPELINE_MAX: usize = 16;
const RETRY_WAITS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];
const FIRST_PROBE_WAIT: Duration = Duration::from_millis(100);
const PROBE_WAIT_MAX: Duration = Duration::from_secs(2);

pub type Attempt<'a, T> = Pin<Box<dyn Future<Output = Result<T, String>> + Send + 'a>>;

/// A store that is full or read-only can still be read, so each way has a breaker of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Read,
    Write,
}

pub struct Line {
    pub store: Store,
    address: Address,
    way: Way,
    permits: Semaphore,
    patience: Duration,
    /// Why the breaker is open.
    fault: Mutex<Option<String>>,
}

impl Line {
    pub fn new(
        address: &Address,
        way: Way,
        connections: usize,
        patience: Duration,
    ) -> Result<Arc<Self>, String> {
        let store = Store::new(address, connections).map_err(|error| address.scrub(&error))?;
        let (address, permits, fault) =
            (address.clone(), Semaphore::new(connections * PIPELINE_MAX), Mutex::default());
        Ok(Arc::new(Self { store, address, way, permits, patience, fault }))
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.fault.lock().is_none()
    }

    /// `None` if it failed. Its deadline is the line's patience and `allowance`, and starts with
    /// its turn. A call that misses that is not tried again. `pipeline` such calls may share a
    /// connection.
    pub async fn call<'a, T>(
        self: &'a Arc<Self>,
        allowance: Duration,
        pipeline: usize,
        attempt: impl Fn(&'a Store) -> Attempt<'a, T>,
    ) -> Option<T> {
        let _turn = self.permits.acquire_many(PIPELINE_MAX.div_ceil(pipeline) as u32).await.ok()?;
        let (deadline, mut waits) = (self.patience + allowance, RETRY_WAITS.into_iter());
        while self.is_up() {
            match (timeout(deadline, attempt(&self.store)).await, waits.next()) {
                (Ok(Ok(answer)), _) => return Some(answer),
                (Ok(Err(_)), Some(wait)) => sleep(wait).await,
                (Ok(Err(error)), None) => self.open_breaker(&error),
                (Err(_), _) => self.open_breaker(&format!("no answer within {deadline:.1?}")),
            }
        }
        None
    }

    /// Finds out now whether the store is there.
    pub async fn check(self: Arc<Self>) {
        self.call(self.patience, 1, |store| Box::pin(probe(store, self.way))).await;
    }

    fn open_breaker(self: &Arc<Self>, cause: &str) {
        if self.fault.lock().replace(self.address.scrub(cause)).is_none() {
            tokio::spawn(Self::close_when_mended(Arc::downgrade(self)));
        }
    }

    async fn close_when_mended(line: Weak<Self>) {
        let mut wait = FIRST_PROBE_WAIT;
        loop {
            sleep(wait).await;
            let Some(line) = line.upgrade() else { return };
            match timeout(line.patience, probe(&line.store, line.way)).await {
                Ok(Ok(())) => return *line.fault.lock() = None,
                Ok(Err(error)) => *line.fault.lock() = Some(line.address.scrub(&error)),
                Err(_) => {}
            }
            wait = PROBE_WAIT_MAX.min(2 * wait);
        }
    }
}

/// Several names, so that in a cluster it is likely to reach every node.
async fn probe(store: &Store, way: Way) -> Result<(), String> {
    let count = if matches!(store, Store::Valkey(_)) { 32 } else { 1 };
    let names: Vec<_> = (0..count).map(|turn| format!("{}probe/{turn}", super::ROOT)).collect();
    store.exist(&names).await?;
    if way == Way::Write {
        store.put(&names[0], Bytes::from_static(b"probe")).await?;
        store.remove(&names[0]).await?;
    }
    Ok(())
}
