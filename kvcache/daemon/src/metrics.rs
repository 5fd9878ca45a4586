//! The status, in Prometheus's text format. docs/reference/monitoring.md lists the families.

use std::fmt::Display;

use kvcache_proto::v1::{Histogram, Model, StatusResponse, Tier};

/// A family's name, its help, and how to read it from a `T`.
type Family<T> = (&'static str, &'static str, fn(&T) -> u64);

/// The remote tier's size is not known.
const LOCAL_TIER: [Family<Tier>; 4] = [
    ("capacity_bytes", "The size of the pool.", |tier| tier.capacity_bytes),
    ("used_bytes", "The part of the pool that holds blocks.", |tier| tier.used_bytes),
    ("blocks", "Blocks held. In HBM each shard counts.", |tier| tier.blocks),
    ("evicted_blocks_total", "Blocks evicted, or in HBM demoted.", |tier| tier.evicted_blocks),
];
const EVERY_TIER: [Family<Tier>; 2] = [
    ("loaded_bytes_total", "Bytes loaded into engines, or from below into DRAM.", |tier| {
        tier.loaded_bytes
    }),
    ("stored_bytes_total", "Bytes stored, or in HBM promoted.", |tier| tier.stored_bytes),
];
const MEMORY_TIER: [Family<Tier>; 1] =
    [("ready_bytes", "The part of the pool that is allocated so far.", |tier| tier.ready_bytes)];
/// Lookups count HBM's blocks as DRAM's.
const SEARCHED_TIER: [Family<Tier>; 1] =
    [("hit_blocks_total", "Blocks found here, and in no faster tier.", |tier| tier.hit_blocks)];
const LOWER_TIER: [Family<Tier>; 6] = [
    ("up", "0 if the tier is off or takes no writes.", |tier| tier.fault.is_empty().into()),
    ("queued_blocks", "Blocks that wait to be written.", |tier| tier.queued_blocks),
    ("dropped_blocks_total", "Blocks evicted before their write.", |tier| tier.dropped_blocks),
    ("corrupt_blocks_total", "Blocks found damaged, and so missed.", |tier| tier.corrupt_blocks),
    ("bypassed_blocks_total", "Blocks left to a faster engine.", |tier| tier.bypassed_blocks),
    ("read_bytes_per_second", "The speed of recent reads, or 0.", |tier| {
        tier.read_bytes_per_second as u64
    }),
];
const MODEL: [Family<Model>; 6] = [
    ("engines", "Attached engines.", |model| model.engines.into()),
    ("used_bytes", "The DRAM that its blocks take.", |model| model.used_bytes),
    ("dram_tokens", "Tokens held in DRAM.", |model| model.cached_tokens),
    ("disk_tokens", "Tokens held on disk.", |model| model.disk_tokens),
    ("capacity_tokens", "What DRAM would hold of it alone.", |model| model.capacity_tokens),
    ("token_bytes", "The size of a token's KV.", |model| model.bytes_per_token),
];
const DAEMON: [Family<StatusResponse>; 9] = [
    ("uptime_seconds", "The time since the daemon started.", |status| status.uptime_seconds),
    ("lookups_total", "Prompts looked up.", |status| status.lookups),
    ("looked_up_blocks_total", "The blocks of those prompts.", |status| status.looked_up_blocks),
    ("loaded_tokens_total", "Tokens that engines report loading.", |status| status.loaded_tokens),
    ("leases", "Loads and stores in progress.", |status| status.leases),
    ("pins", "Pinned prefixes.", |status| status.pins),
    ("pinned_bytes", "The DRAM that pins hold.", |status| status.pinned_bytes),
    ("clients", "Attached schedulers, workers and others.", |status| status.clients.len() as u64),
    ("engines", "Attached engines.", |status| {
        status.clients.iter().filter(|client| !client.model.is_empty()).count() as u64
    }),
];

pub(crate) fn render(status: &StatusResponse) -> String {
    let mut text = Text(String::new());
    tiers(&mut text, status);
    models(&mut text, status);
    eviction(&mut text, status);
    latencies(&mut text, status);
    text.families("", &DAEMON, &[(String::new(), status)]);
    let help = "The engines' estimate of the prefill time that loads have saved.";
    text.family("prefill_saved_seconds_total", help, [(String::new(), status.saved_seconds)]);
    let protocol = status.protocol_version.to_string();
    let build = labels(&[("version", &status.version), ("protocol", &protocol)]);
    text.family("build_info", "The daemon's version.", [(build, 1)]);
    text.0
}

