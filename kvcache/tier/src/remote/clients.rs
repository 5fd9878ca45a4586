//! The clients of one store, and the threads that they run on.

use std::sync::Arc;
use std::time::Duration;

use kvcache_core::ByteSize;
use kvcache_transfer::heap;

use super::buffer_limit::BufferLimit;
use super::guard::{Direction, GuardedClient};
use super::store::{Store, StoreResult};
use super::threads::Threads;
use super::{Address, AddressError, Settings};
use crate::tier::Health;

/// Deadlines assume that the store moves at least this much, over all connections together.
const SLOWEST_BYTES_PER_SECOND: f64 = 20e6;
const SEARCHES_AT_ONCE: usize = 8;
const THREADS_MAX: usize = 8;
const REMOVE_TIMEOUT: Duration = Duration::from_secs(3600);

/// Each kind of call has its own client, so that a lookup never waits behind a transfer or a touch.
pub struct Clients<S> {
    pub address: Address,
    /// The number of connections for reads.
    pub connections: usize,
    pub searches: Arc<GuardedClient<S>>,
    pub reads: Arc<GuardedClient<S>>,
    pub touches: Arc<GuardedClient<S>>,
    pub writes: Arc<GuardedClient<S>>,
    pub read_buffers: BufferLimit,
    pub write_buffers: BufferLimit,
    pub foreground: Threads,
    pub background: Threads,
}

impl<S: Store + 'static> Clients<S> {
    /// `new_store` makes a client with a given number of connections. The store need not be up yet.
    pub fn start(
        settings: &Settings,
        default_connections: usize,
        buffers: ByteSize,
        new_store: impl Fn(usize) -> StoreResult<S>,
    ) -> Result<Self, AddressError> {
        #[expect(deprecated, reason = "the provider that replaces ring takes minutes to compile")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        heap::keep_freed_buffers();
        let (address, timeout) = (&settings.address, settings.timeout);
        let connections = settings.connections.unwrap_or(default_connections);
        let unusable =
            |cause: &str| AddressError(format!("cannot be used: {}", address.scrub(cause)));
        let client = |direction, connections, timeout| {
            let store = new_store(connections).map_err(|error| unusable(&error))?;
            Ok(GuardedClient::new(store, address.clone(), direction, connections, timeout))
        };
        let threads =
            |name, count| Threads::start(name, count).map_err(|error| unusable(&error.to_string()));
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
        let clients = Self {
            searches: client(Direction::Read, SEARCHES_AT_ONCE, timeout)?,
            touches: client(Direction::Read, 1, 2 * timeout)?,
            reads: client(Direction::Read, connections, timeout)?,
            writes: client(Direction::Write, connections.div_ceil(2), 2 * timeout)?,
            read_buffers: BufferLimit::new(buffers),
            write_buffers: BufferLimit::new(buffers),
            foreground: threads("kvcache-get", cores)?,
            background: threads("kvcache-put", cores.div_ceil(2))?,
            address: address.clone(),
            connections,
        };
        for (threads, client) in
            [(&clients.foreground, &clients.searches), (&clients.background, &clients.writes)]
        {
            let check = Arc::clone(client).check();
            drop(threads.run(async {
                check.await;
                Some(())
            }));
        }
        Ok(clients)
    }

    pub fn health(&self) -> Health {
        let read_fault = self.searches.fault().or_else(|| self.reads.fault());
        Health { read_fault, write_fault: self.writes.fault() }
    }

    /// Runs a deletion of many values, which bypasses the breaker and may take long.
    pub async fn remove<F>(&self, work: F) -> Result<u64, String>
    where
        F: Future<Output = StoreResult<u64>> + Send + 'static,
    {
        let work = async { tokio::time::timeout(REMOVE_TIMEOUT, work).await.ok() };
        let result = self.background.run(work).await.ok_or("it took too long")?;
        result.map_err(|error| self.address.scrub(&error))
    }
}

/// The time that a call gets on top of the timeout, while this many bytes are on their way.
pub fn transfer_time(bytes_in_flight: u64) -> Duration {
    Duration::from_secs_f64(bytes_in_flight as f64 / SLOWEST_BYTES_PER_SECOND)
}
