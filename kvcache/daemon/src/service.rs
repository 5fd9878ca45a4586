//! The gRPC service: parses each call, and hands it to the core.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{ByteSize, Error, Match, Namespace, SparseGrant, Wanted};
use kvcache_proto::v1::{self, kv_cache_server::KvCache};
use kvcache_proto::{PROTOCOL_VERSION, VersionMismatch, parse_keys};
use tonic::{Code, Request, Response, Status};

use crate::journal;
use crate::session::{REFUSED, SESSIONS_MAX};
use crate::state::State;
use crate::tiers::{self, Asked, Search};

const CLIENT_NAME_BYTES_MAX: usize = 256;
/// A lane's other jobs wait for as long.
const GRANT_PATIENCE: Duration = Duration::from_millis(5);

pub(crate) type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
pub(crate) struct Service(pub Arc<State>);

pub(crate) fn refusal(error: Error) -> Status {
    let code = match error {
        Error::UnknownClient | Error::NamespaceConflict => Code::FailedPrecondition,
        Error::UnknownLease(_) => Code::NotFound,
        Error::TooManyLeases
        | Error::TooManyNamespaces
        | Error::TooManyPins
        | Error::PinsTooLarge { .. }
        | Error::TooManyQuotas => Code::ResourceExhausted,
        Error::InvalidNamespace(_) | Error::NoSuchShard { .. } | Error::BrokenChain => {
            Code::InvalidArgument
        }
    };
    Status::new(code, error.to_string())
}

fn announce_engine(name: &str, namespace: &Namespace, engine_tokens: u64, dram: ByteSize) {
    let tokens = namespace.capacity_tokens(dram.0);
    tracing::info!(
        "engine {name:?} attached: model {:?}, {} bytes per token over {} rank(s), {} tokens per \
         block; the {dram} pool, for all ranks together, holds {tokens} tokens",
        namespace.model,
        namespace.bytes_per_token(),
        namespace.shard_bytes.len(),
        namespace.block_tokens,
    );
    if tokens < engine_tokens {
        tracing::warn!(
            "the pool holds fewer tokens ({tokens}) than the own cache of engine {name:?} \
             ({engine_tokens}), so it will seldom have what the engine lost: raise --dram"
        );
    }
}

