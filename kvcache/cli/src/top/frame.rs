//! Renders one frame from the last minute's statuses. The daemon's web page has the same figures.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvcache_core::ByteSize;
use kvcache_proto::v1::{Histogram, Model, StatusResponse, Tier};

use crate::headline;
use crate::output::{self, printable, table};

const MINUTE: Duration = Duration::from_secs(60);
const TIERS: [&str; 4] = ["hbm", "dram", "disk", "remote"];
const OPERATIONS: [&str; 5] = ["lookup", "load", "store", "disk_read", "remote_read"];
const NONE: &str = "-";

#[derive(Default)]
pub struct History(VecDeque<(Instant, StatusResponse)>);

impl History {
    pub fn frame(&mut self, at: Instant, now: StatusResponse) -> String {
        // A restart or a takeover resets the totals, so statuses from before it are dropped.
        self.0.retain(|(_, old)| old.pid == now.pid && old.uptime_seconds <= now.uptime_seconds);
        let previous = self.0.back().map(|(then, old)| (at - *then, old));
        let oldest = self.0.iter().find(|(then, _)| at - *then <= MINUTE);
        let oldest = oldest.map_or(&now, |(_, old)| old);
        let mut parts = vec![summary(&now), tiers(&now, previous, oldest), latencies(&now, oldest)];
        parts.extend(models_and_engines(&now));
        self.0.retain(|(then, _)| at - *then <= MINUTE);
        self.0.push_back((at, now));
        parts.join("\n\n")
    }
}

fn summary(status: &StatusResponse) -> String {
    let StatusResponse { version, lookups, hit_blocks, looked_up_blocks, leases, pins, .. } =
        status;
    let [loaded, stored] = [status.loaded_bytes, status.stored_bytes].map(ByteSize);
    let uptime = time(status.uptime_seconds as f64);
    let saved = match (status.unestimated_tokens, status.saved_seconds) {
        (0, seconds) => time(seconds),
        (_, 0.0) => "unknown".into(),
        (_, seconds) => format!("at least {}", time(seconds)),
    };
    let recent = headline::recent(&status.recent.clone().unwrap_or_default());
    let (rate, tokens) = (percent(*hit_blocks, *looked_up_blocks), status.loaded_tokens);
    let mut text = format!(
        "kvcache {version}, up {uptime}. Lookups: {lookups}. Leases: {leases}. Pins: {pins}.\n\
         {recent}\n\
         Prefill saved (estimate): {saved}, by loading {tokens} tokens.\n\
         Lookups found {rate} ({hit_blocks} of {looked_up_blocks} blocks). \
         Loaded: {loaded}. Stored: {stored}."
    );
    if let Some(cause) = status.causes.first() {
        text += &format!("\nMost misses are {}: see `kvcache explain`.", printable(&cause.reason));
    }
    for (name, tier) in status.tiers.iter().filter(|(_, tier)| !tier.fault.is_empty()) {
        text += &format!("\nFAULT in the {name} tier: {}", printable(&tier.fault));
    }
    text
}

fn tiers(
    now: &StatusResponse,
    previous: Option<(Duration, &StatusResponse)>,
    oldest: &StatusResponse,
) -> String {
    let row = |name: &str| {
        let tier = now.tiers.get(name)?;
        let speed = |field: fn(&Tier) -> u64| {
            let rate = previous.and_then(|(elapsed, old)| {
                let growth = field(tier).checked_sub(field(old.tiers.get(name)?))?;
                Some(ByteSize((growth as f64 / elapsed.as_secs_f64()) as u64))
            });
            rate.map_or(NONE.into(), |rate| format!("{rate}/s"))
        };
        let size = |bytes| match tier.capacity_bytes {
            0 => NONE.into(),
            _ => ByteSize(bytes).to_string(),
        };
        let hit_rate = |hits_before: u64, asked_before: u64| match name {
            // Lookups count HBM's blocks as DRAM's.
            "hbm" => NONE.into(),
            _ => percent(
                tier.hit_blocks.saturating_sub(hits_before),
                now.looked_up_blocks.saturating_sub(asked_before),
            ),
        };
        let hits_before = oldest.tiers.get(name).map_or(0, |old| old.hit_blocks);
        Some(vec![
            name.into(),
            percent(tier.used_bytes, tier.capacity_bytes),
            size(tier.used_bytes),
            size(tier.capacity_bytes),
            hit_rate(0, 0),
            hit_rate(hits_before, oldest.looked_up_blocks),
            speed(|tier| tier.loaded_bytes),
            speed(|tier| tier.stored_bytes),
            match tier.compression_ratio {
                0.0 => NONE.into(),
                ratio => format!("{ratio:.2}x"),
            },
        ])
    };
    let header = ["TIER", "FILL", "USED", "SIZE", "HITS", "1 MIN", "LOADING", "STORING", "RATIO"];
    table(&header, TIERS.into_iter().filter_map(row))
}

