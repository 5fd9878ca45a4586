//! Hands the pools, the index, the clients and the sockets to a new process.
//!
//! 1. While it still serves, the old daemon sends an offer: its sockets and its memory.
//! 2. The new one maps them, starts all that could fail, and asks for the blocks.
//! 3. The old one freezes its index and sends it. It still serves lookups and loads, while stores
//!    wait. The new one builds its own index, and says that it is prepared.
//! 4. The old one stops, and sends its leases and its clients' sockets.
//! 5. The new one sends one byte. If that arrives, the new one serves; if not, the old one does.
//!
//! If either daemon is of a release without step 3, the blocks are sent in step 4.

mod give;
mod take;
mod wire;

pub(crate) use give::{hand_over, next_successor};
pub(crate) use take::take_over;