impl Service {
    /// Goes on from `in_dram` if the caller asks for that. Also returns `remote_unsearched`.
    async fn search(
        &self,
        parts: &[Wanted<'_>],
        max_tokens: u64,
        deeper: Option<&v1::Deeper>,
        in_dram: impl FnOnce() -> Match,
    ) -> Result<(Match, bool), Status> {
        let (state, started) = (&self.0, Instant::now());
        let answer = match deeper {
            None => (in_dram(), false),
            Some(options) => {
                let namespaces = &options.parse_namespaces(parts)?;
                let search = Search { parts, namespaces, max_tokens, options };
                if options.search_remote {
                    let in_dram = state.cache.lock().match_below(parts, max_tokens, |_, _| false);
                    return Ok(tiers::deepen(state, &search, in_dram).await);
                }
                tiers::deepen(state, &search, in_dram()).await
            }
        };
        state.figures.lock().time("lookup", started.elapsed());
        Ok(answer)
    }

    async fn begin(
        &self,
        step: &'static str,
        is_sparse: bool,
        request: &v1::BeginRequest,
    ) -> Result<v1::BeginSparseStoreResponse, Status> {
        let (state, namespace) = (&self.0, request.parse_namespace()?);
        let (client, shard, keys) =
            (request.session, request.shard as usize, parse_keys(&request.keys)?);
        let asked = Asked { client, namespace, shard, keys, is_sparse, is_tiered: request.tiered };
        let parent = (step == "store").then(|| request.parse_parent()).transpose()?;
        let attempt = || match &parent {
            Some(parent) => tiers::begin_store(state, &asked, parent),
            None => tiers::begin_load(state, &asked, state.gpu(&request.gpu))
                .map(|(grant, more)| (SparseGrant { grant, places: Vec::new() }, more)),
        };
        let (mut granted, mut more) = attempt().map_err(refusal)?;
        if more && request.wait && granted.grant.skipped + granted.grant.blocks == 0 {
            let _ = tokio::time::timeout(GRANT_PATIENCE, state.tiers.progress.notified()).await;
            (granted, more) = attempt().map_err(refusal)?;
        }
        if let (Some(lease), Some(mut client)) =
            (granted.grant.lease, state.clients.get_mut(&client))
        {
            client.leases.insert(lease, (step, Instant::now()));
        }
        let grant = Some(v1::BeginResponse { more, ..granted.grant.into() });
        Ok(v1::BeginSparseStoreResponse { grant, places: granted.places })
    }

    async fn begin_run(
        &self,
        step: &'static str,
        is_sparse: bool,
        request: &v1::BeginRequest,
    ) -> Reply<v1::BeginResponse> {
        Ok(Response::new(self.begin(step, is_sparse, request).await?.grant.unwrap_or_default()))
    }
}

#[tonic::async_trait]
impl KvCache for Service {
    async fn attach(&self, request: Request<v1::AttachRequest>) -> Reply<v1::AttachResponse> {
        let (state, request) = (&self.0, request.into_inner());
        if request.protocol_version != PROTOCOL_VERSION {
            let mismatch =
                VersionMismatch { client: request.protocol_version, daemon: PROTOCOL_VERSION };
            tracing::warn!("refused a client: {mismatch}");
            return Err(Status::failed_precondition(mismatch.to_string()));
        }
        if request.name.len() > CLIENT_NAME_BYTES_MAX {
            let fault = format!("the client name is longer than {CLIENT_NAME_BYTES_MAX} bytes");
            return Err(Status::invalid_argument(fault));
        }
        let namespace = request.namespace.as_ref().map(v1::Namespace::parse).transpose()?;
        let gpu = match state.clients.get_mut(&request.session) {
            Some(mut client) => {
                (client.name, client.namespace) = (request.name.clone(), namespace.clone());
                client.drops_segments = request.drops_segments;
                let gpu = state.gpu(&request.gpu).filter(|_| client.gpu.is_none());
                client.gpu = client.gpu.or(gpu);
                gpu
            }
            None if request.session == REFUSED && state.clients.len() >= SESSIONS_MAX => {
                let fault = format!("it has {SESSIONS_MAX} sessions already, which is its limit");
                return Err(Status::resource_exhausted(fault));
            }
            None => return Err(refusal(Error::UnknownClient)),
        };
        if !state.gpus.is_empty() && !request.gpu.is_empty() && gpu.is_none() {
            tracing::warn!("client {:?} is on a GPU that has no HBM pool", request.name);
        }
        // Its session may now have more to send.
        state.pool.send_modify(|_| {});
        match &namespace {
            Some(namespace) => {
                announce_engine(
                    &request.name,
                    namespace,
                    request.engine_capacity_tokens,
                    state.dram(),
                );
            }
            None => tracing::info!("client {:?} attached", request.name),
        }
        Ok(Response::new(v1::AttachResponse {
            pool_epoch: state.pool_epoch,
            capacity_bytes: state.dram().0,
            hbm_segments: gpu.map(|gpu| state.gpus[gpu].describe()).unwrap_or_default(),
        }))
    }

    async fn lookup(&self, request: Request<v1::LookupRequest>) -> Reply<v1::LookupResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let (keys, deeper) = (parse_keys(&request.keys)?, request.deeper.as_ref());
        let stated = deeper.and_then(|deeper| Some(deeper.namespaces.first()?.block_tokens));
        let stated = NonZeroU32::new(stated.unwrap_or(request.block_tokens));
        let block_tokens = stated.unwrap_or(NonZeroU32::MIN);
        let in_dram = || {
            let hit = if request.repeated {
                state.cache.lock().lookup_again(keys, state.uptime())
            } else {
                if let Some(recorder) = &state.recorder {
                    recorder
                        .record(keys, stated.map(u32::from).or_else(|| state.usual_block_tokens()));
                }
                state.cache.lock().lookup(keys, state.uptime())
            };
            Match { tokens: hit as u64 * u64::from(block_tokens.get()), blocks: vec![hit] }
        };
        let parts = [Wanted { keys, block_tokens, reach_tokens: None }];
        let (hit, remote_unsearched) = self.search(&parts, u64::MAX, deeper, in_dram).await?;
        Ok(Response::new(v1::LookupResponse {
            hit_blocks: hit.blocks[0] as u32,
            remote_unsearched,
        }))
    }

