//! Pins the pool's segments that a rank uses, on a thread of its own, so that no job waits for it.
//!
//! Only a job can ask, so nothing is pinned while an engine starts and captures its graphs.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Instant;

use crossbeam_channel::Sender;
use kvcache_core::ByteSize;
use kvcache_transfer::Memory;
use kvcache_transfer::gpu::{Device, PIN_REMEDY, PinBudget, PinCost, PinError};
use parking_lot::Mutex;

#[derive(Debug)]
pub(crate) struct Pinner {
    /// Bounded by the pool's segments, each of which a session asks for once.
    wanted: Sender<Weak<Memory>>,
    cost: Arc<Mutex<PinCost>>,
}

impl Pinner {
    /// `warn` is called for the first of a row of refusals.
    pub fn start(device: Device, warn: impl Fn(String) + Send + 'static) -> io::Result<Self> {
        let (wanted, segments) = crossbeam_channel::unbounded::<Weak<Memory>>();
        let cost = Arc::<Mutex<PinCost>>::default();
        let (mut budget, total, mut refused) = (PinBudget::new(device), Arc::clone(&cost), false);
        std::thread::Builder::new().name("kvcache-pin".into()).spawn(move || {
            for segment in segments {
                let started = Instant::now();
                let Some(result) = segment.upgrade().map(|own| budget.pin(&own)) else { continue };
                *total.lock() = budget.cost();
                if let Err(error) = &result
                    && !refused
                {
                    warn(describe(error, budget.cost()));
                }
                refused = result.is_err();
                // A driver can hold its lock while it pins, so the engine gets as long without.
                std::thread::sleep(started.elapsed());
            }
        })?;
        Ok(Self { wanted, cost })
    }

    pub fn ask(&self, segment: &Arc<Memory>) {
        let _ = self.wanted.send(Arc::downgrade(segment));
    }

    /// As of the last segment that was asked for.
    pub fn cost(&self) -> PinCost {
        *self.cost.lock()
    }
}

fn describe(error: &PinError, PinCost { host_bytes, gpu_bytes, .. }: PinCost) -> String {
    let remedy = match error {
        PinError::OverBudget => "lower --gpu-memory-utilization, or put the pool on huge pages",
        PinError::Driver(_) => PIN_REMEDY,
    };
    format!(
        "part of the pool is not pinned, since {error}. It is still used, more slowly. This rank \
         has pinned {}, which took {} of its GPU. To pin more, {remedy}",
        ByteSize(host_bytes),
        ByteSize(gpu_bytes),
    )
}
