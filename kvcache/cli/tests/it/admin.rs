//! The commands that change a running daemon.

use std::fs;
use std::num::NonZeroUsize;
use std::time::Duration;

use kvcache_client::Direction;
use kvcache_core::{Extra, ExtraTag, Key, KeyChain};
use serde_json::{Value, json};

use crate::raw_client::RawClient;
use crate::support::{self, Engine, TestHost, eventually, refusal};

pub const PAGE_BYTES: usize = 16 << 10;

pub fn admin(host: &TestHost, args: &[&str]) -> Value {
    let mut command = host.command(args);
    support::json(command.current_dir(host.file("")))
        .unwrap_or_else(|| panic!("{}", refusal(&mut command)))
}

pub fn engines(host: &TestHost) -> [Engine; 2] {
    ["a", "b"].map(|model| Engine::attach(&host.socket(), 40, PAGE_BYTES).named(model))
}

/// Also writes the prompt's tokens to the file "prompt".
pub fn prompt(host: &TestHost, engine: &Engine, blocks: u32, extras: Vec<Extra>) -> Vec<Key> {
    let tokens = Vec::from_iter(0..blocks * 16 + 3);
    fs::write(host.file("prompt"), json!({ "count": tokens.len(), "tokens": tokens }).to_string())
        .unwrap();
    let mut chain = KeyChain::new(engine.namespace.digest, NonZeroUsize::new(16).unwrap(), extras);
    chain.extend(&tokens);
    chain.keys().to_vec()
}

pub fn flood(engine: &Engine, prompts: std::ops::Range<u32>) {
    prompts.for_each(|prompt| assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8)));
}

#[test]
fn clearing_one_model_leaves_the_other_and_spares_a_copy_in_progress() {
    let host = TestHost::new();
    let daemon = host.serve_with_disk("1MiB", "16MiB", &[]);
    let [a, b] = engines(&host);
    let (of_a, of_b) = (a.keys(1, 8), b.keys(1, 5));
    assert_eq!((a.store(&of_a), b.store(&of_b)), (Ok(8), Ok(5)));
    host.wait_for_disk();
    let models = admin(&host, &["models"]);
    let listed = |at: usize| {
        ["name", "cached_tokens", "disk_tokens"].map(|field| models["models"][at][field].clone())
    };
    assert_eq!(json!([listed(0), listed(1)]), json!([["a", 128, 128], ["b", 80, 80]]));

    let copier = RawClient::connect(&host);
    let load = copier.lease(Direction::Load, &a, &of_a);
    assert_eq!(admin(&host, &["clear", "--model=a"])["blocks"], json!({ "dram": 8, "disk": 8 }));
    assert_eq!((a.search(&of_a), a.load(&of_a), b.load(&of_b)), (Ok(0), Ok(0), Ok(5)));
    flood(&b, 10..30);
    assert!(copier.read(&load) == a.contents(&of_a));
    copier.finish(&load);

    assert!(refusal(&mut host.command(&["clear", "--model=c"])).contains("no model \"c\""));
    assert!(refusal(&mut host.command(&["clear"])).contains("--model"));
    assert!(refusal(&mut host.command(&["clear", "--all", "--remote"])).contains("no remote tier"));
    admin(&host, &["clear", "--all"]);
    eventually(|| host.number("/tiers/dram/used_bytes") == 0);
    drop(daemon);
    let _daemon = host.serve_with_disk("1MiB", "16MiB", &[]);
    assert_eq!(host.number("/tiers/disk/blocks"), 0);
}

#[test]
fn a_pin_outlasts_churn_and_a_takeover_and_then_lapses() {
    let host = TestHost::new();
    let old = host.serve("1MiB");
    let [a, b] = engines(&host);
    let keys =
        prompt(&host, &a, 8, vec![Extra { block: 0, tag: ExtraTag::Salt, value: b"s".into() }]);
    assert_eq!(a.store(&keys), Ok(8));
    let pin =
        |time| admin(&host, &["pin", "--model=a", "--tokens=prompt", "--salt=s", "--for", time]);
    assert_eq!(pin("1h")["tokens"], 128);
    let _new = host.take_over(old, &[]);
    flood(&b, 0..20);
    assert_eq!((a.load(&keys), host.number("/pinned_bytes")), (Ok(8), 8 * PAGE_BYTES as u64));
    pin("50ms");
    eventually(|| host.number("/pins") == 0);
    flood(&b, 20..40);
    assert_eq!(a.load(&keys), Ok(0));
}

#[test]
fn a_pin_that_cannot_be_made_says_why() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let [a, _] = engines(&host);
    assert_eq!(a.store(&prompt(&host, &a, 40, vec![])), Ok(40));
    let refused = |flag: &str, cause: &str| {
        let mut pin = host.command(&["pin", "--tokens=prompt", "--for=1h", "--model"]);
        let message = refusal(pin.args(flag.split(' ')).current_dir(host.file("")));
        assert!(message.contains(cause), "{message}");
    };
    refused("a", "half of the pool");
    refused("a --salt=other", "no tier has the start");
    refused("c", "the daemon has a");
    fs::write(host.file("prompt"), "1, 2, -3").unwrap();
    refused("a", "item 3 is not a token id");
}

