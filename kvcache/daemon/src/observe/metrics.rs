//! The daemon's status as Prometheus metrics.
//!
//! The `prometheus` crate encodes them. `prometheus-client` writes only OpenMetrics, which would
//! change the content type and the counters' family names.

use kvcache_proto::MISS_REASONS;
use kvcache_proto::v1::{Histogram, Model, StatusResponse, Tier};
use prometheus::TextEncoder;
use prometheus::proto::{self, LabelPair, Metric, MetricFamily, MetricType};

/// A family's name, its help text, and how to read its value from a `T`.
type Family<T> = (&'static str, &'static str, fn(&T) -> u64);
type Labels = Vec<LabelPair>;

/// Of the remote stores, only a shared folder has a size that the daemon knows.
const SIZED_TIER: [Family<Tier>; 2] = [
    ("capacity_bytes", "The size of the pool.", |tier| tier.capacity_bytes),
    ("used_bytes", "The part of the pool that holds blocks.", |tier| tier.used_bytes),
];
const LOCAL_TIER: [Family<Tier>; 2] = [
    ("blocks", "Blocks held. HBM counts each rank's shard.", |tier| tier.blocks),
    ("evicted_blocks_total", "Blocks evicted (HBM: demoted).", |tier| tier.evicted_blocks),
];
const EVERY_TIER: [Family<Tier>; 2] = [
    ("loaded_bytes_total", "Bytes loaded into engines (disk, remote: into DRAM).", |tier| {
        tier.loaded_bytes
    }),
    ("stored_bytes_total", "Bytes stored (HBM: promoted).", |tier| tier.stored_bytes),
];
const MEMORY_TIER: [Family<Tier>; 1] =
    [("ready_bytes", "The part of the pool that is allocated so far.", |tier| tier.ready_bytes)];
/// HBM lacks these, since lookups count its blocks as DRAM's.
const SEARCHED_TIER: [Family<Tier>; 1] =
    [("hit_blocks_total", "Blocks found here, and in no faster tier.", |tier| tier.hit_blocks)];
const LOWER_TIER: [Family<Tier>; 6] = [
    ("up", "0 if the tier is off or takes no writes.", |tier| tier.fault.is_empty().into()),
    ("queued_blocks", "Blocks that wait to be written.", |tier| tier.queued_blocks),
    ("dropped_blocks_total", "Blocks evicted before their write.", |tier| tier.dropped_blocks),
    ("corrupt_blocks_total", "Blocks found damaged, and so missed.", |tier| tier.corrupt_blocks),
    ("bypassed_blocks_total", "Blocks faster to compute than read.", |tier| tier.bypassed_blocks),
    ("read_bytes_per_second", "The speed of recent reads, or 0.", |tier| {
        tier.read_bytes_per_second as u64
    }),
];
const MODEL: [Family<Model>; 6] = [
    ("engines", "Attached engines.", |model| model.engines.into()),
    ("used_bytes", "The DRAM that the model's blocks take.", |model| model.used_bytes),
    ("dram_tokens", "Tokens held in DRAM.", |model| model.cached_tokens),
    ("disk_tokens", "Tokens held on disk.", |model| model.disk_tokens),
    ("capacity_tokens", "Tokens of this model that would fill DRAM.", |model| {
        model.capacity_tokens
    }),
    ("token_bytes", "The size of a token's KV.", |model| model.bytes_per_token),
];
const DAEMON: [Family<StatusResponse>; 10] = [
    ("uptime_seconds", "The time since the daemon started.", |status| status.uptime_seconds),
    ("lookups_total", "Prompts looked up.", |status| status.lookups),
    ("looked_up_blocks_total", "Blocks looked up.", |status| status.looked_up_blocks),
    ("loaded_tokens_total", "Tokens that engines report loading.", |status| status.loaded_tokens),
    ("unestimated_tokens_total", "Loaded tokens whose saved time is unknown.", |status| {
        status.unestimated_tokens
    }),
    ("leases", "Loads and stores in progress.", |status| status.leases),
    ("pins", "Pinned prefixes.", |status| status.pins),
    ("pinned_bytes", "The DRAM that pins hold.", |status| status.pinned_bytes),
    ("clients", "Attached schedulers, workers and others.", |status| status.clients.len() as u64),
    ("engines", "Attached engines.", |status| {
        status.clients.iter().filter(|client| !client.model.is_empty()).count() as u64
    }),
];

