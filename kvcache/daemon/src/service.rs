//! The gRPC service: parses each call, and hands it to the core.

use std::sync::Arc;

use kvcache_core::{ByteSize, Error, Namespace};
use kvcache_proto::v1::{self, kv_cache_server::KvCache};
use kvcache_proto::{PROTOCOL_VERSION, VersionMismatch, parse_keys};
use tonic::{Code, Request, Response, Status};

use crate::state::State;

const CLIENT_NAME_BYTES_MAX: usize = 256;

type Reply<T> = Result<Response<T>, Status>;

#[derive(Debug)]
pub(crate) struct Service(pub Arc<State>);

fn refusal(error: Error) -> Status {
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
                state.gpu(&request.gpu).filter(|&gpu| client.gpu.set(gpu).is_ok())
            }
            None => return Err(refusal(Error::UnknownClient)),
        };
        if !state.gpus.is_empty() && !request.gpu.is_empty() && gpu.is_none() {
            tracing::warn!("client {:?} is on a GPU that has no HBM pool", request.name);
        }
        let hbm_segments = gpu
            .iter()
            .flat_map(|&gpu| &state.gpus[gpu].segments)
            .map(|segment| v1::HbmSegment { bytes: segment.size() as u64, stamp: segment.stamp() });
        match &namespace {
            Some(namespace) => {
                announce_engine(
                    &request.name,
                    namespace,
                    request.engine_capacity_tokens,
                    state.dram,
                );
            }
            None => tracing::info!("client {:?} attached", request.name),
        }
        Ok(Response::new(v1::AttachResponse {
            pool_epoch: state.pool_epoch,
            capacity_bytes: state.dram.0,
            hbm_segments: hbm_segments.collect(),
        }))
    }

    async fn lookup(&self, request: Request<v1::LookupRequest>) -> Reply<v1::LookupResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let (keys, now) = (parse_keys(&request.keys)?, state.uptime());
        let hit = if request.repeated {
            state.cache.lock().lookup_again(keys, now)
        } else {
            if let Some(recorder) = &state.recorder {
                let stated = Some(request.block_tokens).filter(|&tokens| tokens > 0);
                recorder.record(keys, stated.or_else(|| state.usual_block_tokens()));
            }
            state.cache.lock().lookup(keys, now)
        };
        Ok(Response::new(v1::LookupResponse { hit_blocks: hit as u32 }))
    }

    async fn begin_load(&self, request: Request<v1::BeginRequest>) -> Reply<v1::BeginResponse> {
        let request = request.get_ref();
        let (namespace, keys) = (request.parse_namespace()?, parse_keys(&request.keys)?);
        let (shard, gpu) = (request.shard as usize, self.0.gpu(&request.gpu));
        let grant =
            self.0.cache.lock().begin_load_on(gpu, request.session, &namespace, shard, keys);
        Ok(Response::new(grant.map_err(refusal)?.into()))
    }

    async fn begin_store(&self, request: Request<v1::BeginRequest>) -> Reply<v1::BeginResponse> {
        let request = request.get_ref();
        let (namespace, keys) = (request.parse_namespace()?, parse_keys(&request.keys)?);
        let (shard, parent, now) =
            (request.shard as usize, request.parse_parent()?, self.0.uptime());
        let grant =
            self.0.cache.lock().begin_store(request.session, &namespace, shard, &parent, keys, now);
        Ok(Response::new(grant.map_err(refusal)?.into()))
    }

    async fn r#match(&self, request: Request<v1::MatchRequest>) -> Reply<v1::MatchResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let parts = request.parse_parts()?;
        if let (Some(recorder), Some(first), false) =
            (&state.recorder, parts.first(), request.repeated)
        {
            recorder.record(first.keys, Some(first.block_tokens.get()));
        }
        let now = state.uptime();
        let hit = state.cache.lock().match_parts(&parts, request.max_tokens, request.repeated, now);
        let blocks = hit.blocks.into_iter().map(|blocks| blocks as u32).collect();
        Ok(Response::new(v1::MatchResponse { hit_tokens: hit.tokens, blocks }))
    }

    async fn begin_sparse_load(
        &self,
        request: Request<v1::BeginRequest>,
    ) -> Reply<v1::BeginResponse> {
        let request = request.get_ref();
        let (namespace, keys) = (request.parse_namespace()?, parse_keys(&request.keys)?);
        let (shard, gpu) = (request.shard as usize, self.0.gpu(&request.gpu));
        let grant =
            self.0.cache.lock().begin_sparse_load(gpu, request.session, &namespace, shard, keys);
        Ok(Response::new(grant.map_err(refusal)?.into()))
    }

    async fn begin_sparse_store(
        &self,
        request: Request<v1::BeginRequest>,
    ) -> Reply<v1::BeginSparseStoreResponse> {
        let (state, request) = (&self.0, request.get_ref());
        let (namespace, keys) = (request.parse_namespace()?, parse_keys(&request.keys)?);
        let (client, shard, anchor) =
            (request.session, request.shard as usize, request.parse_parent()?);
        let now = state.uptime();
        let grant =
            state.cache.lock().begin_sparse_store(client, &namespace, shard, &anchor, keys, now);
        Ok(Response::new(grant.map_err(refusal)?.into()))
    }

    async fn finish(&self, request: Request<v1::FinishRequest>) -> Reply<v1::FinishResponse> {
        let v1::FinishRequest { session, lease, copied } = request.into_inner();
        self.0.cache.lock().finish(session, lease, copied).map_err(refusal)?;
        Ok(Response::new(v1::FinishResponse {}))
    }

    async fn status(&self, _: Request<v1::StatusRequest>) -> Reply<v1::StatusResponse> {
        Ok(Response::new(crate::status::report(&self.0)))
    }
}
