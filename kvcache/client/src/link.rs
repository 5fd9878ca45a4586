//! Keeps a session open: through a daemon that is absent, frozen or restarted.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::pool::{Pool, PoolUse};
use crate::session::Session;
use crate::{Error, Identity};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(crate) struct Link {
    /// `None` until the first attempt has ended.
    current: Mutex<Option<Result<Arc<Session>, Error>>>,
    changed: Condvar,
}

impl Link {
    /// The open session or why there is none, waiting at most `patience` for the first attempt.
    pub fn session(&self, patience: Duration) -> Result<Arc<Session>, Error> {
        let mut current = self.current.lock();
        self.changed.wait_while_for(&mut current, |current| current.is_none(), patience);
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
            // A daemon that is only slow still has its pool.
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