pub(crate) fn render(status: &StatusResponse) -> String {
    let mut families = Families::default();
    requests(&mut families, status);
    tiers(&mut families, status);
    models(&mut families, status);
    eviction(&mut families, status);
    let latencies = status.latencies.iter().map(|(operation, times)| histogram(operation, times));
    let help = "The time that an operation takes.";
    families.push("operation_duration_seconds", help, MetricType::HISTOGRAM, latencies.collect());
    families.add_all("", &DAEMON, &[(vec![], status)]);
    let help = "The engines' estimate of the prefill time that loads have saved.";
    families.add("prefill_saved_seconds_total", help, [(vec![], status.saved_seconds)]);
    let protocol = status.protocol_version.to_string();
    let build = labels(&[("version", &status.version), ("protocol", &protocol)]);
    families.add("build_info", "The daemon's version.", [(build, 1.0)]);
    // The encoder refuses only a family with no name or no series, and `push` adds neither.
    TextEncoder.encode_to_string(&families.0).unwrap_or_default()
}

/// Every series starts at zero, so that `rate` sees the first request.
fn requests(families: &mut Families, status: &StatusResponse) {
    let total = status.total.clone().unwrap_or_default();
    families.add(
        "requests_total",
        "Requests that engines report.",
        [(vec![], total.requests as f64)],
    );
    let loaded =
        ["dram", "disk", "remote"].map(|tier| (tier, total.tiers.get(tier).copied().unwrap_or(0)));
    let sources = loaded
        .into_iter()
        .chain([("local", total.local_tokens), ("computed", total.computed_tokens)]);
    let sources = sources.map(|(source, tokens)| (labels(&[("source", source)]), tokens as f64));
    families.add("prompt_tokens_total", "Their prompt tokens, by where the KV came from.", sources);
    let missed = |reason| total.misses.get(reason).map_or(0.0, |&tokens| tokens as f64);
    let reasons = MISS_REASONS.map(|reason| (labels(&[("reason", reason)]), missed(reason)));
    families.add("missed_tokens_total", "Their computed prompt tokens, by cause.", reasons);
}

fn tiers(families: &mut Families, status: &StatusResponse) {
    let of = |names: &[&str]| -> Vec<_> {
        let series = |name: &str| match name {
            "hbm" => (status.gpus.iter())
                .map(|(uuid, tier)| (labels(&[("tier", name), ("gpu", uuid)]), tier))
                .collect(),
            _ => Vec::from_iter(status.tiers.get(name).map(|t| (labels(&[("tier", name)]), t))),
        };
        names.iter().copied().flat_map(series).collect()
    };
    let mut sized = of(&["dram", "hbm", "disk"]);
    sized.extend(of(&["remote"]).into_iter().filter(|(_, tier)| tier.capacity_bytes > 0));
    families.add_all("tier_", &SIZED_TIER, &sized);
    families.add_all("tier_", &LOCAL_TIER, &of(&["dram", "hbm", "disk"]));
    families.add_all("tier_", &EVERY_TIER, &of(&["dram", "hbm", "disk", "remote"]));
    families.add_all("tier_", &MEMORY_TIER, &of(&["dram", "hbm"]));
    families.add_all("tier_", &SEARCHED_TIER, &of(&["dram", "disk", "remote"]));
    families.add_all("tier_", &LOWER_TIER, &of(&["disk", "remote"]));
    let ratios =
        of(&["disk", "remote"]).into_iter().map(|(own, tier)| (own, tier.compression_ratio));
    families.add("tier_compression_ratio", "Raw size over stored size, or 0 if empty.", ratios);
}

