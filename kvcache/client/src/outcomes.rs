//! Reports requests to the daemon in batches, and keeps them while there is no daemon to tell.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kvcache_core::Key;
use kvcache_proto::{OUTCOMES_MAX, REQUEST_ID_BYTES_MAX, v1};
use parking_lot::Mutex;

use crate::reconnect::Connection;

/// A call costs far more than a request in it, so requests wait this long for others.
const BATCH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    outcomes: VecDeque<v1::Outcome>,
    prefill_tokens_per_second: f64,
    has_sender: bool,
}

impl Outbox {
    /// Returns whether the caller must start [`send`].
    pub fn add(&mut self, outcome: Option<v1::Outcome>, prefill_tokens_per_second: f64) -> bool {
        if let Some(mut outcome) = outcome {
            outcome.id.truncate(outcome.id.floor_char_boundary(REQUEST_ID_BYTES_MAX));
            if self.outcomes.len() == OUTCOMES_MAX {
                self.outcomes.pop_front();
            }
            self.outcomes.push_back(outcome);
        }
        self.prefill_tokens_per_second = prefill_tokens_per_second;
        !std::mem::replace(&mut self.has_sender, true)
    }
}

/// A call that fails is not repeated, since the daemon may have counted it.
pub(crate) async fn send(outbox: Arc<Mutex<Outbox>>, connection: Arc<Connection>, namespace: Key) {
    let session = loop {
        tokio::time::sleep(BATCH_INTERVAL).await;
        if let Ok(session) = connection.session(Duration::ZERO) {
            break session;
        }
    };
    let Outbox { outcomes, prefill_tokens_per_second, .. } = std::mem::take(&mut *outbox.lock());
    let request = v1::ReportRequest {
        namespace: namespace.to_vec().into(),
        prefill_tokens_per_second,
        requests: outcomes.into(),
        ..v1::ReportRequest::default()
    };
    let _ =
        session.call(request, |mut rpc, request| async move { rpc.report(request).await }).await;
}
