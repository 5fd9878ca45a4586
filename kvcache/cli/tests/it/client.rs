use kvcache_client::{Direction, Error};
use rustix::process::Signal;

use crate::support::{Engine, TIMEOUT, TestHost, eventually};

#[test]
fn queued_stores_that_continue_or_repeat_each_other_all_land() {
    let host = TestHost::new();
    let _daemon = host.serve("4MiB");
    let engine = Engine::attach(&host.socket(), 200, 4096);
    let keys = engine.keys(1, 200);
    engine.fill(&keys);
    let runs: Vec<_> = (0..100).flat_map(|i| [2 * i..2 * i + 2, i..2 * i + 1]).collect();
    for run in &runs {
        engine.worker.submit([engine.job(Direction::Store, &keys, run.clone())]);
    }
    let mut stored = 0;
    eventually(|| {
        let outcomes = engine.worker.take_outcomes(TIMEOUT);
        stored += outcomes.into_iter().map(|outcome| outcome.blocks.unwrap()).sum::<usize>();
        stored == runs.iter().map(|run| run.len()).sum::<usize>()
    });
    assert_eq!(engine.load(&keys), Ok(200));
    assert_eq!(host.status().unwrap()["stored_bytes"], 200 * 4096);
}

#[test]
fn a_million_tokens_of_128_layers_fit_in_one_call() {
    let host = TestHost::new();
    let _daemon = host.serve("32MiB");
    let engine = Engine::layered(&host.socket(), 62_500, 128, 512);
    let keys = engine.keys(1, 62_500);
    assert_eq!(engine.store(&keys), Ok(62_500));
    assert_eq!(engine.search(&keys), Ok(62_500));
    assert_eq!(engine.load(&keys), Ok(62_500));
}

#[test]
fn models_that_churn_one_pool_together_get_only_their_own_bytes() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    std::thread::scope(|scope| {
        for page_bytes in [1024, 6400, 20_480] {
            let engine = Engine::attach(&host.socket(), 8, page_bytes);
            scope.spawn(move || {
                let mut hits = 0;
                for prompt in 2..150 {
                    engine.store(&engine.keys(prompt, 8)).unwrap();
                    hits += engine.load(&engine.keys(prompt - prompt % 3, 8)).unwrap();
                }
                assert!(hits > 100, "{hits}");
            });
        }
    });
    assert!(host.status().unwrap()["evicted_blocks"].as_u64() > Some(1000));
}

#[test]
fn a_job_with_a_bad_page_fails_alone_and_stores_nothing() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    let keys = engine.keys(1, 5);
    let error = engine.run(engine.job(Direction::Store, &keys, 0..5)).unwrap_err();
    assert!(error.to_string().contains("page 4 is out of range"), "{error}");
    assert_eq!(host.status().unwrap()["tiers"]["dram"]["used_bytes"], 0);
    assert_eq!(engine.store(&keys[..4]), Ok(4));
}

#[test]
fn a_frozen_daemon_times_out_and_is_used_again_when_it_wakes() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    engine.store(&engine.keys(1, 4)).unwrap();
    daemon.signal(Signal::STOP);
    assert_eq!(engine.store(&engine.keys(2, 4)), Err(Error::Timeout));
    daemon.signal(Signal::CONT);
    eventually(|| engine.load(&engine.keys(1, 4)) == Ok(4));
    eventually(|| host.status().unwrap()["leases"] == 0);
    assert_eq!(engine.load(&engine.keys(2, 4)), Ok(0));
}

#[test]
fn a_client_moves_to_a_restarted_daemon() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    let keys = engine.keys(1, 4);
    engine.store(&keys).unwrap();
    drop(daemon);
    assert!(engine.load(&keys).is_err());
    let _daemon = host.serve("2MiB");
    eventually(|| engine.load(&keys) == Ok(0));
    assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(4), Ok(4)));
}
