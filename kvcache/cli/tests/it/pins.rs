//! Listing pins, and keeping them across restarts.

use std::fs;
use std::time::{Duration, Instant};

use kvcache_core::Key;
use serde_json::{Value, json};

use crate::admin::{PAGE_BYTES, admin, engines, flood, prompt};
use crate::support::{Engine, Process, TestHost, eventually, refusal};

const FILE: &str = "disk/kvcache-pins";

fn serve(host: &TestHost) -> Process {
    host.serve_with_disk("1MiB", "4MiB", &[])
}

/// Stores and pins a prompt of eight blocks.
fn pin(host: &TestHost, engine: &Engine, time: &str) -> Vec<Key> {
    let keys = prompt(host, engine, 8, vec![]);
    assert_eq!(engine.store(&keys), Ok(8));
    let model = &engine.namespace.model.name;
    admin(host, &["pin", "--model", model, "--tokens=prompt", "--for", time]);
    host.wait_for_disk();
    keys
}

fn pins(host: &TestHost) -> Vec<Value> {
    admin(host, &["pins"])["pins"].as_array().unwrap().clone()
}

/// Kills the daemon, and returns the next one once it has restored a pin of the model "b".
fn restart(host: &TestHost, daemon: Process) -> Process {
    drop(daemon);
    let daemon = serve(host);
    eventually(|| {
        let pins = pins(host);
        pins.iter().any(|pin| pin["model"] == "b")
            && pins.iter().all(|pin| pin["is_restoring"] == false)
    });
    daemon
}

#[test]
fn a_pin_is_listed_and_ends_by_its_id() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let [a, _] = engines(&host);
    assert_eq!(a.store(&prompt(&host, &a, 8, vec![])), Ok(8));
    admin(&host, &["pin", "--model=a", "--tokens=prompt", "--for=1h"]);
    let listed = admin(&host, &["pins"]);
    let fields = ["model", "tokens", "bytes"].map(|field| &listed["pins"][0][field]);
    assert_eq!(json!(fields), json!(["a", 128, 8 * PAGE_BYTES]));
    assert_eq!(listed["not_saved"], "the daemon has no disk tier");
    let id = listed["pins"][0]["id"].as_str().unwrap();
    admin(&host, &["unpin", id]);
    assert_eq!(host.number("/pins"), 0);
    assert!(refusal(&mut host.command(&["unpin", id])).contains("there is no pin"));
}

#[test]
fn a_pin_outlasts_a_full_disk_a_takeover_and_kills() {
    let host = TestHost::new();
    let old = serve(&host);
    let [a, b] = engines(&host);
    let keys = pin(&host, &b, "1h");
    for prompt in 0..40 {
        flood(&a, prompt..prompt + 1);
        host.wait_for_disk();
    }
    eventually(|| host.disk_tokens("b") == 128);
    let taken_over = host.take_over(old, &[]);
    let _daemon = restart(&host, restart(&host, taken_over));
    assert_eq!(host.lookup(&keys, true), 8);
    [&a, &b].into_iter().for_each(Engine::reattach);
    flood(&a, 100..120);
    assert_eq!((b.load(&keys), host.number("/pins")), (Ok(8), 1));
    let listed = admin(&host, &["pins"]);
    assert!((3000.0..3600.0).contains(&listed["pins"][0]["seconds_left"].as_f64().unwrap()));
    assert_eq!(listed["not_saved"], Value::Null);
}

#[test]
fn a_pin_that_was_ended_or_cleared_stays_so() {
    let host = TestHost::new();
    let mut daemon = serve(&host);
    let [a, b] = engines(&host);
    pin(&host, &b, "1h");
    for end in [&["pin", "--model=a", "--tokens=prompt", "--for=0s"][..], &["clear", "--model=a"]] {
        let keys = pin(&host, &a, "1h");
        admin(&host, end);
        assert_eq!(a.store(&keys), Ok(8));
        host.wait_for_disk();
        daemon = restart(&host, daemon);
        assert_eq!(pins(&host).len(), 1);
        a.reattach();
    }
    admin(&host, &["clear", "--all"]);
    assert!(!host.file(FILE).exists());
}

#[test]
fn a_pin_runs_out_while_no_daemon_runs() {
    let host = TestHost::new();
    let daemon = serve(&host);
    let [a, b] = engines(&host);
    pin(&host, &b, "1h");
    pin(&host, &a, "2s");
    let expires = Instant::now() + Duration::from_secs(2);
    drop(daemon);
    eventually(|| Instant::now() > expires);
    let _daemon = serve(&host);
    eventually(|| host.number("/pins") > 0 && pins(&host).len() == 1);
    assert_eq!(pins(&host)[0]["model"], "b");
    assert_eq!(host.number("/tiers/disk/loaded_bytes"), 8 * PAGE_BYTES as u64);
}

#[test]
fn a_damaged_file_costs_only_its_pins() {
    let host = TestHost::new();
    let mut daemon = serve(&host);
    let [_, b] = engines(&host);
    for damage in [|bytes: &mut Vec<u8>| bytes[50] ^= 1, |bytes: &mut Vec<u8>| bytes.truncate(9)] {
        let keys = pin(&host, &b, "1h");
        drop(daemon);
        let mut bytes = fs::read(host.file(FILE)).unwrap();
        damage(&mut bytes);
        fs::write(host.file(FILE), bytes).unwrap();
        daemon = serve(&host);
        eventually(|| host.log().contains("is damaged, so its pins are lost"));
        b.reattach();
        eventually(|| b.search(&keys) == Ok(8));
        assert_eq!((b.load(&keys), pins(&host).len()), (Ok(8), 0));
    }
    pin(&host, &b, "1h");
    restart(&host, daemon);
}

#[test]
fn a_file_that_cannot_be_written_is_reported_and_written_later() {
    let host = TestHost::new();
    let daemon = serve(&host);
    let [_, b] = engines(&host);
    let obstacle = host.file(FILE).with_extension("new");
    fs::create_dir(&obstacle).unwrap();
    pin(&host, &b, "1h");
    assert!(admin(&host, &["pins"])["not_saved"].as_str().unwrap().contains("cannot update"));
    fs::remove_dir(obstacle).unwrap();
    eventually(|| admin(&host, &["pins"])["not_saved"].is_null());
    restart(&host, daemon);
}

#[test]
fn a_pin_that_no_longer_fits_is_dropped_with_a_warning() {
    let host = TestHost::new();
    let daemon = serve(&host);
    pin(&host, &engines(&host)[1], "1h");
    drop(daemon);
    let _daemon = host.serve_with_disk("192KiB", "4MiB", &[]);
    eventually(|| host.log().contains("is lost: pins may take half of the pool"));
    assert_eq!(pins(&host).len(), 0);
}
