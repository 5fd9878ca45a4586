//! The old daemon's side.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::net::UnixListener;
use tokio::sync::OwnedMutexGuard;

use super::wire::{self, Contents, Offer, PREPARED, SERVING};
use crate::server::Daemon;
use crate::state::State;
use crate::{session, status};

/// It may have to start a GPU's driver, and read the index of a large disk.
const PREPARE_PATIENCE: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const STUCK_AFTER: Duration = Duration::from_secs(3);
const SHRINK_PATIENCE: Duration = Duration::from_secs(60);
const TIERS_PATIENCE: Duration = Duration::from_secs(10);
/// Nothing is served meanwhile.
const RESTORE_PATIENCE: Duration = Duration::from_secs(1);
const RESTORE_PATIENCE_PER_BLOCK: Duration = Duration::from_micros(4);

/// A new daemon that is prepared. The pool keeps its shape and the lower tiers are at rest.
pub(crate) struct Successor {
    peer: UnixStream,
    _shape: OwnedMutexGuard<()>,
}

pub(crate) async fn next_successor(daemon: &Daemon, listener: &UnixListener) -> Successor {
    loop {
        let (peer, _) = session::accept(|| listener.accept()).await;
        match prepare(daemon, peer).await {
            Ok(successor) => return successor,
            Err(error) => carry_on(&daemon.state, &error),
        }
    }
}

fn carry_on(state: &State, error: &io::Error) {
    state.tiers.resume();
    tracing::warn!("a takeover has failed, and this daemon carries on: {}", wire::cause(error));
}

async fn prepare(daemon: &Daemon, peer: tokio::net::UnixStream) -> io::Result<Successor> {
    let peer = peer.into_std()?;
    let shape = settled_shape(&daemon.state).await.map_err(|refusal| {
        // A new socket has room for it.
        let _ = wire::send(&peer, &Offer { refusal: refusal.clone(), ..Offer::default() }, []);
        io::Error::other(refusal)
    })?;
    let (offer, files) = offer(daemon)?;
    let (prepared, outcome) = tokio::sync::oneshot::channel();
    let exchange = move || {
        peer.set_nonblocking(false)?;
        set_patience(&peer, PREPARE_PATIENCE)?;
        wire::send(&peer, &offer, files.iter().map(AsFd::as_fd))?;
        wire::expect(&peer, PREPARED).map(|()| peer)
    };
    // Not the runtime's blocking threads, which a shutdown would wait for.
    std::thread::Builder::new().spawn(move || prepared.send(exchange()))?;
    let peer = outcome.await.map_err(io::Error::other)??;
    let at_rest = tokio::time::timeout(TIERS_PATIENCE, daemon.state.tiers.pause()).await;
    at_rest.map_err(|_| io::Error::other("a lower tier does not finish its transfers"))?;
    Ok(Successor { peer, _shape: shape })
}

/// Waits for the pool to stop growing or shrinking. A stuck client can keep a shrink from ending.
async fn settled_shape(state: &State) -> Result<OwnedMutexGuard<()>, String> {
    let (mut shape, started) = (pin!(state.reshaping.clone().lock_owned()), Instant::now());
    loop {
        if let Ok(shape) = tokio::time::timeout(POLL_INTERVAL, &mut shape).await {
            return Ok(shape);
        }
        if !state.pool.borrow().is_shrinking() {
            continue;
        }
        let is_stuck = |(_, since): &(&str, Instant)| since.elapsed() > STUCK_AFTER;
        if let Some(client) = state.clients.iter().find(|own| own.leases.values().any(is_stuck)) {
            return Err(format!(
                "its pool is shrinking, and waits for a copy of the client {:?} (pid {}): let that \
                 process go on, or stop it",
                client.name, client.pid
            ));
        }
        if started.elapsed() > SHRINK_PATIENCE {
            return Err("its pool is still shrinking: try again when `kvcache resize` ends".into());
        }
    }
}

fn set_patience(peer: &UnixStream, patience: Duration) -> io::Result<()> {
    peer.set_read_timeout(Some(patience)).and(peer.set_write_timeout(Some(patience)))
}

