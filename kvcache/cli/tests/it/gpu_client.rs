//! Workers with pages on a fake GPU, against the real daemon: pinning and the HBM tier.

use std::time::Duration;

use kvcache_client::{Direction, Error, Job};
use kvcache_core::HINT_LIFETIME;
use kvcache_transfer::gpu::{Device, Method, Paths, Vendor, Workload};
use rustix::process::Signal;
use serde_json::Value;

use crate::fake_gpu::{FakeGpu, VENDORS};
use crate::support::{Engine, TIMEOUT, TestHost, eventually, refusal};

const PAGE_BYTES: usize = 256 << 10;
const MIB: usize = 1 << 20;

fn engine(host: &TestHost, paths: &Paths, pages: usize) -> Engine {
    let engine = Engine::on_gpu(&host.socket(), paths, pages, PAGE_BYTES);
    engine.worker.prepare_gpu(TIMEOUT);
    engine
}

/// The number of pages that the HBM tier holds, and has loaded, promoted and demoted.
fn hbm(host: &TestHost) -> [u64; 4] {
    let mut status = Value::Null;
    eventually(|| {
        status = host.status().unwrap();
        status["leases"] == 0
    });
    let field = |name: &str| status["tiers"]["hbm"][name].as_u64().unwrap();
    let pages = |name| field(name) / PAGE_BYTES as u64;
    [field("blocks"), pages("loaded_bytes"), pages("stored_bytes"), field("evicted_blocks")]
}

/// The MiB of each pool segment that has been pinned.
fn pinned_segments(fake: &FakeGpu) -> Vec<usize> {
    let size = |call: &String| call.strip_suffix(" kvcache-pin")?.parse::<usize>().ok();
    fake.calls("pin").iter().filter_map(size).map(|bytes| bytes / MIB).collect()
}

/// An engine that has used and pinned the whole of a pool of 4 MiB.
fn pinned_engine(host: &TestHost, fake: &FakeGpu) -> Engine {
    let engine = engine(host, &fake.paths(Method::Dma), 4);
    assert_eq!(engine.store(&engine.keys(1, 4)), Ok(4));
    eventually(|| engine.worker.pin_cost().host_bytes == 4 * MIB as u64);
    engine
}

#[test]
fn a_pool_that_cannot_be_pinned_still_works_and_the_cause_is_named() {
    let refusals = [("pin-limit", 100 * MIB, "ulimit"), ("total-bytes", 300 * MIB, "gpu-memory")];
    for (limit, bytes, remedy) in refusals {
        let (fake, host) = (FakeGpu::new(Vendor::Hip), TestHost::new());
        let _daemon = host.serve("128MiB");
        let engine = engine(&host, &fake.set(limit, bytes).paths(Method::Kernel), 32);
        let keys = engine.keys(1, 32);
        fake.forget_calls();
        assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(32), Ok(32)));
        assert_eq!(fake.calls("launch"), ["128", "128"]);
        eventually(|| engine.worker.take_warnings().iter().any(|text| text.contains(remedy)));
        assert_eq!(pinned_segments(&fake), [0; 0]);
    }
}

#[test]
fn a_rank_pins_only_the_segments_that_its_jobs_use_and_the_daemon_touches_no_gpu() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let daemon = fake.serve(&host, &["--dram=132MiB"]);
    eventually(|| host.log().contains("DRAM pool ready"));
    let paths = fake.paths(Method::Dma);
    fake.forget_calls();
    let engine = engine(&host, &paths, 16);
    engine.worker.begin_serving();
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(fake.calls("pin"), [""; 0]);
    // The first store fills the smaller segment, which fits best.
    for (prompt, pinned) in [(1, &[4][..]), (2, &[4, 128])] {
        assert_eq!(engine.store(&engine.keys(prompt, 16)), Ok(16));
        eventually(|| pinned_segments(&fake) == pinned);
    }
    eventually(|| engine.worker.pin_cost().host_bytes == 132 * MIB as u64);
    assert!(!daemon.file("maps").contains("libcuda"));

    drop(daemon);
    eventually(|| fake.calls("unpin").len() >= 2);
    assert_eq!(fake.calls("unpin").len(), 2, "{:?}", fake.calls(""));
    let _daemon = host.serve("6MiB");
    eventually(|| engine.store(&engine.keys(1, 16)) == Ok(16));
    eventually(|| engine.worker.pin_cost().host_bytes == 6 * MIB as u64);
}

#[test]
fn a_segment_that_met_a_full_gpu_is_pinned_once_there_is_room() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let _daemon = host.serve("4MiB");
    let engine = engine(&host, &fake.set("total-bytes", 300 * MIB).paths(Method::Dma), 4);
    assert_eq!(engine.store(&engine.keys(1, 4)), Ok(4));
    eventually(|| !engine.worker.take_warnings().is_empty());
    fake.set("total-bytes", 1000 * MIB);
    eventually(|| pinned_segments(&fake) == [4]);
}

