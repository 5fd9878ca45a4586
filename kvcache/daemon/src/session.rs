//! A session lasts as long as its connection to the pool socket.
//!
//! The kernel closes that connection when the client's process dies, in any container, and a live
//! client closes it only after its copies have stopped. So nothing else ever takes a lease away.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::ClientId;
use kvcache_proto::PROTOCOL_VERSION;
use kvcache_proto::pool_socket::{Greeting, Tier, send_segment};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::unix::WriteHalf;
use tokio::net::{UnixListener, UnixStream};

use crate::state::{ClientInfo, State};

const SESSIONS_MAX: usize = 4096;

/// The next connection. A failure, such as running out of descriptors, is waited out.
pub(crate) async fn accept<T, F: Future<Output = io::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(connection) => return connection,
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub(crate) async fn serve_sessions(listener: UnixListener, state: Arc<State>) {
    loop {
        let (stream, _) = accept(|| listener.accept()).await;
        if state.clients.len() >= SESSIONS_MAX {
            tracing::warn!("refused a client: there are {SESSIONS_MAX} sessions already");
            continue;
        }
        // Random, so that a late call meant for an earlier daemon matches no session of this one.
        let session: ClientId = rand::random();
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0).unsigned_abs();
        state.clients.insert(session, ClientInfo { pid, ..ClientInfo::default() });
        state.cache.lock().add_client(session);
        tokio::spawn(run_session(stream, session, Arc::clone(&state)));
    }
}

async fn run_session(mut stream: UnixStream, session: ClientId, state: Arc<State>) {
    let (reader, mut writer) = stream.split();
    let share = async {
        let _ = share_pool(&mut writer, session, &state).await;
        // The client may still be copying. Ask it to leave, and wait until it has.
        let _ = writer.shutdown().await;
        std::future::pending().await
    };
    tokio::select! {
        () = share => {}
        () = closed(reader.as_ref()) => {}
    }
    state.cache.lock().remove_client(session);
    if let Some((_, client)) = state.clients.remove(&session)
        && !client.name.is_empty()
    {
        tracing::info!("client {:?} left", client.name);
    }
}

/// Discards whatever the client sends. Tokio's own `read` takes a short one for an empty socket,
/// but a read also stops at each descriptor, and one left unread can keep the socket open.
async fn closed(stream: &UnixStream) {
    let mut ignored = [0; 1024];
    while stream.readable().await.is_ok() {
        match stream.try_read(&mut ignored) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => break,
            Ok(_) => tokio::task::yield_now().await,
        }
    }
}

async fn share_pool(
    writer: &mut WriteHalf<'_>,
    session: ClientId,
    state: &State,
) -> io::Result<()> {
    let greeting =
        Greeting { protocol_version: PROTOCOL_VERSION, pool_epoch: state.pool_epoch, session };
    writer.write_all(&greeting.encode()).await?;
    let stream: &UnixStream = writer.as_ref();
    tokio::try_join!(share_dram(stream, state), share_hbm(stream, session, state)).map(drop)
}

async fn share_dram(stream: &UnixStream, state: &State) -> io::Result<()> {
    let mut segments = state.segments.subscribe();
    for index in 0.. {
        let segment = match segments.wait_for(|segments| segments.len() > index).await {
            Ok(segments) => Arc::clone(&segments[index]),
            Err(_) => break,
        };
        send(stream, Tier::Dram, segment.as_fd()).await?;
    }
    Ok(())
}

async fn share_hbm(stream: &UnixStream, session: ClientId, state: &State) -> io::Result<()> {
    let Some(gpu) = state.clients.get(&session).map(|client| Arc::clone(&client.gpu)) else {
        return Ok(());
    };
    for segment in &state.gpus[*gpu.wait().await].segments {
        send(stream, Tier::Hbm, segment.as_fd()).await?;
    }
    Ok(())
}

async fn send(stream: &UnixStream, tier: Tier, segment: BorrowedFd<'_>) -> io::Result<()> {
    stream.async_io(Interest::WRITABLE, || send_segment(stream.as_fd(), tier, segment)).await
}
