//! The old daemon's side of a takeover.

use std::io::{self, Read};
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::time::{Duration, Instant};

use kvcache_core::Export;
use tokio::net::UnixListener;
use tokio::sync::OwnedMutexGuard;

use super::wire::{self, Contents, Offer, PREPARED, SEND_BLOCKS, SERVING};
use crate::daemon::Daemon;
use crate::observe::status;
use crate::sockets;
use crate::state::State;
use crate::state::client::LeaseInfo;
use crate::thread::on_a_thread;

/// The new daemon may have to start a GPU's driver, and read the index of a large disk.
const PREPARE_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const STUCK_AFTER: Duration = Duration::from_secs(3);
const SHRINK_TIMEOUT: Duration = Duration::from_secs(60);
const TIERS_TIMEOUT: Duration = Duration::from_secs(10);
/// This is short, since nothing is stored while the new daemon restores the index.
const RESTORE_TIMEOUT: Duration = Duration::from_secs(1);
const RESTORE_TIMEOUT_PER_BLOCK: Duration = Duration::from_micros(4);

/// A new daemon that is prepared. Meanwhile the pool cannot be resized, and the tiers are paused.
pub(crate) struct Successor {
    peer: UnixStream,
    /// This is set if the successor has the blocks already. The cache is then frozen.
    export: Option<Export>,
    _size_lock: OwnedMutexGuard<()>,
}

pub(crate) async fn next_successor(daemon: &Daemon, listener: &UnixListener) -> Successor {
    loop {
        let (peer, _) = sockets::accept(|| listener.accept()).await;
        match prepare(daemon, peer).await {
            Ok(successor) => return successor,
            Err(error) => carry_on(&daemon.state, &error),
        }
    }
}

fn carry_on(state: &State, error: &io::Error) {
    state.cache.lock().thaw();
    state.tiers.resume();
    tracing::warn!("a takeover has failed, and this daemon carries on: {}", wire::cause(error));
}

async fn prepare(daemon: &Daemon, peer: tokio::net::UnixStream) -> io::Result<Successor> {
    let peer = peer.into_std()?;
    let size_lock = lock_pool_size(&daemon.state).await.map_err(|refusal| {
        // This cannot block, since a new socket's buffer is empty.
        let _ = wire::send(&peer, &Offer { refusal: refusal.clone(), ..Offer::default() }, []);
        io::Error::other(refusal)
    })?;
    let (offer, files) = offer(daemon)?;
    let (peer, answer) = on_a_thread(move || {
        peer.set_nonblocking(false)?;
        set_timeout(&peer, PREPARE_TIMEOUT)?;
        wire::send(&peer, &offer, files.iter().map(AsFd::as_fd))?;
        wire::expect_one_of(&peer, &[PREPARED, SEND_BLOCKS]).map(|answer| (peer, answer))
    })
    .await?;
    let state = &daemon.state;
    let paused = tokio::time::timeout(TIERS_TIMEOUT, state.tiers.pause()).await;
    paused.map_err(|_| io::Error::other("a lower tier does not finish its transfers"))?;
    state.reclaim().await;
    let blocks = state.cache.lock().usage().blocks as u32;
    set_timeout(&peer, RESTORE_TIMEOUT + RESTORE_TIMEOUT_PER_BLOCK * blocks)?;
    let export = match answer {
        SEND_BLOCKS => Some(send_blocks(state, peer.try_clone()?).await?),
        _ => None,
    };
    Ok(Successor { peer, export, _size_lock: size_lock })
}

/// Returns once the successor has built its index.
async fn send_blocks(state: &State, peer: UnixStream) -> io::Result<Export> {
    let mut export = state.cache.lock().freeze();
    while state.cache.lock().export_blocks(&mut export) {
        tokio::task::yield_now().await;
    }
    on_a_thread(move || {
        wire::send(&peer, &export.take_blocks(), [])?;
        wire::expect(&peer, PREPARED).map(|()| export)
    })
    .await
}