fn models(families: &mut Families, status: &StatusResponse) {
    // Namespaces can share a model's name, so the digest tells them apart. Its label is not
    // `namespace`, which Kubernetes gives to every target.
    let identity = |model: &Model| labels(&[("model", &model.name), ("digest", &model.namespace)]);
    let models: Vec<_> = status.models.iter().map(|model| (identity(model), model)).collect();
    families.add_all("model_", &MODEL, &models);
    let quotas =
        status.quotas.iter().map(|(name, &bytes)| (labels(&[("model", name)]), bytes as f64));
    families.add("model_quota_bytes", "The most DRAM that the model may take.", quotas);
}

fn eviction(families: &mut Families, status: &StatusResponse) {
    let Some(eviction) = &status.eviction else { return };
    let policies = labels(&[("policy", &eviction.policy), ("leader", &eviction.leader)]);
    let help = "The configured eviction policy, and the one in use now (leader).";
    families.add("eviction_info", help, [(policies, 1.0)]);
    let help = "Blocks not stored, since the policy scored all evictable blocks higher.";
    families.add("declined_blocks_total", help, [(vec![], eviction.declined_blocks as f64)]);
    let help = "Blocks in the policy's history of prompts.";
    families.add("remembered_blocks", help, [(vec![], eviction.remembered_blocks as f64)]);
    let estimates = (eviction.estimates.iter())
        .map(|estimate| (labels(&[("scale", &estimate.scale.to_string())]), estimate.hit_rate));
    families.add("modelled_hit_ratio", "The hit rate with a DRAM pool of this scale.", estimates);
}

fn histogram(operation: &str, times: &Histogram) -> Metric {
    let mut total = 0;
    let buckets = times.bounds_seconds.iter().zip(&times.counts).map(|(&bound, count)| {
        total += count;
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(total);
        bucket
    });
    let mut histogram = proto::Histogram::default();
    histogram.set_bucket(buckets.collect());
    histogram.set_sample_count(times.counts.iter().sum());
    histogram.set_sample_sum(times.sum_seconds);
    let mut metric = Metric::from_label(labels(&[("operation", operation)]));
    metric.set_histogram(histogram);
    metric
}

fn labels(pairs: &[(&str, &str)]) -> Labels {
    let label = |&(name, value): &(&str, &str)| {
        let mut label = LabelPair::default();
        label.set_name(name.into());
        label.set_value(value.into());
        label
    };
    pairs.iter().map(label).collect()
}

#[derive(Default)]
struct Families(Vec<MetricFamily>);

impl Families {
    fn add_all<T>(&mut self, prefix: &str, families: &[Family<T>], series: &[(Labels, &T)]) {
        for (name, help, read) in families {
            let samples = series.iter().map(|(labels, item)| (labels.clone(), read(item) as f64));
            self.add(&format!("{prefix}{name}"), help, samples);
        }
    }

    /// Adds a counter if the name ends in `_total`, and otherwise a gauge.
    fn add(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
        let metrics = samples.into_iter().map(|(labels, value)| {
            // The encoder reads whichever of the two the family's type names.
            let (mut counter, mut gauge) = (proto::Counter::default(), proto::Gauge::default());
            counter.set_value(value);
            gauge.set_value(value);
            let mut metric = Metric::from_label(labels);
            metric.set_counter(counter);
            metric.set_gauge(gauge);
            metric
        });
        let kind = if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE };
        self.push(name, help, kind, metrics.collect());
    }

    fn push(&mut self, name: &str, help: &str, kind: MetricType, metrics: Vec<Metric>) {
        if !metrics.is_empty() {
            let mut family = MetricFamily::default();
            family.set_name(format!("kvcache_{name}"));
            family.set_help(help.into());
            family.set_field_type(kind);
            family.set_metric(metrics);
            self.0.push(family);
        }
    }
}
