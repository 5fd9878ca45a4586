//! `kvcache bench`: the real client against a real daemon, in alternated arms.

pub mod bandwidth;
mod host;
pub mod lookup;
mod plot;
pub mod rig;
mod stats;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn progress(task: String, steps: usize) -> anyhow::Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg:28} {wide_bar} {pos}/{len}, {eta} left")?;
    let bar = ProgressBar::new(steps as u64).with_style(style).with_message(task);
    Ok(bar.with_finish(ProgressFinish::AndClear))
}
