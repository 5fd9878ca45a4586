//! The new daemon's side of a takeover.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvcache_core::{ByteSize, KEY_BYTES, Snapshot};
use kvcache_proto::{socket_path, v1};
use kvcache_transfer::Segment;

use super::wire::{self, Contents, Offer, PREPARED, SEND_BLOCKS, SERVING};
use crate::daemon::Daemon;
use crate::error::Error;
use crate::observe::http::Http;
use crate::observe::token::Token;
use crate::pool::{self, Pool, hbm};
use crate::rpc::session;
use crate::settings::{Settings, Takeover};
use crate::sockets::{Group, Sockets, is_listening};
use crate::state::State;
use crate::state::client::{ClientInfo, Cursor, Sent};
use crate::state::recorder::Recorder;
use crate::state::tiers::Tiers;
use crate::systemd;

/// The old daemon may still be filling its pool.
const OFFER_TIMEOUT: Duration = Duration::from_secs(300);

fn failed(error: io::Error) -> Error {
    Error::Takeover(wire::cause(&error))
}

fn unreadable(what: &str) -> Error {
    Error::Takeover(format!("this release cannot read the other daemon's {what}"))
}

/// Returns `None` if there is no daemon to take over from. Call it in the runtime that will serve.
pub(crate) fn take_over(settings: &Settings, changes: Takeover) -> Result<Option<Daemon>, Error> {
    if !is_listening(&settings.socket) {
        return Ok(None);
    }
    let new_size = changes.dram.map(pool::check_size).transpose()?;
    socket_path::check_owner(&settings.socket).map_err(failed)?;
    let peer =
        UnixStream::connect(socket_path::next(&settings.socket)).map_err(|error| {
            match error.kind() {
                io::ErrorKind::PermissionDenied => {
                    Error::Takeover("the running daemon is another user's".into())
                }
                _ => failed(error),
            }
        })?;
    peer.set_read_timeout(Some(OFFER_TIMEOUT)).map_err(failed)?;
    tracing::info!("asking the running daemon to hand over, once its pool has its final size");
    let offer: Offer = wire::receive(&peer).map_err(failed)?;
    if !offer.refusal.is_empty() {
        return Err(Error::Takeover(offer.refusal));
    }
    if offer.version > wire::VERSION {
        return Err(Error::Takeover(format!("the running daemon, {}, is too new", offer.release)));
    }
    let mut daemon = prepare(settings, changes, &offer, &peer)?;
    if offer.can_send_blocks {
        (&peer).write_all(&[SEND_BLOCKS]).map_err(failed)?;
        restore_blocks(&daemon.state, Some(&wire::receive(&peer).map_err(failed)?))?;
    }
    (&peer).write_all(&[PREPARED]).map_err(failed)?;

    let contents: Contents = wire::receive(&peer).map_err(failed)?;
    let started = Instant::now();
    if !offer.can_send_blocks {
        restore_blocks(&daemon.state, contents.cache.as_ref())?;
    }
    restore(&daemon.state, contents, &peer)?;
    (&peer).write_all(&[SERVING]).map_err(failed)?;
    daemon.sockets.set_owned(true);
    daemon.new_size = new_size.filter(|&size| size != daemon.state.dram());
    systemd::notify_ready();
    let (blocks, clients) = (daemon.state.cache.lock().usage().blocks, daemon.state.clients.len());
    tracing::info!(
        "kvcache {} has taken over {} from kvcache {}: {blocks} blocks and {clients} clients, \
         restored in {:.0?}",
        env!("CARGO_PKG_VERSION"),
        settings.socket.display(),
        offer.release,
        started.elapsed(),
    );
    Ok(Some(daemon))
}