fn tiers(text: &mut Text, status: &StatusResponse) {
    let of = |names: &[&str]| -> Vec<_> {
        let series = |name: &str| match name {
            "hbm" => (status.gpus.iter())
                .map(|(uuid, tier)| (labels(&[("tier", name), ("gpu", uuid)]), tier))
                .collect(),
            _ => Vec::from_iter(status.tiers.get(name).map(|t| (labels(&[("tier", name)]), t))),
        };
        names.iter().copied().flat_map(series).collect()
    };
    text.families("tier_", &LOCAL_TIER, &of(&["dram", "hbm", "disk"]));
    text.families("tier_", &EVERY_TIER, &of(&["dram", "hbm", "disk", "remote"]));
    text.families("tier_", &MEMORY_TIER, &of(&["dram", "hbm"]));
    text.families("tier_", &SEARCHED_TIER, &of(&["dram", "disk", "remote"]));
    text.families("tier_", &LOWER_TIER, &of(&["disk", "remote"]));
}

fn models(text: &mut Text, status: &StatusResponse) {
    // Names can repeat. The label is not `namespace`, which Kubernetes gives to every target.
    let identity = |model: &Model| labels(&[("model", &model.name), ("digest", &model.namespace)]);
    let models: Vec<_> = status.models.iter().map(|model| (identity(model), model)).collect();
    text.families("model_", &MODEL, &models);
    let quotas = status.quotas.iter().map(|(name, bytes)| (labels(&[("model", name)]), bytes));
    text.family("model_quota_bytes", "The most DRAM that the model may take.", quotas);
}

fn eviction(text: &mut Text, status: &StatusResponse) {
    let Some(eviction) = &status.eviction else { return };
    let order = labels(&[("policy", &eviction.policy), ("leader", &eviction.leader)]);
    text.family("eviction_info", "The policy, and the order that evicts just now.", [(order, 1)]);
    let help = "Blocks not stored, since all that could have made room was worth more.";
    text.family("declined_blocks_total", help, [(String::new(), eviction.declined_blocks)]);
    let help = "Blocks in the history of prompts.";
    text.family("remembered_blocks", help, [(String::new(), eviction.remembered_blocks)]);
    let estimates = (eviction.estimates.iter())
        .map(|estimate| (labels(&[("scale", &estimate.scale.to_string())]), estimate.hit_rate));
    text.family("modelled_hit_ratio", "The hit rate with a DRAM pool of this scale.", estimates);
}

fn latencies(text: &mut Text, status: &StatusResponse) {
    const NAME: &str = "operation_duration_seconds";
    text.head(NAME, "The time that an operation takes.", "histogram");
    for (operation, Histogram { bounds_seconds, counts, sum_seconds }) in &status.latencies {
        let bounds = bounds_seconds.iter().map(f64::to_string).chain(["+Inf".into()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(counts) {
            total += count;
            let bucket = labels(&[("operation", operation), ("le", &bound)]);
            text.sample(&format!("{NAME}_bucket"), &bucket, total);
        }
        let whole = labels(&[("operation", operation)]);
        text.sample(&format!("{NAME}_sum"), &whole, sum_seconds);
        text.sample(&format!("{NAME}_count"), &whole, total);
    }
}

/// Values can be users' text.
fn labels(pairs: &[(&str, &str)]) -> String {
    let quoted = pairs.iter().map(|(name, value)| {
        let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        format!(r#"{name}="{value}""#)
    });
    format!("{{{}}}", quoted.collect::<Vec<_>>().join(","))
}

struct Text(String);

impl Text {
    fn families<T>(&mut self, prefix: &str, families: &[Family<T>], series: &[(String, &T)]) {
        for (name, help, read) in families {
            let samples = series.iter().map(|(labels, source)| (labels.clone(), read(source)));
            self.family(&format!("{prefix}{name}"), help, samples);
        }
    }

    fn family<V: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, V)>,
    ) {
        self.head(name, help, if name.ends_with("_total") { "counter" } else { "gauge" });
        samples.into_iter().for_each(|(labels, value)| self.sample(name, &labels, value));
    }

    fn head(&mut self, name: &str, help: &str, kind: &str) {
        self.0 += &format!("# HELP kvcache_{name} {help}\n# TYPE kvcache_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: impl Display) {
        self.0 += &format!("kvcache_{name}{labels} {value}\n");
    }
}
