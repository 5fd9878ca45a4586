//! What `/metrics` and the page's JSON say after a scripted run.

use std::collections::HashMap;

use kvcache_client::{Client, Identity};
use kvcache_core::Namespace;
use kvcache_proto::v1::ReportRequest;

use crate::http::{HERE, get, serve};
use crate::raw_client::RawClient;
use crate::support::{Engine, TIMEOUT, TestHost};

pub const HOSTILE: &str = "a\"} 1\nkvcache_leases 7\\\x1b[31m<b>";

/// A miss, a half hit and a full hit, of eight 4 KiB blocks each.
pub fn script(host: &TestHost) -> Engine {
    let engine = Engine::attach(&host.socket(), 8, 4096);
    let keys = engine.keys(1, 8);
    for (hits, stored) in [(0, 4), (4, 8), (8, 8)] {
        assert_eq!(engine.search(&keys), Ok(hits));
        if hits > 0 {
            assert_eq!(engine.load(&keys[..hits]), Ok(hits));
        }
        if stored > hits {
            engine.store(&keys[..stored]).unwrap();
        }
    }
    let reporter = RawClient::connect(host);
    let report = ReportRequest { loaded_tokens: 192, saved_seconds: 1.5, ..Default::default() };
    reporter.runtime.block_on(reporter.rpc().report(report)).unwrap();
    engine
}

/// Announces an engine whose own name and whose model's are both hostile.
pub fn hostile_engine(host: &TestHost, like: &Engine, digest: u8) -> Client {
    let (digest, model) = ([digest; 32], HOSTILE.into());
    let namespace = Some(Namespace { digest, model, ..like.namespace.clone() });
    let identity = Identity { name: HOSTILE.into(), namespace, ..Default::default() };
    let client = Client::new(&host.socket(), identity).unwrap();
    client.attached(TIMEOUT).unwrap();
    client
}

fn body(host: &TestHost, route: &str) -> String {
    get(host, HERE, route, "").split_once("\r\n\r\n").unwrap().1.into()
}

/// Returns each series by its name and labels, without the prefix `kvcache_`.
fn scrape(host: &TestHost) -> HashMap<String, f64> {
    let mut samples = HashMap::new();
    for line in body(host, "metrics").lines().filter(|line| !line.starts_with('#')) {
        let (series, value) = line.strip_prefix("kvcache_").unwrap().rsplit_once(' ').unwrap();
        assert_eq!(samples.insert(series.into(), value.parse().unwrap()), None, "{series}");
    }
    samples
}

#[test]
fn counters_equal_a_scripted_runs_totals() {
    let host = TestHost::new();
    let _daemon = host.start(&mut serve(&host, "0"));
    let engine = script(&host);
    let samples = scrape(&host);
    let model = format!(r#"{{model="m",digest="{}"}}"#, hex::encode(engine.namespace.digest));
    for (series, value) in [
        ("lookups_total", 3),
        ("looked_up_blocks_total", 24),
        ("loaded_tokens_total", 192),
        ("leases", 0),
        (r#"tier_capacity_bytes{tier="dram"}"#, 1 << 20),
        (r#"tier_used_bytes{tier="dram"}"#, 8 * 4096),
        (r#"tier_blocks{tier="dram"}"#, 8),
        (r#"tier_hit_blocks_total{tier="dram"}"#, 12),
        (r#"tier_loaded_bytes_total{tier="dram"}"#, 12 * 4096),
        (r#"tier_stored_bytes_total{tier="dram"}"#, 8 * 4096),
        (r#"tier_evicted_blocks_total{tier="dram"}"#, 0),
        (r#"operation_duration_seconds_count{operation="lookup"}"#, 3),
        (r#"operation_duration_seconds_bucket{operation="lookup",le="+Inf"}"#, 3),
        (r#"operation_duration_seconds_count{operation="load"}"#, 2),
        (r#"operation_duration_seconds_count{operation="store"}"#, 2),
        (&format!("model_dram_tokens{model}"), 8 * 16),
        (&format!("model_used_bytes{model}"), 8 * 4096),
    ] {
        assert_eq!(samples.get(series), Some(&f64::from(value)), "{series}");
    }
    assert_eq!(samples["prefill_saved_seconds_total"], 1.5);
    assert!(!samples.keys().any(|series| series.contains(r#"tier="disk""#)));

    let json: serde_json::Value = serde_json::from_str(&body(&host, "status.json")).unwrap();
    assert_eq!(json["tiers"], host.status().unwrap()["tiers"]);
}

#[test]
fn a_shared_folder_reports_its_size() {
    let host = TestHost::new();
    let remote = format!("--remote=file://{}", host.file("shared").display());
    let _daemon = host.start(serve(&host, "0").args([&remote, "--remote-size=64MiB"]));
    let capacity = scrape(&host)[r#"tier_capacity_bytes{tier="remote"}"#];
    assert_eq!(capacity, f64::from(64 << 20));
}

#[test]
fn hostile_and_repeated_names_stay_labels_of_their_own_series() {
    let host = TestHost::new();
    let _daemon = host.start(&mut serve(&host, "0"));
    let engine = Engine::attach(&host.socket(), 1, 4096);
    let _twins = [1, 2].map(|digest| hostile_engine(&host, &engine, digest));
    let samples = scrape(&host);
    let label = concat!(r#"a\"} 1\nkvcache_leases 7\\"#, "\x1b[31m<b>");
    for digest in ["01", "02"].map(|byte| byte.repeat(32)) {
        assert_eq!(samples[&format!(r#"model_engines{{model="{label}",digest="{digest}"}}"#)], 1.0);
    }
    assert_eq!((samples["engines"], samples["leases"]), (2.0, 0.0));
}

#[test]
fn the_manual_names_every_family() {
    let host = TestHost::new();
    // A family appears only if it has a series, so the daemon gets a disk, a model and a quota.
    let mut command = serve(&host, "0");
    let _daemon = host.start(command.args(["--disk-size=1GiB", "--disk"]).arg(host.file("disk")));
    let _engine = script(&host);
    assert!(
        host.command(&["quota", "--model=m", "--dram=1MiB"]).output().unwrap().status.success()
    );
    let (text, manual) =
        (body(&host, "metrics"), include_str!("../../../../docs/reference/monitoring.md"));
    let families = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert!(families.clone().count() >= 37);
    let missing: Vec<_> = families.filter(|name| !manual.contains(&format!("`{name}`"))).collect();
    assert!(missing.is_empty(), "{missing:?}");
}
