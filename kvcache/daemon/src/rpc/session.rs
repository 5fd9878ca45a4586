//! A session lasts as long as its connection to the pool socket.
//!
//! The kernel closes that connection when the client's process dies, in any container, and a live
//! client closes it only after its copies have stopped. So nothing else ever takes a lease away.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use kvcache_core::ClientId;
use kvcache_proto::PROTOCOL_VERSION;
use kvcache_proto::pool_socket::{Greeting, SegmentKind, send_replacement, send_segment};
use rustix::net::{SendFlags, Shutdown};
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use crate::sockets::accept;
use crate::state::State;
use crate::state::client::ClientInfo;

pub(crate) const SESSIONS_MAX: usize = 4096;
/// A client over the limit is greeted with this id, and learns the reason when it calls `Attach`.
pub(crate) const REFUSED: ClientId = 0;

pub(crate) async fn serve_sessions(listener: UnixListener, state: &Arc<State>) {
    loop {
        let (stream, _) = accept(|| listener.accept()).await;
        if state.clients.len() >= SESSIONS_MAX {
            tracing::warn!("refused a client: there are {SESSIONS_MAX} sessions already");
            let _ = send_greeting(&stream, state, REFUSED);
        } else {
            // The greeting fails only if the client has gone already.
            let _ = greet(stream, state);
        }
    }
}

fn greet(stream: UnixStream, state: &Arc<State>) -> io::Result<()> {
    // The id is random, so that a late call meant for an earlier daemon matches no session here.
    let session: ClientId = rand::random_range(REFUSED + 1..=ClientId::MAX);
    let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0).unsigned_abs();
    send_greeting(&stream, state, session)?;
    start(state, session, ClientInfo { pid, ..ClientInfo::default() }, stream);
    Ok(())
}

fn send_greeting(stream: &UnixStream, state: &State, session: ClientId) -> io::Result<usize> {
    let greeting =
        Greeting { protocol_version: PROTOCOL_VERSION, pool_epoch: state.pool_epoch, session };
    // This cannot block, since a new socket's buffer is empty.
    Ok(rustix::net::send(stream, &greeting.encode(), SendFlags::NOSIGNAL)?)
}

/// Runs the session of a client that has had its greeting.
pub(crate) fn start(state: &Arc<State>, session: ClientId, client: ClientInfo, socket: UnixStream) {
    let socket = Arc::new(socket);
    state.clients.insert(session, ClientInfo { socket: Some(Arc::clone(&socket)), ..client });
    state.cache.lock().add_client(session);
    tokio::spawn(run_session(socket, session, Arc::clone(state)));
}

async fn run_session(socket: Arc<UnixStream>, session: ClientId, state: Arc<State>) {
    let share = async {
        let _ = share_pool(&socket, session, &state).await;
        // The client may still be copying. Ask it to leave, and wait until it has.
        let _ = rustix::net::shutdown(&socket, Shutdown::Write);
        std::future::pending().await
    };
    tokio::select! {
        () = share => {}
        () = closed(&socket) => {}
    }
    state.cache.lock().remove_client(session);
    if let Some((_, client)) = state.clients.remove(&session)
        && !client.name.is_empty()
    {
        tracing::info!("client {:?} left", client.name);
    }
}

/// Returns when the client closes the socket, and discards whatever it sends. A read stops at each
/// descriptor, and an unread one can keep the socket open, so reading goes on after a short read.
async fn closed(socket: &UnixStream) {
    let read = || Ok(rustix::io::read(socket, &mut [0; 1024])?);
    while socket.async_io(Interest::READABLE, read).await.is_ok_and(|bytes| bytes > 0) {
        tokio::task::yield_now().await;
    }
}

async fn share_pool(socket: &UnixStream, session: ClientId, state: &State) -> io::Result<()> {
    let mut changes = state.pool.subscribe();
    loop {
        let send = || send_next(socket.as_fd(), session, state);
        if !socket.async_io(Interest::WRITABLE, send).await? {
            changes.changed().await.map_err(io::Error::other)?;
        }
    }
}

/// Sends the next segment that the client lacks, and returns whether there was one. Sending and
/// counting are one step, so that a daemon which takes over continues at the right segment.
fn send_next(socket: BorrowedFd<'_>, session: ClientId, state: &State) -> io::Result<bool> {
    let Some(mut client) = state.clients.get_mut(&session) else { return Ok(false) };
    let (pool, sent) = (state.pool.borrow(), client.sent);
    if let Some(segment) = pool.segments.get(sent.dram) {
        send_segment(socket, SegmentKind::Dram, segment.as_fd())?;
        client.sent.dram += 1;
    } else if let Some(segment) = client.gpu.and_then(|gpu| state.gpus[gpu].segments.get(sent.hbm))
    {
        send_segment(socket, SegmentKind::Hbm, segment.as_fd())?;
        client.sent.hbm += 1;
    } else if let Some(&index) = pool.retired.get(sent.retired).filter(|_| client.drops_segments) {
        send_replacement(socket, index, pool.segments[index as usize].as_fd())?;
        client.sent.retired += 1;
    } else {
        return Ok(false);
    }
    Ok(true)
}