/// Waits for the pool to stop growing or shrinking. A stuck client can keep a shrink from ending.
async fn lock_pool_size(state: &State) -> Result<OwnedMutexGuard<()>, String> {
    let (mut size_lock, started) = (pin!(state.resizing.clone().lock_owned()), Instant::now());
    loop {
        if let Ok(size_lock) = tokio::time::timeout(POLL_INTERVAL, &mut size_lock).await {
            return Ok(size_lock);
        }
        if !state.pool.borrow().is_shrinking() {
            continue;
        }
        let is_stuck = |lease: &LeaseInfo| lease.granted.elapsed() > STUCK_AFTER;
        if let Some(client) = state.clients.iter().find(|own| own.leases.values().any(is_stuck)) {
            return Err(format!(
                "its pool is shrinking, and waits for a copy of the client {:?} (pid {}): let that \
                 process go on, or stop it",
                client.name, client.pid
            ));
        }
        if started.elapsed() > SHRINK_TIMEOUT {
            return Err("its pool is still shrinking: try again when `kvcache resize` ends".into());
        }
    }
}

fn set_timeout(peer: &UnixStream, timeout: Duration) -> io::Result<()> {
    peer.set_read_timeout(Some(timeout)).and(peer.set_write_timeout(Some(timeout)))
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
    let mut offer = Offer {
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
        blocks: usage.blocks as u32,
        can_send_blocks: true,
        ..Offer::default()
    };
    state.tiers.iter().for_each(|tier| offer.add_tier(&tier.settings));
    Ok((offer, files.map(|file| file.try_clone_to_owned()).collect::<io::Result<_>>()?))
}

/// Blocks the serving thread, so that nothing changes. Returns whether the successor now serves, in
/// which case no task of this daemon may run again.
pub(crate) fn hand_over(state: &State, Successor { peer, export, _size_lock }: Successor) -> bool {
    let status = status::report(state);
    let mut cache = state.cache.lock();
    let export = export.unwrap_or_else(|| cache.freeze());
    let (mut sessions, mut sockets) = (Vec::new(), Vec::new());
    for client in &state.clients {
        sockets.extend(client.socket.clone());
        sessions.push(wire::Session {
            id: *client.key(),
            name: client.name.clone(),
            namespace: client.namespace.clone().map(Into::into),
            gpu: client.gpu.map(|gpu| gpu as u32),
            drops_segments: client.drops_segments,
            was_cleared: client.was_cleared,
            sent_dram: client.sent.dram as u32,
            sent_hbm: client.sent.hbm as u32,
            sent_retired: client.sent.retired as u32,
            cursors: (client.cursors.iter())
                .map(|(&id, own)| wire::Cursor {
                    id,
                    job: own.job(),
                    position: own.position as u32,
                })
                .collect(),
        });
    }
    let unwritten = state
        .tiers
        .iter()
        .map(|tier| (tier.name().into(), tier.write_queue.lock().keys().flatten().collect()));
    let (snapshot, unwritten) = (Some(cache.snapshot(export, state.uptime())), unwritten.collect());
    let notes = state.notes.lock().0.clone();
    let contents = Contents { cache: snapshot, sessions, status: Some(status), unwritten, notes };
    let outcome = wire::send(&peer, &contents, sockets.iter().map(|socket| socket.as_fd()))
        .and_then(|()| wire::expect(&peer, SERVING));
    // After the shutdown the successor's send fails, so both daemons agree on whether it arrived.
    let outcome = outcome.or_else(|error| {
        peer.shutdown(Shutdown::Read).and_then(|()| wire::expect(&peer, SERVING)).map_err(|_| error)
    });
    if let Err(error) = outcome {
        drop(cache);
        carry_on(state, &error);
        return false;
    }
    // The lock is never released, so that no leftover task can give out the new daemon's slots.
    std::mem::forget(cache);
    // Exit only after the successor hangs up, by which time systemd knows its pid.
    let _ = (&peer).read(&mut [0]);
    true
}
