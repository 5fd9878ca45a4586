//! Starts the daemon, serves, and shuts down.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::ByteSize;
use kvcache_proto::v1::admin_server::AdminServer;
use kvcache_proto::v1::kv_cache_server::KvCacheServer;
use kvcache_proto::{
    DESCRIPTORS, HTTP2_FRAME_BYTES, HTTP2_WINDOW_BYTES, PROTOCOL_VERSION, REQUEST_BYTES_MAX,
};
use rustix::process::{Resource, Rlimit};
use tokio::net::UnixListener;
use tokio_stream::wrappers::ReceiverStream;

use crate::group::Group;
use crate::http::Http;
use crate::listener::Sockets;
use crate::pool::Pool;
use crate::recorder::Recorder;
use crate::service::Service;
use crate::state::State;
use crate::tiers::{Lower, Tiers};
use crate::token::Token;
use crate::{Error, Settings, hbm, pool, resize, session, systemd, takeover, tiers};

/// On one connection. A client queues any more, and its two lanes make at most 128 at once.
const CALLS_AT_ONCE_MAX: u32 = 1024;
/// How long the calls in progress may take to end before a takeover.
const DRAIN_PATIENCE: Duration = Duration::from_millis(100);

/// A daemon that has its sockets and the start of its pool. Dropping it removes the sockets.
#[derive(Debug)]
pub struct Daemon {
    pub(crate) state: Arc<State>,
    pub(crate) sockets: Sockets,
    pub(crate) http: Option<Http>,
    /// For a pool that was taken over.
    pub(crate) new_size: Option<ByteSize>,
}

impl Daemon {
    /// A takeover, on either side, needs a runtime of one thread, which has been entered.
    pub fn bind(settings: &Settings) -> Result<Self, Error> {
        raise_open_file_limit();
        let taken = settings.takeover.map(|changes| takeover::take_over(settings, changes));
        let daemon = match taken.transpose()?.flatten() {
            Some(daemon) => daemon,
            None => Self::start(settings)?,
        };
        for tier in daemon.state.tiers.each().filter(|tier| !tier.is_opening()) {
            let report = tier.report();
            let held = format!(", {} blocks in {}", report.blocks, ByteSize(report.capacity_bytes));
            let held = if tier.remote().is_some() { "" } else { &held };
            tracing::info!("{} tier: {}{held}", tier.name(), report.location);
        }
        Ok(daemon)
    }

    fn start(settings: &Settings) -> Result<Self, Error> {
        let dram = pool::check_size(settings.dram)?;
        let pool = Pool::new(dram, pool::choose_nodes(&settings.numa_nodes)?);
        let group = settings.socket_group.as_deref().map(Group::find).transpose()?;
        let sockets = Sockets::bind(&settings.socket, group.as_ref())?;
        tracing::info!(
            "kvcache {} (protocol {PROTOCOL_VERSION}): socket {}, dram {dram} ({} bytes), \
             eviction {}, tails first",
            env!("CARGO_PKG_VERSION"),
            settings.socket.display(),
            dram.0,
            settings.policy,
        );
        if let Some(Group { name, .. }) = &group {
            tracing::info!("the group {name} may use the sockets, and so read and write the pool");
        }
        let listen =
            |address| Http::bind(address, Token::find(settings.http_token_file.as_deref())?);
        let http = settings.http.map(listen).transpose()?;
        let remote = settings.remote.as_ref().map(Lower::at_remote).transpose()?;
        let tiers =
            Tiers::new(settings.absolute_disk().as_ref().map(Lower::on_disk).transpose()?, remote);
        tiers.each().for_each(Lower::open_when_free);
        let gpus = settings.hbm.map(|size| hbm::allocate(size, &settings.hbm_gpus)).transpose()?;
        let recorder = settings.record_trace.as_deref().map(Recorder::start).transpose()?;
        let state =
            Arc::new(State::new(pool, gpus.unwrap_or_default(), tiers, settings.policy, recorder));
        pool::start_filling(&state)?;
        systemd::notify_ready();
        Ok(Self { state, sockets, http, new_size: None })
    }

    /// Serves until `shutdown` completes, or another daemon has taken over. It need not wait for
    /// copies in progress: their clients keep the pool mapped, and it reuses no slot once it stops.
    pub async fn serve(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let state = &self.state;
        let http = async { Some(self.http.as_ref()?.serve(Arc::clone(state)).await) };
        let resize = async { resize::resize(Arc::clone(state), self.new_size?).await.err() };
        let resize =
            async { resize.await.inspect(|error| tracing::warn!("--dram has no effect: {error}")) };
        let background = async { tokio::join!(tiers::run(state), resize) };
        let stop = async {
            shutdown.await;
            tiers::flush(state).await;
        };
        tokio::select! {
            Some(result) = http => result.map_err(|error| Error::Serve(error.into())),
            result = self.serve_until_taken_over() => result,
            () = session::serve_sessions(self.sockets.pool.to_tokio()?, state) => Ok(()),
            _ = background => Ok(()),
            () = stop => Ok(()),
        }
    }

    async fn serve_until_taken_over(&self) -> Result<(), Error> {
        let (grpc, next) = (self.sockets.grpc.to_tokio()?, self.sockets.next.to_tokio()?);
        loop {
            let successor = takeover::next_successor(self, &next);
            let successor =
                serve_grpc(&grpc, &self.state, successor).await.map_err(Error::Serve)?;
            if takeover::hand_over(&self.state, successor) {
                self.sockets.set_owned(false);
                tracing::info!("stopping the daemon: another has taken over");
                return Ok(());
            }
        }
    }
}

/// Serves until `end` completes, and then asks clients to connect again. They wait in the
/// listener's queue for whichever daemon accepts next.
async fn serve_grpc<T>(
    listener: &UnixListener,
    state: &Arc<State>,
    end: impl Future<Output = T>,
) -> Result<T, Box<dyn std::error::Error + Send + Sync>> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<KvCacheServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let service = || Service(Arc::clone(state));
    let router = tonic::transport::Server::builder()
        .initial_stream_window_size(HTTP2_WINDOW_BYTES)
        .initial_connection_window_size(HTTP2_WINDOW_BYTES)
        .max_concurrent_streams(CALLS_AT_ONCE_MAX)
        .max_frame_size(HTTP2_FRAME_BYTES)
        .add_service(KvCacheServer::new(service()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(AdminServer::new(service()).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);

    let (accepted, connections) = tokio::sync::mpsc::channel::<Result<_, Infallible>>(1);
    let accept = async move {
        while let Ok(place) = accepted.reserve().await {
            place.send(Ok(session::accept(|| listener.accept()).await.0));
        }
        std::future::pending().await
    };
    // The end of the stream starts the shutdown, so no connection that was accepted is lost.
    let connections = ReceiverStream::new(connections);
    let mut server =
        std::pin::pin!(router.serve_with_incoming_shutdown(connections, std::future::pending()));
    let ended = tokio::select! {
        result = &mut server => return Err(result.err().map_or("it has stopped".into(), Into::into)),
        ended = end => ended,
        never = accept => never,
    };
    let _ = tokio::time::timeout(DRAIN_PATIENCE, server).await;
    Ok(ended)
}

/// Each gibibyte of pool takes a descriptor, and each client two; the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