#[test]
fn no_job_waits_for_pinning() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let _daemon = host.serve("4MiB");
    let engine = engine(&host, &fake.paths(Method::Dma), 4);
    let keys = engine.keys(1, 4);
    fake.set("stall-memory_info", 1);
    assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(4), Ok(4)));
    assert_eq!(pinned_segments(&fake), [0; 0]);
    fake.unset("stall-memory_info");
    eventually(|| pinned_segments(&fake) == [4]);
    assert_eq!(engine.load(&keys), Ok(4));
}

#[test]
fn nothing_is_released_before_the_engine_serves() {
    let (fake, host) = (FakeGpu::new(Vendor::Hip), TestHost::new());
    let daemon = fake.serve(&host, &["--dram=4MiB", "--hbm=2MiB"]);
    let engine = engine(&host, &fake.paths(Method::Dma), 4);
    fake.forget_calls();
    drop(daemon);
    eventually(|| engine.worker.client().attached(TIMEOUT).is_err());
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(fake.calls("release"), [""; 0]);
    engine.worker.begin_serving();
    eventually(|| fake.calls("release").len() == 1);
}

#[test]
fn a_frozen_daemons_pool_stays_pinned() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let daemon = host.serve("4MiB");
    let engine = pinned_engine(&host, &fake);
    let keys = engine.keys(1, 4);
    fake.forget_calls();
    daemon.signal(Signal::STOP);
    assert_eq!(engine.load(&keys), Err(Error::Timeout));
    daemon.signal(Signal::CONT);
    eventually(|| engine.load(&keys) == Ok(4));
    assert_eq!([fake.calls("unpin"), fake.calls("pin")], [[""; 0]; 2]);
}

#[test]
fn a_load_that_outlasts_its_session_still_gets_its_own_bytes() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let daemon = host.serve("2MiB");
    let paths = fake.paths(Method::Dma);
    let (slow, other) = (engine(&host, &paths, 4), Engine::attach(&host.socket(), 4, PAGE_BYTES));
    let keys = slow.keys(1, 4);
    assert_eq!(slow.store(&keys), Ok(4));
    slow.wipe();
    let mut model = Workload::new(paths.device(), 1, Duration::from_millis(1)).unwrap();
    fake.set("stall-compute", 1);
    model.queue_compute().unwrap();
    let after = Some(model.fence().unwrap().into());
    slow.worker.submit([Job { after, ..slow.job(Direction::Load, &keys, 0..4) }]);
    eventually(|| host.status().unwrap()["leases"] == 1);

    daemon.signal(Signal::STOP);
    assert_eq!(slow.search(&keys), Err(Error::Timeout));
    daemon.signal(Signal::CONT);
    slow.reattach();
    // Once every hint has expired, three times the pool's size is stored.
    std::thread::sleep(HINT_LIFETIME);
    (2..8).for_each(|prompt| assert_eq!(other.store(&other.keys(prompt, 4)), Ok(4)));
    assert_eq!(slow.worker.take_outcomes(Duration::ZERO), []);

    fake.unset("stall-compute");
    assert_eq!(slow.worker.take_outcomes(TIMEOUT).pop().unwrap().blocks, Ok(4));
    slow.assert_holds(&keys);
    eventually(|| host.status().unwrap()["leases"] == 0);
}

#[test]
fn a_failed_copy_stores_nothing_and_the_next_one_works() {
    let (fake, host) = (FakeGpu::new(Vendor::Hip), TestHost::new());
    let _daemon = host.serve("4MiB");
    let engine = engine(&host, &fake.paths(Method::Dma), 4);
    let keys = engine.keys(1, 4);
    fake.set("fail-batch", 1);
    assert!(engine.store(&keys).unwrap_err().to_string().contains("hipMemcpyBatchAsync"));
    fake.unset("fail-batch");
    assert_eq!(engine.load(&keys), Ok(0));
    assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(4), Ok(4)));
}

#[test]
fn loaded_blocks_are_promoted_outlive_their_engine_and_are_demoted_tail_first() {
    for (vendor, version) in
        [(Vendor::Cuda, 13_000), (Vendor::Hip, 60_400_000), (Vendor::Hip, 70_100_000)]
    {
        let (fake, host) = (FakeGpu::new(vendor), TestHost::new());
        // The HBM tier has room for seven pages beside the stamp at its end.
        let _daemon = fake.set("version", version).serve(&host, &["--dram=8MiB", "--hbm=2MiB"]);
        let paths = fake.paths(Method::Dma);
        let first = engine(&host, &paths, 8);
        let (long, short) = (first.keys(1, 8), first.keys(2, 3));
        assert_eq!((first.store(&long), first.store(&short)), (Ok(8), Ok(3)));
        assert_eq!(hbm(&host), [0; 4]);
        assert_eq!((first.load(&long), hbm(&host)), (Ok(8), [7, 0, 7, 0]));
        drop(first);

        let second = engine(&host, &paths, 8);
        assert_eq!((second.load(&long), hbm(&host)), (Ok(8), [7, 7, 7, 0]));
        assert_eq!((second.load(&short), hbm(&host)), (Ok(3), [7, 7, 10, 3]));
        assert_eq!((second.load(&long[..4]), hbm(&host)), (Ok(4), [7, 11, 10, 3]));
        assert_eq!(host.status().unwrap()["tiers"]["dram"]["loaded_bytes"], 12 * PAGE_BYTES);
    }
}

