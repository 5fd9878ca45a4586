//! Hands the pools, the index, the clients and the sockets to a new process.
//!
//! 1. While it still serves, the old daemon sends an offer: its sockets and its memory.
//! 2. The new one maps them, starts all that could fail, and says that it is prepared.
//! 3. The old one stops, and sends its index, its leases and its clients' sockets.
//! 4. The new one sends one byte. If that arrives, the new one serves; if not, the old one does.

mod give;
mod take;
mod wire;

pub(crate) use give::{hand_over, next_successor};
pub(crate) use take::take_over;
