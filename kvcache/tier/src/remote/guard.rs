//! Guards the calls to a store with a concurrency limit, deadlines, retries and a circuit breaker.
//!
//! While the breaker is open, calls fail at once. A probe in the background closes it, so that no
//! request pays for finding out that the store is still down.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder, Retryable};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::address::Address;
use super::store::{Store, StoreResult, probe_name};

/// A call takes all of a connection's permits, or a share of them if it is pipelined.
const PERMITS_PER_CONNECTION: usize = 16;
const RETRIES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(5))
    .with_factor(10.0)
    .with_max_times(2);
const PROBES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times();
/// The breaker opens after this many failed calls in a row, even if the store answers probes.
const FAILURES_MAX: u32 = 3;

/// A store that is full or read-only can still be read, so reads and writes have separate breakers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

pub struct GuardedClient<S> {
    pub store: S,
    address: Address,
    direction: Direction,
    permits: Semaphore,
    timeout: Duration,
    failures_in_a_row: AtomicU32,
    /// The reason that the breaker is open.
    fault: Mutex<Option<String>>,
}

enum Failure {
    BreakerOpen,
    Error(String),
    Late { probe_succeeded: bool },
}

impl<S: Store + 'static> GuardedClient<S> {
    pub fn new(
        store: S,
        address: Address,
        direction: Direction,
        connections: usize,
        timeout: Duration,
    ) -> Arc<Self> {
        let permits = Semaphore::new(connections * PERMITS_PER_CONNECTION);
        let (failures_in_a_row, fault) = Default::default();
        Arc::new(Self { store, address, direction, permits, timeout, failures_in_a_row, fault })
    }

    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    /// Returns `None` if the call failed. Up to `pipeline` such calls may share a connection.
    ///
    /// Each attempt gets the client's timeout plus `extra_time`, from when a connection is free.
    pub async fn call<'a, T>(
        self: &'a Arc<Self>,
        extra_time: Duration,
        pipeline: usize,
        request: impl Fn(&'a S) -> BoxFuture<'a, StoreResult<T>>,
    ) -> Option<T> {
        let permits = PERMITS_PER_CONNECTION.div_ceil(pipeline) as u32;
        let _permits = self.permits.acquire_many(permits).await.ok()?;
        let (deadline, mut was_late) = (self.timeout + extra_time, false);
        // A late call is repeated only once, and only if the store answers other calls.
        let is_worth_retrying = |failure: &Failure| match failure {
            Failure::Error(_) => true,
            Failure::Late { probe_succeeded: true } => !std::mem::replace(&mut was_late, true),
            Failure::Late { .. } | Failure::BreakerOpen => false,
        };
        let attempt = || self.attempt(deadline, request(&self.store));
        let (cause, is_store_up) = match attempt.retry(RETRIES).when(is_worth_retrying).await {
            Ok(answer) => {
                self.failures_in_a_row.store(0, Ordering::Relaxed);
                return Some(answer);
            }
            Err(Failure::BreakerOpen) => return None,
            Err(Failure::Error(error)) => {
                (error, matches!(timeout(self.timeout, self.probe()).await, Ok(Ok(()))))
            }
            Err(Failure::Late { probe_succeeded }) => {
                (format!("no answer within {deadline:.1?}"), probe_succeeded)
            }
        };
        let failures = self.failures_in_a_row.fetch_add(1, Ordering::Relaxed) + 1;
        if (!is_store_up || failures >= FAILURES_MAX)
            && self.fault.lock().replace(self.address.scrub(&cause)).is_none()
        {
            tokio::spawn(Self::probe_until_healthy(Arc::downgrade(self)));
        }
        None
    }

    /// Opens the breaker now if the store is down, instead of at the first request.
    pub async fn check(self: Arc<Self>) {
        self.call(self.timeout, 1, |_| Box::pin(self.probe())).await;
    }

    async fn attempt<T>(
        &self,
        deadline: Duration,
        request: BoxFuture<'_, StoreResult<T>>,
    ) -> Result<T, Failure> {
        if self.fault.lock().is_some() {
            return Err(Failure::BreakerOpen);
        }
        // One slow call says little about the store, so a probe runs during its second half.
        let mut probe_succeeded = false;
        let probe = async {
            sleep(deadline / 2).await;
            probe_succeeded = self.probe().await.is_ok();
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = timeout(deadline, request) => answer,
            never = probe => never,
        };
        answer.map_err(|_| Failure::Late { probe_succeeded })?.map_err(Failure::Error)
    }

    async fn probe(&self) -> StoreResult<()> {
        if self.direction == Direction::Read {
            return self.store.probe_reads().await;
        }
        self.store.probe_writes().await?;
        // Without the right to delete, the probe's five bytes stay in the store.
        let _ = self.store.remove(&probe_name(0)).await;
        Ok(())
    }

    async fn probe_until_healthy(client: Weak<Self>) {
        for wait in PROBES.build() {
            sleep(wait).await;
            let Some(client) = client.upgrade() else { return };
            match timeout(client.timeout, client.probe()).await {
                Ok(Ok(())) => {
                    client.failures_in_a_row.store(0, Ordering::Relaxed);
                    return *client.fault.lock() = None;
                }
                Ok(Err(error)) => *client.fault.lock() = Some(client.address.scrub(&error)),
                Err(_) => {}
            }
        }
    }
}
