//! The benchmarks run and print a report. These tests do not judge the speeds.

use kvcache_transfer::gpu::Vendor;

use crate::fake_gpu::FakeGpu;
use crate::support::{TestHost, json, kvcache, refusal};

#[test]
fn bandwidth_reports_each_direction_and_page_size() {
    let flags = ["--working-set=4MiB", "--job-size=1MiB", "--page-sizes=4K,32K", "--samples=6"];
    let report = json(kvcache(&["bench", "bandwidth"]).args(flags)).unwrap();
    let rows = report["rows"].as_array().unwrap();
    let labels: Vec<_> =
        rows.iter().map(|row| format!("{} {}", row["direction"], row["page_bytes"])).collect();
    assert_eq!(
        labels,
        [r#""store" 4096"#, r#""load" 4096"#, r#""store" 32768"#, r#""load" 32768"#]
    );
    for row in rows {
        assert!(row["gbps"].as_f64() > Some(0.0) && row["ceiling_gbps"].as_f64() > Some(0.0));
        assert!(row["verdict"].is_null(), "a working set this small meets no target");
    }
    let message = refusal(&mut kvcache(&["bench", "bandwidth", "--page-sizes=1GiB"]));
    assert!(message.contains("larger than the working set"), "{message}");
}

#[test]
fn bandwidth_on_a_gpu_covers_every_direction_memory_and_method() {
    let (fake, host) = (FakeGpu::new(Vendor::Hip), TestHost::new());
    let flags = ["--working-set=1MiB", "--page-sizes=4K", "--samples=6", "--gpu", "--plot"];
    let mut command = fake.command(&host, &["bench", "bandwidth"]);
    let report = json(command.args(flags).arg(host.file("plot.svg"))).unwrap();
    let rows = report["rows"].as_array().unwrap();
    let label =
        |row: &serde_json::Value| ["direction", "memory", "method"].map(|k| row[k].to_string());
    assert_eq!(rows.iter().map(label).collect::<std::collections::BTreeSet<_>>().len(), 3 * 7);
    for row in rows {
        let figures = [&row["gbps"], &row["ceiling_gbps"], &row["compute_slowdown"]["median"]];
        assert!(figures.iter().all(|figure| figure.as_f64() > Some(0.0)), "{row}");
    }
    let plot = std::fs::read_to_string(host.file("plot.svg")).unwrap();
    assert!(plot.contains("HBM: both") && plot.contains("pageable, dma"));
}

#[test]
fn lookup_reports_hits_in_full_pools() {
    let flags = ["--tokens=4800", "--blocks=8192", "--baseline-blocks=1024", "--samples=6"];
    let report = json(kvcache(&["bench", "lookup"]).args(flags)).unwrap();
    assert_eq!([&report["rows"][0]["hit_tokens"], &report["rows"][1]["hit_tokens"]], [4800, 1600]);
    assert_eq!(report["daemon_memory"][0]["blocks"], 8192);
}

#[test]
fn stalls_reports_the_longest_lookup_during_each_kind_of_work() {
    let report = json(&mut kvcache(&["bench", "stalls", "--blocks=32768"])).unwrap();
    let rows = report["rows"].as_array().unwrap();
    assert!(rows.iter().any(|row| row["during"] == "takeover"));
    assert!(rows.iter().all(|row| row["worst_ms"].as_f64() > Some(0.0)), "{report}");
}

#[test]
fn ranks_reports_the_daemons_load() {
    let flags = ["--engines=2", "--ranks=3", "--steps=10", "--samples=6"];
    let report = json(kvcache(&["bench", "ranks"]).args(flags)).unwrap();
    for figure in ["stores_per_second", "daemon_cores", "p99_lookup_ms"] {
        assert!(report[figure]["median"].as_f64() > Some(0.0), "{report}");
    }
}
