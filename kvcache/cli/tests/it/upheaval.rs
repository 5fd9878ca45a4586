//! Engines store and load while the daemon is cleared, resized, limited and replaced.

use std::sync::atomic::{AtomicBool, Ordering};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Engine, TestHost, eventually, json};

/// Returns how many blocks it loaded. Each load checks its bytes.
fn work(engine: &Engine, seed: u64, is_over: &AtomicBool) -> usize {
    let (mut random, mut loaded) = (StdRng::seed_from_u64(seed), 0);
    while !is_over.load(Ordering::Relaxed) {
        let keys = engine.keys(random.random_range(0..30), random.random_range(1..=48));
        let hits = engine.search(&keys).unwrap();
        loaded += engine.load(&keys[..hits]).unwrap();
        engine.store(&keys).unwrap();
    }
    loaded
}

#[test]
fn no_call_fails_and_no_byte_is_wrong() {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (host, is_over) = (TestHost::new(), AtomicBool::new(false));
    let mut daemon = Some(host.serve_with_disk("1MiB", "8MiB", &[]));
    let engines = [("a", 8192), ("a", 8192), ("b", 5024)]
        .map(|(model, page_bytes)| Engine::attach(&host.socket(), 48, page_bytes).named(model));
    std::thread::scope(|scope| {
        let (is_over, stop, mut random) = (&is_over, Stop(&is_over), StdRng::seed_from_u64(1));
        let start = |(engine, seed)| scope.spawn(move || work(engine, seed, is_over));
        let workers: Vec<_> = engines.iter().zip(0..).map(start).collect();
        for _ in 0..60 {
            let size = format!("--dram={}KiB", random.random_range(128..2048));
            let command: &[&str] = match random.random_range(0..8) {
                0..2 => {
                    daemon = daemon.take().map(|old| host.take_over(old, &[]));
                    continue;
                }
                2 => &["clear", "--all"],
                3 => &["quota", "--model=a", &size],
                _ => &["resize", &size],
            };
            eventually(|| json(&mut host.command(command)).is_some());
            std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..60)));
        }
        drop(stop);
        assert!(workers.into_iter().all(|worker| worker.join().unwrap() > 100));
    });
    host.wait_for_disk();
    assert!(host.number("/tiers/disk/hit_blocks") > 0);
    assert_eq!(host.number("/tiers/disk/corrupt_blocks"), 0);
    json(&mut host.command(&["clear", "--all"])).unwrap();
    eventually(|| host.number("/tiers/dram/used_bytes") == 0);
    assert!(!host.log().contains("panicked"), "{}", host.log());
}