#[test]
fn only_the_named_gpus_get_a_pool_and_a_dead_daemons_is_let_go() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let flags = ["--dram=8MiB", "--hbm=4MiB", "--hbm-gpus=gpu-BBBBBBBB"];
    let daemon = fake.set("gpus", 2).serve(&host, &flags);
    let gpus = host.status().unwrap()["gpus"].as_object().unwrap().clone();
    assert!(gpus.keys().eq(["GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb"]));
    let engines = [0, 1].map(|ordinal| {
        let device = Device::open(&fake.driver(), ordinal).unwrap();
        let engine = engine(&host, &Paths::check(&device, Method::Dma).unwrap(), 2);
        let keys = engine.keys(1, 2);
        assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(2), Ok(2)));
        assert_eq!(hbm(&host)[0], 2 * ordinal as u64);
        engine
    });
    fake.forget_calls();
    drop(daemon);
    eventually(|| fake.calls("release").len() == 1);
    drop(engines);
}

#[test]
fn a_worker_that_cannot_trust_the_tier_loads_from_dram() {
    for fault in
        ["fail-import", "corrupt-import", "fail-allow", "corrupt-copy_within", "fail-copy_within"]
    {
        let (fake, host) = (FakeGpu::new(Vendor::Hip), TestHost::new());
        let _daemon = fake.serve(&host, &["--dram=8MiB", "--hbm=2MiB"]);
        let paths = fake.paths(Method::Plain);
        // The last fault is set only after the start-up checks, so that it fails a promotion.
        fake.set(if fault == "fail-copy_within" { "none" } else { fault }, 1);
        let engine = engine(&host, &paths, 2);
        fake.set(fault, 1);
        let keys = engine.keys(1, 2);
        assert_eq!([engine.store(&keys), engine.load(&keys)], [Ok(2), Ok(2)]);
        assert_eq!((hbm(&host), engine.load(&keys)), ([0; 4], Ok(2)));
        assert!(engine.worker.take_warnings()[0].contains("HBM tier"), "{fault}");
    }
}

#[test]
fn an_hbm_pool_that_cannot_be_had_is_refused_with_the_cause() {
    for vendor in VENDORS {
        let (fake, host) = (FakeGpu::new(vendor), TestHost::new());
        let refused = |flags: &[&str], causes: &[&str]| {
            let message = refusal(fake.command(&host, &["serve", "--dram=1MiB"]).args(flags));
            assert!(causes.iter().all(|cause| message.contains(cause)), "{message}");
            assert!(!host.socket().exists());
        };
        refused(&["--hbm=20GiB"], &["20 GiB", "4 GiB free of 4 GiB", "GPU-aaaaaaaa"]);
        refused(&["--hbm=1MiB"], &["the least", "2 MiB"]);
        refused(&["--hbm=2MiB", "--hbm-gpus=0"], &["no GPU \"0\"", "GPU-aaaaaaaa"]);
        refused(&["--hbm-gpus=GPU-aaaa"], &["--hbm <SIZE>"]);
        refused(&["--numa-nodes=999"], &["no NUMA node 999"]);
        fake.set("fail-export", 1);
        refused(&["--hbm=2MiB"], &["MemExportToShareableHandle failed"]);
        fake.set("gpus", 0);
        refused(&["--hbm=2MiB"], &["finds no GPU"]);
        std::fs::remove_file(&fake.library).unwrap();
        refused(&["--hbm=2MiB"], &["no GPU driver was found"]);
    }
}

#[test]
fn a_takeover_keeps_the_hbm_tier_for_old_and_new_workers() {
    let (fake, host) = (FakeGpu::new(Vendor::Cuda), TestHost::new());
    let old = fake.serve(&host, &["--dram=8MiB", "--hbm=4MiB"]);
    let paths = fake.paths(Method::Dma);
    let first = engine(&host, &paths, 4);
    let keys = first.keys(1, 4);
    assert_eq!((first.store(&keys), first.load(&keys)), (Ok(4), Ok(4)));
    assert_eq!(hbm(&host), [4, 0, 4, 0]);
    let _new = host.replace(old, &mut fake.command(&host, &["serve", "--takeover"]));
    assert_eq!((first.load(&keys), engine(&host, &paths, 4).load(&keys)), (Ok(4), Ok(4)));
    assert_eq!(hbm(&host), [4, 8, 4, 0]);
}
