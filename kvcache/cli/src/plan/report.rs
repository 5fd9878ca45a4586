//! Computes the results of `kvcache plan`. These structs' fields are the fields of its JSON.

use anyhow::{Context, ensure};
use kvcache_core::{ByteSize, Policy};
use kvcache_plan::{
    BLOCK_TOKENS, Deployment, EngineMemory, EngineSize, Gpu, Grid, KvDtype, Measurements, Model,
    ModelDtype, Point, Recommendation, Scenario, Scheduling, Setting, Speeds, StartupLog, Target,
    Users, Workload,
};
use serde::Serialize;

use super::options::{Options, SweepFlags, WorkloadFlags};
use crate::output::{self, exact_size};

#[derive(Serialize)]
pub struct Report {
    pub basis: &'static str,
    pub model_name: String,
    pub kv_bytes_per_token: u64,
    /// What vLLM's own cache holds, at the first memory setting in which the model fits.
    pub engine_capacity_tokens: u64,
    pub model: Model,
    pub gpu: Option<Gpu>,
    pub memory: EngineMemory,
    pub scheduling: Scheduling,
    pub notes: Vec<String>,
    pub capacities: Vec<Setting>,
    /// `None` if no workload was given.
    #[serde(flatten)]
    pub forecast: Option<Forecast>,
}

#[derive(Serialize)]
pub struct Forecast {
    pub speeds: Speeds,
    pub workload: WorkloadSummary,
    pub points: Vec<Point>,
    pub target: Option<Target>,
    pub recommendation: Recommendation,
    pub flags: Flags,
}

#[derive(Serialize)]
pub struct WorkloadSummary {
    pub requests: usize,
    pub mean_prompt_tokens: u64,
    pub distinct_tokens: u64,
    /// The time to first token of an uncached prompt of the mean length, on an idle engine.
    pub cold_ttft_seconds: f64,
}

/// The command-line flags of the recommended setting.
#[derive(Serialize)]
pub struct Flags {
    /// `None` for vLLM alone.
    pub kvcache: Option<String>,
    pub vllm: String,
}

impl Report {
    pub fn make(options: &Options) -> anyhow::Result<Self> {
        let Options { deployment: flags, calibration, .. } = options;
        let (name, gpu) =
            flags.model.as_ref().zip(flags.gpu.as_ref()).context("give --model and --gpu")?;
        let gpu = Gpu::find(gpu)?;
        let (tp, dtype, kv_dtype, weights) = (flags.tp, flags.dtype, flags.kv_dtype, flags.weights);
        let model = Model::find(name, Deployment { tp, dtype, kv_dtype, weights })?;
        let log = calibration.vllm_log.as_deref().map(StartupLog::read).transpose()?;
        let memory = EngineMemory::new(&model, gpu.as_ref(), log)?;
        let mut measured = Measurements::default();
        calibration.files.iter().try_for_each(|file| measured.read(file, &model))?;
        let mut scheduling = Scheduling::default_on(gpu.as_ref(), tp);
        scheduling.step_tokens = flags.max_num_batched_tokens.unwrap_or(scheduling.step_tokens);
        scheduling.sequences = flags.max_num_seqs.unwrap_or(scheduling.sequences);

        let mut notes = Vec::new();
        let workload = workload(&options.workload, &mut notes)?;
        ensure!(
            workload.is_some() || options.sweep.target_ttft.is_none(),
            "--target-ttft needs a workload: give --trace, or --users and --context"
        );
        let (capacities, left_out) =
            grid(&options.sweep).settings(&model, &memory, scheduling, workload.as_ref())?;
        notes.extend(left_out.iter().map(|reason| format!("Left out: {reason}.")));
        notes.extend(caveats(&model, workload.as_ref(), &capacities, calibration.disk_gbps));
        let forecast = workload.map(|workload| {
            let (step_tokens, disk_gbps) = (scheduling.step_tokens, calibration.disk_gbps);
            let speeds = Speeds::new(&model, gpu.as_ref(), &measured, step_tokens, disk_gbps)?;
            let (model, policy) = (model.clone(), flags.policy);
            let scenario = Scenario { model, speeds, scheduling, policy, workload };
            Forecast::make(&scenario, &capacities, options)
        });
        Ok(Self {
            basis: "modelled",
            model_name: name.clone(),
            kv_bytes_per_token: model.kv_bytes_per_token,
            engine_capacity_tokens: capacities.first().map_or(0, |setting| setting.engine_tokens),
            forecast: forecast.transpose()?,
            model,
            gpu,
            memory,
            scheduling,
            notes,
            capacities,
        })
    }
}

impl Forecast {
    fn make(scenario: &Scenario, settings: &[Setting], options: &Options) -> anyhow::Result<Self> {
        let Scenario { model, speeds, scheduling, workload, .. } = scenario;
        let bar = output::progress("simulating".into(), settings.len())?;
        let points = kvcache_plan::sweep(scenario, settings, || bar.inc(1));
        let statistic = options.sweep.target_stat;
        let target = options.sweep.target_ttft.map(|seconds| Target { seconds, statistic });
        let recommendation = kvcache_plan::recommend(&points, target).context("no setting fits")?;
        let (mean_prompt_tokens, step_tokens) =
            (workload.mean_prompt_tokens(), scheduling.step_tokens);
        Ok(Self {
            speeds: *speeds,
            workload: WorkloadSummary {
                requests: workload.requests(),
                mean_prompt_tokens,
                distinct_tokens: workload.distinct_tokens(),
                cold_ttft_seconds: speeds.cold_seconds(model, step_tokens, mean_prompt_tokens),
            },
            flags: Flags::of(&recommendation.point.setting, model, options),
            points,
            target,
            recommendation,
        })
    }
}

