//! The interface that the host's and the GPU's copy engines share.

use crate::Plan;
use crate::driver::{Fence, GpuError};

/// Carries out plans: `HostEngine` for pages in host memory, and `GpuEngine` for pages on a GPU.
pub trait CopyEngine: Send {
    /// Starts the copy once the fence `after` is reached, and waits for it. When this returns, even
    /// with an error, nothing is touching the plan's memory any more.
    fn run(&mut self, plan: Plan, after: Option<&Fence>) -> Result<(), GpuError>;
}
