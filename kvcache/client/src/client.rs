//! A connection that looks after itself, on a thread of its own.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::{Key, Match, Namespace, Wanted};
use kvcache_proto::{KEYS_PER_CALL_MAX, socket_path, v1};
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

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

/// What a lookup in every tier needs to know.
#[derive(Clone, Debug, Default)]
pub struct Search {
    /// That of each part.
    pub namespaces: Vec<Namespace>,
    /// A tier that would take longer than computing at this rate is left out. Zero if unknown.
    pub prefill_tokens_per_second: f64,
    /// Another host waits for these blocks, so the remote tier must get those that it lacks.
    pub publish: bool,
    /// It goes on from an earlier search, and is not counted as another.
    pub resumes: bool,
}

#[derive(Debug)]
pub struct Client {
    link: Arc<Link>,
    runtime: Handle,
    /// Zero if unknown.
    block_tokens: u32,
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
        let block_tokens = identity.namespace.as_ref().map_or(0, |space| space.block_tokens);
        runtime.spawn(Arc::clone(&link).maintain(socket.into(), identity, usage));
        let client =
            Self { link, runtime: runtime.handle().clone(), block_tokens, _stop_on_drop: stop };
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
        self.count_hits(keys, false)
    }

    /// The same for a request that has asked before, which eviction must not learn from twice.
    pub fn lookup_again(&self, keys: &[Key]) -> Lookup {
        self.count_hits(keys, true)
    }

    /// Starts to find the longest hit that all `parts` can serve. They share the limit on keys.
    pub fn match_parts(&self, parts: &[Wanted], max_tokens: u64, repeated: bool) -> Lookup<Match> {
        let request = match_request(parts, max_tokens, repeated);
        self.ask(move |session, _| async move { Ok(call_match(&session, request).await?.0) })
    }

    /// The same in every tier. The daemon starts to read what it finds below DRAM.
    pub fn search(
        &self,
        parts: &[Wanted],
        max_tokens: u64,
        repeated: bool,
        search: Search,
    ) -> Lookup<Match> {
        let deeper = v1::Deeper {
            namespaces: search.namespaces.into_iter().map(Into::into).collect(),
            prefill_tokens_per_second: search.prefill_tokens_per_second,
            search_remote: search.resumes,
            publish: search.publish,
        };
        let mut request = match_request(parts, max_tokens, repeated);
        self.ask(move |session, lookup| async move {
            request.deeper = Some(deeper.clone());
            let (near, goes_on) = call_match(&session, request.clone()).await?;
            if !goes_on {
                return Ok(near);
            }
            lookup.note(near.clone());
            request.deeper = Some(v1::Deeper { search_remote: true, ..deeper });
            Ok(call_match(&session, request).await.map_or(near, |(far, _)| far))
        })
    }

    /// Starts to ask which blocks have come and gone since `cursor`, and where `keys` are now.
    pub fn changes(
        &self,
        cursor: Option<u64>,
        namespace: &Namespace,
        keys: &[Key],
    ) -> Lookup<v1::ChangesResponse> {
        let (namespace, locate) =
            (Some(namespace.clone().into()), keys.as_flattened().to_vec().into());
        let request = v1::ChangesRequest { cursor, locate, namespace };
        self.ask(move |session, _| async move {
            session
                .call(request, |mut rpc, request| async move { rpc.changes(request).await })
                .await
        })
    }

    /// For the daemon's metrics. It does not wait.
    pub fn report(&self, loaded_tokens: u64, saved_seconds: f64) {
        let request = v1::ReportRequest { loaded_tokens, saved_seconds };
        self.ask(move |session, _| async move {
            session.call(request, |mut rpc, request| async move { rpc.report(request).await }).await
        });
    }

    fn count_hits(&self, keys: &[Key], repeated: bool) -> Lookup {
        let asked = keys.len().min(KEYS_PER_CALL_MAX);
        let keys = keys[..asked].as_flattened().to_vec().into();
        let request =
            v1::LookupRequest { keys, repeated, block_tokens: self.block_tokens, deeper: None };
        self.ask(move |session, _| async move {
            Ok(asked.min(call_lookup(&session, request).await?.hit_blocks as usize))
        })
    }

    fn ask<T, F>(&self, call: impl FnOnce(Arc<Session>, Lookup<T>) -> F) -> Lookup<T>
    where
        T: Clone + Default + Send + 'static,
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let lookup = Lookup::default();
        match self.session().map(|session| call(session, lookup.clone())) {
            Err(error) => lookup.answer(Err(error)),
            Ok(call) => {
                let pending = lookup.clone();
                self.runtime.spawn(async move { pending.answer(call.await) });
            }
        }
        lookup
    }

    pub(crate) fn session(&self) -> Result<Arc<Session>, Error> {
        self.link.session(Duration::ZERO)
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        call: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(call)
    }

    pub(crate) fn block_on<T>(&self, call: impl Future<Output = T>) -> T {
        self.runtime.block_on(call)
    }
}

fn match_request(parts: &[Wanted], max_tokens: u64, repeated: bool) -> v1::MatchRequest {
    let keys_max = KEYS_PER_CALL_MAX / parts.len().max(1);
    let cut = |part: &Wanted| {
        Wanted { keys: &part.keys[..part.keys.len().min(keys_max)], ..*part }.into()
    };
    v1::MatchRequest { parts: parts.iter().map(cut).collect(), max_tokens, repeated, deeper: None }
}

async fn call_lookup(
    session: &Session,
    request: v1::LookupRequest,
) -> Result<v1::LookupResponse, Error> {
    session.call(request, |mut rpc, request| async move { rpc.lookup(request).await }).await
}

/// Also returns whether the remote tier may have more.
async fn call_match(session: &Session, request: v1::MatchRequest) -> Result<(Match, bool), Error> {
    let max_tokens = request.max_tokens;
    let reply =
        session.call(request, |mut rpc, request| async move { rpc.r#match(request).await }).await?;
    let blocks = reply.blocks.into_iter().map(|blocks| blocks as usize).collect();
    Ok((Match { tokens: reply.hit_tokens.min(max_tokens), blocks }, reply.remote_unsearched))
}
