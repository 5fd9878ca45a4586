//! Predicts hit rates and times to first token. docs/guides/sizing.md describes the model.

mod calibration;
mod clairvoyant;
mod fields;
mod gpu;
mod memory;
mod model;
mod pool;
mod recommendation;
mod replay;
mod simulation;
mod speeds;
mod sweep;
mod text;
mod trace;
mod vllm_log;
mod workload;

pub use calibration::Measurements;
pub use gpu::Gpu;
pub use memory::{EngineMemory, EngineSize};
pub use model::{Deployment, KvDtype, Model, ModelDtype};
pub use recommendation::{Recommendation, Statistic, Target, Verdict, recommend};
pub use replay::{Replay, replay};
pub use simulation::{HitRates, Prediction, Scenario, Scheduling, Ttft};
pub use speeds::Speeds;
pub use sweep::{Grid, Point, Setting, sweep};
pub use text::read as read_text;
pub use trace::{BLOCK_TOKENS, TOKENS_MAX};
pub use vllm_log::StartupLog;
pub use workload::{Users, Workload};
