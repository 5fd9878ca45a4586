//! Limits the memory that transfers take, since each holds a copy of its block outside the pool.

use std::sync::Arc;

use kvcache_core::ByteSize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct BufferLimit {
    free_kib: Arc<Semaphore>,
    total_kib: usize,
}

impl BufferLimit {
    pub fn new(total: ByteSize) -> Self {
        let total_kib = (total.0 >> 10).min(u32::MAX.into()) as usize;
        Self { free_kib: Arc::new(Semaphore::new(total_kib)), total_kib }
    }

    /// Waits until this many bytes are free. A transfer that needs more than the limit goes alone.
    pub fn reserve(
        &self,
        bytes: usize,
    ) -> impl Future<Output = Option<OwnedSemaphorePermit>> + use<> {
        let kib = bytes.div_ceil(1024).min(self.total_kib) as u32;
        let permit = Arc::clone(&self.free_kib).acquire_many_owned(kib);
        async { permit.await.ok() }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn large_transfers_wait_for_each_other_and_a_huge_one_goes_alone() {
        let limit = BufferLimit::new(ByteSize(256 << 20));
        let reserve = |mib: usize| limit.reserve(mib << 20).now_or_never().flatten();
        let held = [reserve(100).unwrap(), reserve(100).unwrap()];
        assert!(reserve(100).is_none() && reserve(50).is_some());
        drop(held);
        let _huge = reserve(1024).unwrap();
        assert!(reserve(1).is_none());
    }
}
