//! Starts the daemon, serves, and shuts down.

use std::convert::Infallible;
use std::net::TcpListener;
use std::path::Path;
use std::sync::Arc;

use kvcache_core::ByteSize;
use kvcache_proto::v1::kv_cache_server::KvCacheServer;
use kvcache_proto::{
    DESCRIPTORS, HTTP2_FRAME_BYTES, HTTP2_WINDOW_BYTES, PROTOCOL_VERSION, REQUEST_BYTES_MAX,
};
use rustix::process::{Resource, Rlimit};
use tokio::net::UnixListener;
use tokio_stream::wrappers::ReceiverStream;

use crate::listener::Listener;
use crate::recorder::Recorder;
use crate::service::Service;
use crate::state::State;
use crate::{Error, Settings, hbm, memory_limit, metrics, pool, session};

const PAGE_BYTES: u64 = 4096;

/// A daemon that has its sockets and the start of its pool. Dropping it removes the sockets.
#[derive(Debug)]
pub struct Daemon {
    state: Arc<State>,
    grpc: Listener,
    pool: Listener,
    http: Option<TcpListener>,
}

impl Daemon {
    pub fn bind(settings: &Settings) -> Result<Self, Error> {
        if settings.dram < pool::POOL_MIN {
            return Err(Error::PoolTooSmall(settings.dram));
        }
        let dram = ByteSize(settings.dram.0 / PAGE_BYTES * PAGE_BYTES);
        memory_limit::check_pool_fits(Path::new("/"), dram)?;
        let nodes = pool::choose_nodes(&settings.numa_nodes)?;
        raise_open_file_limit();
        let (grpc, pool) = Listener::bind_pair(&settings.socket)?;
        tracing::info!(
            "kvcache {} (protocol {PROTOCOL_VERSION}): socket {}, dram {dram} ({} bytes), \
             eviction {}, tails first",
            env!("CARGO_PKG_VERSION"),
            settings.socket.display(),
            dram.0,
            settings.policy,
        );
        let listen = |address| TcpListener::bind(address).map_err(|e| Error::Http(address, e));
        let http = settings.http.map(listen).transpose()?;
        if let Some(Ok(address)) = http.as_ref().map(TcpListener::local_addr) {
            tracing::info!("metrics are at http://{address}/metrics");
        }
        let gpus = settings.hbm.map(|size| hbm::allocate(size, &settings.hbm_gpus)).transpose()?;
        let recorder = settings.record_trace.as_deref().map(Recorder::start).transpose()?;
        let state = Arc::new(State::new(dram, gpus.unwrap_or_default(), settings.policy, recorder));
        pool::start_filling(&state, &nodes)?;
        Ok(Self { state, grpc, pool, http })
    }

    /// Serves until `shutdown` completes. It need not wait for copies in progress: their clients
    /// keep the pool mapped, and no slot is reused once the daemon has stopped.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let sessions = session::serve_sessions(self.pool.to_tokio()?, Arc::clone(&self.state));
        let (http, state) = (self.http, Arc::clone(&self.state));
        let metrics = async { Some(metrics::serve(http?, state).await) };
        tokio::select! {
            Some(result) = metrics => result.map_err(|error| Error::Serve(error.into())),
            result = serve_grpc(self.grpc.to_tokio()?, self.state) => result.map_err(Error::Serve),
            () = sessions => Ok(()),
            () = shutdown => Ok(()),
        }
    }
}

async fn serve_grpc(
    listener: UnixListener,
    state: Arc<State>,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<KvCacheServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let router = tonic::transport::Server::builder()
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .add_service(
            KvCacheServer::new(Service(state)).max_decoding_message_size(REQUEST_BYTES_MAX),
        )
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let (accepted, connections) = tokio::sync::mpsc::channel::<Result<_, Infallible>>(1);
    let accept =
        async { while accepted.send(Ok(session::accept(&listener).await)).await.is_ok() {} };
    tokio::select! {
        result = router.serve_with_incoming(ReceiverStream::new(connections)) => Ok(result?),
        () = accept => Ok(()),
    }
}

/// Each gibibyte of pool takes a descriptor, and each client two; the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