fn offer(daemon: &Daemon) -> io::Result<(Offer, Vec<OwnedFd>)> {
    let (state, http) = (&daemon.state, daemon.http.as_ref().map(|http| http.parts()));
    let usage = state.cache.lock().usage();
    let pool = state.pool.borrow();
    let files = (daemon.sockets.each().into_iter().map(AsFd::as_fd))
        .chain(http.map(|(listener, _)| listener.as_fd()))
        .chain(pool.segments.iter().map(|segment| segment.as_fd()))
        .chain(state.gpus.iter().flat_map(|gpu| &gpu.segments).map(AsFd::as_fd));
    let gpus =
        state.gpus.iter().map(|gpu| wire::Gpu { uuid: gpu.uuid.clone(), segments: gpu.describe() });
    let offer = Offer {
        version: wire::VERSION,
        release: env!("CARGO_PKG_VERSION").into(),
        pool_epoch: state.pool_epoch,
        dram_bytes: pool.capacity.0,
        numa_nodes: pool.nodes.clone(),
        segments: pool.segments.iter().map(|own| own.node().map_or(-1, u32::cast_signed)).collect(),
        retired: pool.retired.clone(),
        gpus: gpus.collect(),
        policy: usage.policy.to_string(),
        has_http: http.is_some(),
        http_token_digest: http.and_then(|(_, token)| token).map_or(vec![], |t| t.digest().into()),
        disk: state.tiers.each().find_map(|tier| tier.disk_settings()).map(|disk| wire::Disk {
            folder: disk.folder.as_os_str().as_bytes().into(),
            bytes: disk.size.0,
            io: disk.io.to_string(),
        }),
        remote: state.tiers.each().find_map(|tier| tier.remote_settings()).map(|own| {
            wire::Remote {
                url: own.address.reveal().into(),
                connections: own.connections.map(|count| count as u32),
                timeout_milliseconds: own.timeout.as_millis() as u64,
            }
        }),
        blocks: usage.blocks as u32,
        refusal: String::new(),
    };
    Ok((offer, files.map(|file| file.try_clone_to_owned()).collect::<io::Result<_>>()?))
}

/// Blocks the serving thread, so that nothing changes. Returns whether the successor now serves, in
/// which case no task of this daemon may run again.
pub(crate) fn hand_over(state: &State, Successor { peer, _shape }: Successor) -> bool {
    let status = status::report(state);
    let blocks = status.tiers.get("dram").map_or(0, |dram| dram.blocks as u32);
    let cache = state.cache.lock();
    let (mut sessions, mut sockets) = (Vec::new(), Vec::new());
    for client in &state.clients {
        sockets.extend(client.socket.clone());
        sessions.push(wire::Session {
            id: *client.key(),
            name: client.name.clone(),
            namespace: client.namespace.clone().map(Into::into),
            gpu: client.gpu.map(|gpu| gpu as u32),
            drops_segments: client.drops_segments,
            sent_dram: client.sent.dram as u32,
            sent_hbm: client.sent.hbm as u32,
            sent_retired: client.sent.retired as u32,
        });
    }
    let unwritten =
        state.tiers.each().map(|tier| (tier.name().into(), tier.unwritten().into_flattened()));
    let (snapshot, unwritten) = (Some(cache.snapshot(state.uptime())), unwritten.collect());
    let contents = Contents { cache: snapshot, sessions, status: Some(status), unwritten };
    let outcome = set_patience(&peer, RESTORE_PATIENCE + RESTORE_PATIENCE_PER_BLOCK * blocks)
        .and_then(|()| wire::send(&peer, &contents, sockets.iter().map(|socket| socket.as_fd())))
        .and_then(|()| wire::expect(&peer, SERVING));
    // From here on the successor's send fails, so its byte is either here now or never counts.
    let outcome = outcome.or_else(|error| {
        peer.shutdown(Shutdown::Read).and_then(|()| wire::expect(&peer, SERVING)).map_err(|_| error)
    });
    if let Err(error) = outcome {
        carry_on(state, &error);
        return false;
    }
    // Should any task still run, it waits for good rather than give out another daemon's slots.
    std::mem::forget(cache);
    // It hangs up once it has told a service manager of itself.
    let _ = (&peer).read(&mut [0]);
    true
}
