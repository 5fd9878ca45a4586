//! Opens a new session whenever the last one ends, as when the daemon freezes or restarts.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::error::Error;
use crate::pool::{Pool, PoolUse};
use crate::session::{Identity, Session};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(crate) struct Connection {
    /// This is `None` until the first attempt has ended.
    current: Mutex<Option<Result<Arc<Session>, Error>>>,
    changed: Condvar,
}

impl Connection {
    /// The open session or why there is none, waiting at most `timeout` for the first attempt.
    pub fn session(&self, timeout: Duration) -> Result<Arc<Session>, Error> {
        let mut current = self.current.lock();
        self.changed.wait_while_for(&mut current, |current| current.is_none(), timeout);
        current.clone().unwrap_or(Err(Error::Timeout))
    }

    pub async fn maintain(self: Arc<Self>, socket: PathBuf, identity: Identity, usage: PoolUse) {
        let mut last_pool: Option<Arc<Pool>> = None;
        loop {
            let opened = Session::open(&socket, &identity, &usage, last_pool.as_deref()).await;
            let error = match opened.map(Arc::new) {
                Ok(session) => {
                    last_pool.replace(Arc::clone(&session.pool)).into_iter().for_each(Pool::retire);
                    self.set(Ok(Arc::clone(&session)));
                    session.run().await
                }
                Err(error) => error,
            };
            // A daemon that is only slow still has its pool, which would take long to pin again.
            let gone = last_pool.take_if(|_| error != Error::Timeout);
            self.set(Err(error));
            gone.into_iter().for_each(Pool::retire);
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    fn set(&self, state: Result<Arc<Session>, Error>) {
        let previous = self.current.lock().replace(state);
        self.changed.notify_all();
        // Unmapping a large pool takes a while, so it happens outside the lock.
        drop(previous);
    }
}