impl Flags {
    fn of(setting: &Setting, model: &Model, Options { deployment, .. }: &Options) -> Self {
        let kvcache = [
            Some(format!("--dram {}", exact_size(setting.dram_bytes))),
            (setting.hbm_bytes > 0).then(|| format!("--hbm {}", exact_size(setting.hbm_bytes))),
            (setting.disk_bytes > 0)
                .then(|| format!("--disk DIR --disk-size {}", exact_size(setting.disk_bytes))),
            (deployment.policy != Policy::default())
                .then(|| format!("--policy {}", deployment.policy)),
        ];
        let vllm = [
            Some(setting.engine.flag()),
            lacks_room_for_context(setting, model).then(|| "--max-model-len auto".into()),
            (deployment.tp > 1).then(|| format!("--tensor-parallel-size {}", deployment.tp)),
            (deployment.dtype == ModelDtype::Float32).then(|| "--dtype float32".into()),
            (deployment.kv_dtype == KvDtype::Fp8).then(|| "--kv-cache-dtype fp8".into()),
            deployment.max_num_batched_tokens.map(|n| format!("--max-num-batched-tokens {n}")),
            deployment.max_num_seqs.map(|n| format!("--max-num-seqs {n}")),
        ];
        let join = |flags: &[Option<String>]| {
            flags.iter().flatten().cloned().collect::<Vec<_>>().join(" ")
        };
        let kvcache = (setting.dram_bytes > 0).then(|| join(&kvcache));
        Self { kvcache, vllm: join(&vllm) }
    }
}

/// Whether vLLM's cache is smaller than the model's longest context. vLLM then refuses to start
/// without `--max-model-len`.
fn lacks_room_for_context(setting: &Setting, model: &Model) -> bool {
    model.context_tokens_max.is_some_and(|context| setting.engine_tokens < context)
}

fn workload(flags: &WorkloadFlags, notes: &mut Vec<String>) -> anyhow::Result<Option<Workload>> {
    let mut workload = match (&flags.trace, flags.users.zip(flags.context)) {
        (Some(trace), _) => Workload::read_trace(trace)?,
        (None, Some((users, context))) => {
            let &WorkloadFlags { shared_fraction, question_tokens, turns, .. } = flags;
            let think_seconds = flags.think_time;
            notes.push(format!(
                "Each of {users} users asks {turns} questions of {question_tokens} tokens, a mean of \
                 {think_seconds} s after each answer. They start once each context has been computed."
            ));
            Workload::of_users(Users {
                users,
                context,
                shared_fraction,
                question_tokens,
                turns,
                think_seconds,
            })?
        }
        (None, None) => return Ok(None),
    };
    workload.speed_up(flags.trace_speed);
    if let unknown @ 1.. = workload.assume_output_tokens(flags.output_tokens) {
        notes
            .push(format!("{unknown} answers are assumed to have {} tokens.", flags.output_tokens));
    }
    Ok(Some(workload))
}

fn grid(flags: &SweepFlags) -> Grid {
    let pools = flags.kv_cache_memory.iter().map(|size| EngineSize::KvCacheMemoryBytes(size.0));
    let shares = flags.gpu_mem.iter().filter(|_| flags.kv_cache_memory.is_empty());
    let mut engines = Vec::new();
    for engine in pools.chain(shares.copied().map(EngineSize::GpuMem)) {
        engines.extend((!engines.contains(&engine)).then_some(engine));
    }
    Grid { engines, hbm: flags.hbm.clone(), dram: flags.dram.clone(), disk: flags.disk.clone() }
}

fn caveats(
    model: &Model,
    workload: Option<&Workload>,
    settings: &[Setting],
    disk_gbps: f64,
) -> Vec<String> {
    let longest = workload.map_or(0, Workload::longest_request_tokens);
    let too_long = model.context_tokens_max.filter(|&most| most < longest);
    let uses_disk = settings.iter().any(|setting| setting.disk_bytes > 0);
    let notes = [
        too_long.map(|most| {
            format!(
                "The longest request has {longest} tokens, and the model's config allows {most}."
            )
        }),
        model.is_hybrid().then(|| {
            let context =
                if workload.is_some() { "the mean prompt" } else { "the longest context" };
            format!(
                "This model's sliding windows ({} tokens) and recurrent state ({} on each GPU) do \
                 not grow with a request, so vLLM's capacity is an estimate for {context}.",
                model.window_tokens,
                ByteSize(model.state_bytes_per_gpu)
            )
        }),
        settings.iter().any(|setting| lacks_room_for_context(setting, model)).then(|| {
            "Where vLLM holds less than the model's longest context, it needs --max-model-len.".into()
        }),
        model.weights_may_be_larger.then(|| {
            "Some layers are not quantised, so the weights may be larger: give --weights.".into()
        }),
        workload.filter(|w| w.mean_prompt_tokens() < 4 * BLOCK_TOKENS).map(|_| {
            format!("Hits are modelled in blocks of {BLOCK_TOKENS} tokens, so prompts this short hit more than is shown.")
        }),
        workload.filter(|w| 4 * w.output_tokens() > w.distinct_tokens()).map(|_| {
            "Answers are a large part of all tokens, and the cache space that finished answers \
             take is not modelled: choose a larger pool.".into()
        }),
        uses_disk.then(|| {
            format!("The disk is assumed to read {disk_gbps} GB/s: give --disk-gbps for yours.")
        }),
    ];
    notes.into_iter().flatten().collect()
}
