//! A connection that looks after itself, on a thread of its own.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::{Key, Namespace};
use kvcache_proto::{KEYS_PER_CALL_MAX, socket_path, v1};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::link::Link;
use crate::pool::PoolUse;
use crate::session::Session;
use crate::{Error, Lookup};

/// What a client tells the daemon about itself.
#[derive(Clone, Debug, Default)]
pub struct Identity {
    pub name: String,
    /// Set by one client of each engine, to announce the engine.
    pub namespace: Option<Namespace>,
    pub engine_capacity_tokens: u64,
}

#[derive(Debug)]
pub struct Client {
    link: Arc<Link>,
    runtime: Handle,
    _stop_on_drop: oneshot::Sender<()>,
}

impl Client {
    /// Starts connecting, and keeps trying for as long as the client lives.
    pub fn new(socket: &Path, identity: Identity) -> io::Result<Self> {
        Self::start(socket, identity, PoolUse::Lookups)
    }

    pub(crate) fn start(socket: &Path, identity: Identity, usage: PoolUse) -> io::Result<Self> {
        socket_path::validate(socket)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(1)
            .thread_name("kvcache-map")
            .build()?;
        let (stop, stopped) = oneshot::channel();
        let link = Arc::<Link>::default();
        runtime.spawn(Arc::clone(&link).maintain(socket.into(), identity, usage));
        let client = Self { link, runtime: runtime.handle().clone(), _stop_on_drop: stop };
        (std::thread::Builder::new().name("kvcache-client".into()))
            .spawn(move || runtime.block_on(stopped))?;
        Ok(client)
    }

    /// Whether a daemon is attached now, waiting at most `patience` for the first attempt.
    pub fn attached(&self, patience: Duration) -> Result<(), Error> {
        self.link.session(patience).map(drop)
    }

    /// Starts to count the leading `keys` that are hits. Keys past the limit of one call miss.
    pub fn lookup(&self, keys: &[Key]) -> Lookup {
        let lookup = Lookup::default();
        match self.session() {
            Err(error) => lookup.answer(Err(error)),
            Ok(session) => {
                let keys = &keys[..keys.len().min(KEYS_PER_CALL_MAX)];
                let joined = keys.as_flattened().to_vec().into();
                let request = v1::LookupRequest { keys: joined, ..Default::default() };
                let (pending, asked) = (lookup.clone(), keys.len());
                self.runtime.spawn(async move {
                    let reply = session.call(async move |mut rpc| rpc.lookup(request).await).await;
                    pending.answer(reply.map(|reply| asked.min(reply.hit_blocks as usize)));
                });
            }
        }
        lookup
    }

    pub(crate) fn session(&self) -> Result<Arc<Session>, Error> {
        self.link.session(Duration::ZERO)
    }

    pub(crate) fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }
}