#[test]
fn a_prefetch_brings_a_prompt_from_the_disk_however_its_tokens_are_written() {
    let host = TestHost::new();
    let daemon = host.serve_with_disk("1MiB", "16MiB", &[]);
    let [a, _] = engines(&host);
    assert_eq!(a.store(&prompt(&host, &a, 40, vec![])), Ok(40));
    host.wait_for_disk();
    drop(daemon);
    let _daemon = host.serve_with_disk("1MiB", "16MiB", &[]);
    let lines: String = (0..643).map(|token| format!("{token}\r\n")).collect();
    for text in
        [None, Some(format!("\u{feff}\r\n{lines}")), Some(format!("{:?}", Vec::from_iter(0..643)))]
    {
        text.inspect(|text| fs::write(host.file("prompt"), text).unwrap());
        assert_eq!(admin(&host, &["prefetch", "--model=a", "--tokens=prompt"])["tokens"], 640);
    }
    assert_eq!(host.number("/tiers/disk/loaded_bytes"), 40 * PAGE_BYTES as u64);
    let mut miss = host.command(&["prefetch", "--model=a", "--tokens=prompt", "--salt=other"]);
    assert!(refusal(miss.current_dir(host.file(""))).contains("no tier has the start"));
}

#[test]
fn a_model_at_its_quota_evicts_only_its_own() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let [a, b] = engines(&host);
    flood(&b, 0..4);
    flood(&a, 0..4);
    admin(&host, &["quota", "--model=a", "--dram=256KiB"]);
    let used_by_a = || {
        let status = host.status().unwrap();
        let own = status["models"].as_array().unwrap().iter().find(|own| own["name"] == "a");
        own.unwrap()["used_bytes"].as_u64().unwrap()
    };
    assert_eq!(used_by_a(), 256 << 10);
    flood(&a, 4..30);
    assert_eq!((used_by_a(), a.load(&a.keys(29, 8))), (256 << 10, Ok(8)));
    assert!((0..4).all(|prompt| b.load(&b.keys(prompt, 8)) == Ok(8)));
    admin(&host, &["quota", "--model=a", "--none"]);
    flood(&a, 30..40);
    assert_eq!(used_by_a(), 1 << 20);
}

#[test]
fn a_resize_keeps_what_fits_waits_for_readers_and_gives_memory_back() {
    let host = TestHost::new();
    let daemon = host.start(&mut host.command(&["serve", "--dram=1MiB", "--policy=lru"]));
    let [a, _] = engines(&host);
    flood(&a, 0..8);
    assert_eq!(admin(&host, &["resize", "--dram=64MiB"])["capacity_bytes"], 64 << 20);
    flood(&a, 8..20);
    assert!((0..20).all(|prompt| a.load(&a.keys(prompt, 8)) == Ok(8)));

    let (copier, read) = (RawClient::connect(&host), a.keys(0, 8));
    let load = copier.lease(Direction::Load, &a, &read);
    std::thread::scope(|scope| {
        let shrink = scope.spawn(|| admin(&host, &["resize", "--dram=512KiB"]));
        eventually(|| host.number("/tiers/dram/ready_bytes") == 512 << 10);
        std::thread::sleep(Duration::from_millis(200));
        assert!(!shrink.is_finished() && copier.read(&load) == a.contents(&read));
        copier.finish(&load);
    });
    assert!([0, 17, 18, 19].iter().all(|&prompt| a.load(&a.keys(prompt, 8)) == Ok(8)));
    assert_eq!(Engine::attach(&host.socket(), 8, PAGE_BYTES).named("a").load(&read), Ok(8));
    let status = daemon.file("status");
    let shared = status.lines().find_map(|line| line.strip_prefix("RssShmem:")).unwrap();
    assert!(shared.trim().trim_end_matches(" kB").parse::<u64>().unwrap() <= 1024, "{shared}");

    assert!(refusal(&mut host.command(&["resize", "--dram=1KiB"])).contains("too small"));
    assert!(refusal(&mut host.command(&["resize", "--dram=900TiB"])).contains("exceeds"));
}

#[test]
fn shrinking_again_and_again_takes_no_more_descriptors() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let segments_after_a_shrink = |daemon: &support::Process| {
        admin(&host, &["resize", "--dram=2MiB"]);
        admin(&host, &["resize", "--dram=1MiB"]);
        daemon.descriptors().iter().filter(|to| to.to_string_lossy().contains("memfd")).count()
    };
    assert_eq!([(); 3].map(|()| segments_after_a_shrink(&daemon)), [2; 3]);
    assert_eq!(segments_after_a_shrink(&host.take_over(daemon, &[])), 2);
}

#[test]
fn a_takeover_behind_a_stuck_shrink_names_the_client_and_works_once_it_goes_on() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let [a, _] = engines(&host);
    flood(&a, 0..1);
    let copier = RawClient::connect(&host);
    let load = copier.lease(Direction::Load, &a, &a.keys(0, 8));
    std::thread::scope(|scope| {
        scope.spawn(|| admin(&host, &["resize", "--dram=512KiB"]));
        eventually(|| host.number("/tiers/dram/ready_bytes") == 512 << 10);
        let message = refusal(&mut host.command(&["serve", "--takeover"]));
        copier.finish(&load);
        assert!(message.contains(&format!("(pid {})", std::process::id())), "{message}");
    });
    let _new = host.take_over(daemon, &[]);
    assert_eq!(a.load(&a.keys(0, 8)), Ok(8));
}