fn latencies(now: &StatusResponse, oldest: &StatusResponse) -> String {
    let row = |name: &str| {
        let histogram = now.latencies.get(name)?;
        let mut row =
            vec![name.replace('_', " "), histogram.counts.iter().sum::<u64>().to_string()];
        row.extend([0.5, 0.9, 0.99].map(|share| percentile(share, histogram, &[])));
        let earlier = oldest.latencies.get(name).map_or(&[][..], |old| &old.counts);
        row.push(percentile(0.99, histogram, earlier));
        Some(row)
    };
    let header = ["OPERATION", "COUNT", "P50", "P90", "P99", "P99, 1 MIN"];
    table(&header, OPERATIONS.into_iter().filter_map(row))
}

/// Names come last, so that a long one pushes no figure off the screen.
fn models_and_engines(status: &StatusResponse) -> Vec<String> {
    let model_row = |model: &Model| {
        vec![
            model.engines.to_string(),
            ByteSize(model.used_bytes).to_string(),
            model.quota_bytes.map_or(NONE.into(), |bytes| ByteSize(bytes).to_string()),
            model.cached_tokens.to_string(),
            model.disk_tokens.to_string(),
            printable(&model.name),
        ]
    };
    let engines: Vec<_> = (status.clients.iter().filter(|client| !client.model.is_empty()))
        .map(|client| {
            let pid = if client.pid == 0 { NONE.into() } else { client.pid.to_string() };
            vec![pid, printable(&client.name), printable(&client.model)]
        })
        .collect();
    let header = ["ENGINES", "DRAM", "QUOTA", "TOKENS", "ON DISK", "MODEL"];
    let models = table(&header, status.models.iter().map(model_row));
    let engines = match engines.is_empty() {
        true => "No engine is attached.".into(),
        false => table(&["PID", "ENGINE", "MODEL"], engines),
    };
    (!status.models.is_empty()).then_some(models).into_iter().chain([engines]).collect()
}

/// Subtracts the `earlier` counts, and interpolates within a bucket as Prometheus does.
fn percentile(share: f64, histogram: &Histogram, earlier: &[u64]) -> String {
    let counts = (histogram.counts.iter().zip(earlier.iter().chain(std::iter::repeat(&0))))
        .map(|(now, then)| now.saturating_sub(*then) as f64);
    let (mut rank, mut low) = (share * counts.clone().sum::<f64>(), 0.0);
    for (bucket, count) in counts.enumerate() {
        let high = histogram.bounds_seconds.get(bucket).copied();
        if count > 0.0 && rank <= count {
            let within = high.map(|high| time(low + (high - low) * rank / count));
            return within.unwrap_or_else(|| format!("> {}", time(low)));
        }
        (rank, low) = (rank - count, high.unwrap_or(low));
    }
    NONE.into()
}

fn percent(part: u64, whole: u64) -> String {
    if whole == 0 { NONE.into() } else { output::percent(part as f64 / whole as f64) }
}

fn time(seconds: f64) -> String {
    let units = [(86400.0, "d"), (3600.0, "h"), (60.0, "min"), (1.0, "s"), (1e-3, "ms")];
    let least = if seconds == 0.0 { (1.0, "s") } else { (1e-6, "µs") };
    let (size, unit) = units.into_iter().find(|(size, _)| seconds.abs() >= *size).unwrap_or(least);
    format!("{} {unit}", format!("{:.1}", seconds / size).trim_end_matches(".0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_interpolate_and_forget() {
        let (bounds_seconds, counts) = (vec![0.001, 0.002, 0.004], vec![50, 0, 48, 2]);
        let histogram = Histogram { bounds_seconds, counts, sum_seconds: 0.0 };
        let found = [0.25, 0.5, 0.74, 0.99].map(|share| percentile(share, &histogram, &[]));
        assert_eq!(found, ["500 µs", "1 ms", "3 ms", "> 4 ms"]);
        assert_eq!(percentile(0.5, &histogram, &[50, 0, 0, 2]), "3 ms");
        assert_eq!(percentile(0.5, &histogram, &histogram.counts), NONE);
    }

    #[test]
    fn speeds_span_a_frame_and_hits_a_minute_of_one_daemon() {
        let (mut history, start) = (History::default(), Instant::now());
        let mut recent = |seconds, pid, hit_blocks, looked_up_blocks| {
            let dram = Tier { hit_blocks, loaded_bytes: hit_blocks << 10, ..Default::default() };
            let tiers = [("dram".into(), dram)].into();
            let status = StatusResponse { pid, tiers, looked_up_blocks, ..Default::default() };
            let frame = history.frame(start + Duration::from_secs(seconds), status);
            let row = frame.lines().find(|line| line.starts_with("dram")).unwrap();
            row.split_whitespace().skip(4).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(recent(0, 1, 0, 100), "0.0% - - - -");
        assert_eq!(recent(50, 1, 100, 300), "33.3% 50.0% 2 KiB/s 0 B/s -");
        assert_eq!(recent(75, 1, 200, 400), "50.0% 100.0% 4 KiB/s 0 B/s -");
        assert_eq!(recent(76, 2, 500, 500), "100.0% - - - -");
    }
}
