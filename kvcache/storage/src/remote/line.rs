//! Calls to a store, with a limit on how many run at once, deadlines, retries and a circuit breaker.
//!
//! While the breaker is open calls fail at once. A probe in the background closes it, so that no
//! request pays for finding out that the store is still down.

use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::nodes::Nodes;
use super::store::Store;

pub const PIPELINE_MAX: usize = 16;
const RETRY_WAITS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(50)];
/// Calls that may fail in a row, while the store still answers a probe.
const FAILURES_MAX: u32 = 3;
const PROBE_VALUE: &[u8] = b"probe";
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
    /// Since a call last succeeded.
    failures: AtomicU32,
    /// Why the breaker is open.
    fault: Mutex<Option<String>>,
}

impl Line {
    pub fn new(
        address: &Address,
        nodes: &Arc<Nodes>,
        way: Way,
        connections: usize,
        patience: Duration,
    ) -> Result<Arc<Self>, String> {
        let store = Store::new(address, Arc::clone(nodes), connections)
            .map_err(|error| address.scrub(&error))?;
        let (address, permits, fault) =
            (address.clone(), Semaphore::new(connections * PIPELINE_MAX), Mutex::default());
        Ok(Arc::new(Self { store, address, way, permits, patience, failures: 0.into(), fault }))
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    pub fn is_up(&self) -> bool {
        self.fault.lock().is_none()
    }

    /// `None` if it failed. Its deadline is the line's patience and `allowance`, and starts with
    /// its turn. A call that misses that is tried once more, if the store answers others.
    /// `pipeline` such calls may share a connection.
    pub async fn call<'a, T>(
        self: &'a Arc<Self>,
        allowance: Duration,
        pipeline: usize,
        attempt: impl Fn(&'a Store) -> Attempt<'a, T>,
    ) -> Option<T> {
        let _turn = self.permits.acquire_many(PIPELINE_MAX.div_ceil(pipeline) as u32).await.ok()?;
        let (deadline, mut waits) = (self.patience + allowance, RETRY_WAITS.into_iter());
        let mut was_late = false;
        while self.is_up() {
            // One slow call says little of the store, so a probe runs beside its second half.
            let mut store_answers = false;
            let watch = async {
                sleep(deadline / 2).await;
                store_answers = probe(&self.store, self.way).await.is_ok();
                std::future::pending().await
            };
            let answer = async {
                tokio::select! {
                    answer = attempt(&self.store) => answer,
                    never = watch => never,
                }
            };
            let cause = match (timeout(deadline, answer).await, waits.next()) {
                (Ok(Ok(answer)), _) => {
                    self.failures.store(0, Ordering::Relaxed);
                    return Some(answer);
                }
                (Ok(Err(_)), Some(wait)) => {
                    sleep(wait).await;
                    continue;
                }
                (Ok(Err(error)), None) => {
                    let probed = timeout(self.patience, probe(&self.store, self.way)).await;
                    store_answers = matches!(probed, Ok(Ok(())));
                    error
                }
                (Err(_), _) if store_answers && !std::mem::replace(&mut was_late, true) => continue,
                (Err(_), _) => format!("no answer within {deadline:.1?}"),
            };
            if !store_answers || self.failures.fetch_add(1, Ordering::Relaxed) + 1 >= FAILURES_MAX {
                self.open_breaker(&cause);
            }
            break;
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
                Ok(Ok(())) => {
                    line.failures.store(0, Ordering::Relaxed);
                    return *line.fault.lock() = None;
                }
                Ok(Err(error)) => *line.fault.lock() = Some(line.address.scrub(&error)),
                Err(_) => {}
            }
            wait = PROBE_WAIT_MAX.min(2 * wait);
        }
    }
}

/// It needs no right that loads and stores do not.
async fn probe(store: &Store, way: Way) -> Result<(), String> {
    let name = |turn: usize| format!("{}probe/{turn}", super::ROOT);
    let (first, len) = (name(0), PROBE_VALUE.len() as u64);
    if matches!(store, Store::Valkey(_)) {
        // Several names, so that in a cluster it is likely to reach every node.
        store.exist(&Vec::from_iter((0..32).map(name)), false).await?;
    }
    if way == Way::Read {
        return store.get(&first, len).await.map(drop);
    }
    store.put(&first, Bytes::from_static(PROBE_VALUE)).await?;
    // Only an object that is known to be there shows whether "access denied" means absent.
    if matches!(store, Store::S3(_)) && store.get(&first, len).await?.is_none() {
        return Err("it needs s3:GetObject, since it cannot read what it has written".into());
    }
    let _ = store.remove(&first).await; // Without that right, the five bytes stay.
    Ok(())
}