fn prepare(
    settings: &Settings,
    changes: Takeover,
    offer: &Offer,
    peer: &UnixStream,
) -> Result<Daemon, Error> {
    let next_file = || wire::receive_file(peer).map_err(failed);
    let sockets = Sockets::adopt(&settings.socket, [next_file()?, next_file()?, next_file()?])?;
    let http =
        choose_http(settings, offer, offer.has_http.then(next_file).transpose()?.map(Into::into))?;
    let mut pool = Pool::new(ByteSize(offer.dram_bytes), offer.numa_nodes.clone());
    pool.retired.clone_from(&offer.retired);
    for (index, &node) in (0..).zip(&offer.segments) {
        let segment =
            Segment::adopt(next_file()?, node.try_into().ok()).map_err(Error::Allocate)?;
        let shared = pool.retired.contains(&index).then(|| pool.placeholder()).flatten();
        pool.segments.push(shared.unwrap_or(segment.into()));
    }
    let adopt = |gpu: &wire::Gpu| {
        let files = gpu.segments.iter().map(|_| next_file()).collect::<Result<_, _>>()?;
        hbm::adopt(&gpu.uuid, &gpu.segments, files)
    };
    let gpus = offer.gpus.iter().map(adopt).collect::<Result<Vec<_>, _>>()?;
    if settings.hbm.is_some() && gpus.is_empty() {
        tracing::warn!("--hbm has no effect in a takeover, and the running daemon has no HBM pool");
    }
    let policy = changes.policy.or(offer.policy.parse().ok()).unwrap_or_default();
    let previous = offer.tiers()?;
    let dram = changes.dram.unwrap_or(pool.capacity);
    let tiers = Tiers::new(settings.tiers(&previous), &previous, dram)?;
    let recorder = settings.record_trace.as_deref().map(Recorder::start).transpose()?;
    if let Some(group) = settings.socket_group.as_deref() {
        sockets.admit(&Group::find(group)?)?;
    }
    let mut state = State::new(pool, gpus, tiers, policy, recorder);
    state.pool_epoch = offer.pool_epoch;
    for (index, segment) in (0..).zip(&state.pool.borrow().segments) {
        let bytes = if offer.retired.contains(&index) { 0 } else { segment.memory().size() };
        state.cache.lock().add_segment_on(bytes as u32, segment.node());
    }
    Ok(Daemon { state: state.into(), sockets, http, new_size: None })
}

fn choose_http(
    settings: &Settings,
    offer: &Offer,
    old: Option<TcpListener>,
) -> Result<Option<Http>, Error> {
    if settings.http.is_none() && old.is_none() {
        return Ok(None);
    }
    let inherited = offer.http_token_digest[..].try_into().ok().map(Token::from_digest);
    let token = Token::find(settings.http_token_file.as_deref())?.or(inherited);
    match (settings.http, old) {
        (None, Some(old)) => Ok(Some(Http::adopt(old, token))),
        (wanted, Some(old)) if old.local_addr().ok() == wanted => Ok(Some(Http::adopt(old, token))),
        (wanted, _) => wanted.map(|address| Http::bind(address, token)).transpose(),
    }
}

fn restore_blocks(state: &State, saved: Option<&Snapshot>) -> Result<(), Error> {
    let restore = |saved| state.cache.lock().restore_blocks(saved, state.uptime());
    saved.and_then(restore).ok_or(unreadable("index"))
}

/// The sessions' tasks do not run until the daemon serves.
fn restore(state: &Arc<State>, contents: Contents, peer: &UnixStream) -> Result<(), Error> {
    for saved in contents.sessions {
        let socket = wire::receive_file(peer).map_err(failed)?;
        let namespace = saved.namespace.as_ref().map(v1::Namespace::parse).transpose();
        let [dram, hbm, retired] =
            [saved.sent_dram, saved.sent_hbm, saved.sent_retired].map(|n| n as usize);
        let reopen = |saved: &wire::Cursor| {
            let mut cursor = Cursor::open(&saved.job).map_err(|_| unreadable("clients"))?;
            cursor.position = saved.position as usize;
            Ok((saved.id, cursor))
        };
        let client = ClientInfo {
            cursors: saved.cursors.iter().map(reopen).collect::<Result<_, Error>>()?,
            pid: rustix::net::sockopt::socket_peercred(&socket)
                .map_or(0, |peer| peer.pid.as_raw_pid() as u32),
            name: saved.name,
            namespace: namespace.map_err(|_| unreadable("clients"))?,
            gpu: saved.gpu.map(|gpu| gpu as usize).filter(|&gpu| gpu < state.gpus.len()),
            drops_segments: saved.drops_segments,
            was_cleared: saved.was_cleared,
            sent: Sent { dram, hbm, retired },
            ..ClientInfo::default()
        };
        let socket = tokio::net::UnixStream::from_std(socket.into()).map_err(failed)?;
        session::start(state, saved.id, client, socket);
    }
    let (mut cache, status) = (state.cache.lock(), contents.status.unwrap_or_default());
    contents
        .cache
        .and_then(|saved| cache.restore(saved, state.uptime()))
        .ok_or(unreadable("index"))?;
    for tier in state.tiers.iter() {
        let unwritten = contents.unwritten.get(tier.name()).map_or(&[][..], Vec::as_slice);
        tier.enqueue(&mut cache, unwritten.as_chunks::<KEY_BYTES>().0);
        *tier.totals.lock() = status.tiers.get(tier.name()).cloned().unwrap_or_default();
    }
    let mut stats = state.stats.lock();
    (stats.loaded_tokens, stats.saved_seconds) = (status.loaded_tokens, status.saved_seconds);
    (stats.unestimated_tokens, stats.took_over) = (status.unestimated_tokens, true);
    stats.requests.total = status.total.unwrap_or_default();
    state.notes.lock().0 = contents.notes;
    Ok(())
}