    async fn r#match(&self, request: Request<v1::MatchRequest>) -> Reply<v1::MatchResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let (parts, max_tokens) = (request.parse_parts()?, request.max_tokens);
        let in_dram = || {
            if let (Some(recorder), false) = (&state.recorder, request.repeated) {
                recorder.record(parts[0].keys, Some(parts[0].block_tokens.get()));
            }
            state.cache.lock().match_parts(&parts, max_tokens, request.repeated, state.uptime())
        };
        let (hit, remote_unsearched) =
            self.search(&parts, max_tokens, request.deeper.as_ref(), in_dram).await?;
        let blocks = hit.blocks.into_iter().map(|blocks| blocks as u32).collect();
        Ok(Response::new(v1::MatchResponse { hit_tokens: hit.tokens, blocks, remote_unsearched }))
    }

    async fn begin_load(&self, request: Request<v1::BeginRequest>) -> Reply<v1::BeginResponse> {
        self.begin_run("load", false, request.get_ref()).await
    }

    async fn begin_store(&self, request: Request<v1::BeginRequest>) -> Reply<v1::BeginResponse> {
        self.begin_run("store", false, request.get_ref()).await
    }

    async fn begin_sparse_load(
        &self,
        request: Request<v1::BeginRequest>,
    ) -> Reply<v1::BeginResponse> {
        self.begin_run("load", true, request.get_ref()).await
    }

    async fn begin_sparse_store(
        &self,
        request: Request<v1::BeginRequest>,
    ) -> Reply<v1::BeginSparseStoreResponse> {
        self.begin("store", true, request.get_ref()).await.map(Response::new)
    }

    async fn finish(&self, request: Request<v1::FinishRequest>) -> Reply<v1::FinishResponse> {
        let (state, v1::FinishRequest { session, lease, copied }) = (&self.0, request.into_inner());
        let mut cache = state.cache.lock();
        cache.finish(session, lease, copied).map_err(refusal)?;
        tiers::queue_completed(state, &mut cache);
        drop(cache);
        let given = state.clients.get_mut(&session).and_then(|mut own| own.leases.remove(&lease));
        if let Some((step, since)) = given.filter(|_| copied) {
            state.figures.lock().time(step, since.elapsed());
        }
        Ok(Response::new(v1::FinishResponse {}))
    }

    async fn changes(&self, request: Request<v1::ChangesRequest>) -> Reply<v1::ChangesResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let keys = parse_keys(&request.locate)?;
        let namespace = request.namespace.as_ref().map(v1::Namespace::parse).transpose()?;
        if namespace.is_none() && !keys.is_empty() {
            return Err(Status::invalid_argument("namespace is missing"));
        }
        if state.tiers.each().any(|tier| tier.is_opening()) {
            return Err(Status::failed_precondition("the disk tier is still being opened"));
        }
        let locate = namespace.as_ref().map(|namespace| (namespace, keys));
        Ok(Response::new(journal::read(state, request.cursor, locate).await))
    }

    async fn report(&self, request: Request<v1::ReportRequest>) -> Reply<v1::ReportResponse> {
        let v1::ReportRequest { loaded_tokens, saved_seconds } = request.into_inner();
        if !(0.0..1e9).contains(&saved_seconds) {
            return Err(Status::invalid_argument("saved_seconds is not a length of time"));
        }
        let mut figures = self.0.figures.lock();
        figures.loaded_tokens = figures.loaded_tokens.saturating_add(loaded_tokens);
        figures.saved_seconds += saved_seconds;
        Ok(Response::new(v1::ReportResponse {}))
    }

    async fn status(&self, _: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        Ok(Response::new(crate::status::report(&self.0)))
    }
}
