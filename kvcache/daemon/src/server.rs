//! Starts the daemon, serves, and shuts down.

use std::sync::Arc;

use kvcache_proto::PROTOCOL_VERSION;
use rustix::process::{Resource, Rlimit};

use crate::daemon::Daemon;
use crate::error::Error;
use crate::observe::http::Http;
use crate::observe::token::Token;
use crate::pool::{self, Pool, hbm};
use crate::rpc::{serve_grpc, session};
use crate::settings::Settings;
use crate::sockets::{Group, Sockets};
use crate::state::State;
use crate::state::recorder::Recorder;
use crate::state::tiers::Tiers;
use crate::{mover, pins, resize, systemd, takeover};

impl Daemon {
    /// Call this inside a single-threaded runtime, which a takeover needs on both sides.
    pub fn bind(settings: &Settings) -> Result<Self, Error> {
        raise_open_file_limit();
        let taken = settings.takeover.map(|changes| takeover::take_over(settings, changes));
        taken.transpose()?.flatten().map_or_else(|| Self::start(settings), Ok)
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
        let tiers = Tiers::new(settings.tiers(&[]), &[], dram)?;
        let gpus = settings.hbm.map(|size| hbm::allocate(size, &settings.hbm_gpus)).transpose()?;
        let recorder = settings.record_trace.as_deref().map(Recorder::start).transpose()?;
        let state =
            Arc::new(State::new(pool, gpus.unwrap_or_default(), tiers, settings.policy, recorder));
        resize::allocate_pool(&state)?;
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
        let background = async { tokio::join!(mover::run(state), pins::run(state), resize) };
        let stop = async {
            shutdown.await;
            mover::flush(state).await;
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

/// Each gibibyte of pool takes a descriptor, and each client two; the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let limit = rustix::process::getrlimit(Resource::Nofile);
    let _ =
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}
