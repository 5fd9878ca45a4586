//! The `Transfer` call, as docs/protocol.md describes it.

use kvcache_core::Key;
use kvcache_proto::{CURSORS_MAX, KEYS_PER_CALL_MAX, v1};

use crate::raw_client::RawClient;
use crate::support::{Engine, TestHost};

const PAGE_BYTES: usize = 16 << 10;

fn open(cursor: u64, engine: &Engine, store: bool, parent: &Key, keys: &[Key]) -> v1::GrantRequest {
    let job = v1::Job {
        store,
        namespace: Some(engine.namespace.clone().into()),
        keys: keys.concat().into(),
        parent: parent.to_vec().into(),
        ..Default::default()
    };
    v1::GrantRequest { cursor, open: Some(job.into()), tiered: true }
}

fn copied(answer: &v1::CursorGrant) -> Vec<v1::FinishedLease> {
    let lease = answer.grant.as_ref().unwrap().lease;
    Vec::from_iter(lease.map(|lease| v1::FinishedLease { lease, copied: true }))
}

#[test]
fn one_call_commits_a_store_and_opens_jobs_that_need_it_and_a_bad_job_fails_alone() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let (engine, client) =
        (Engine::attach(&host.socket(), 8, PAGE_BYTES), RawClient::connect(&host));
    let (keys, digest, session) = (engine.keys(1, 8), engine.namespace.digest, client.session);
    let call = |finish, requests| {
        client
            .transfer(v1::TransferRequest { session, finish, requests, ..Default::default() })
            .unwrap()
    };
    let head = call(vec![], vec![open(0, &engine, true, &digest, &keys[..4])]).remove(0);
    client.write(head.grant.as_ref().unwrap(), &engine.contents(&keys[..4]));

    let requests = vec![
        open(1, &engine, true, &keys[3], &keys[4..]),
        open(2, &engine, false, &digest, &[keys[0], keys[2]]),
        open(3, &engine, false, &digest, &keys),
        v1::GrantRequest { cursor: 0, open: None, tiered: true },
    ];
    let [tail, broken, load, ended] = &call(copied(&head), requests)[..] else { panic!() };
    assert!(broken.refusal.contains("not consecutive") && ended.refusal.contains("no cursor 0"));
    assert!(client.read(load.grant.as_ref().unwrap()) == engine.contents(&keys[..4]));
    client.write(tail.grant.as_ref().unwrap(), &engine.contents(&keys[4..]));
    // The head's lease has ended already, which is no error.
    call([copied(&head), copied(tail), copied(load)].concat(), vec![]);
    assert_eq!((host.number("/leases"), engine.load(&keys)), (0, Ok(8)));
}

#[test]
fn a_load_sends_its_keys_once_and_its_cursor_outlasts_a_takeover() {
    const BLOCKS: usize = 200;
    let host = TestHost::new();
    let mut daemon = host.serve_with_disk("512KiB", "16MiB", &[]);
    let engine = Engine::attach(&host.socket(), BLOCKS, PAGE_BYTES);
    let keys = engine.keys(1, BLOCKS);
    assert_eq!(engine.store(&keys), Ok(BLOCKS));
    host.wait_for_disk();

    let client = RawClient::connect(&host);
    let (mut channel, session) = (RawClient::connect(&host), client.session);
    let mut request = open(7, &engine, false, &engine.namespace.digest, &keys);
    let (mut loaded, mut finish, mut takeovers) = (Vec::new(), Vec::new(), 0);
    loop {
        let requests = vec![request.clone()];
        let call =
            v1::TransferRequest { session, finish, requests, wait: true, ..Default::default() };
        let answer = channel.transfer(call).unwrap().remove(0);
        let grant = answer.grant.as_ref().expect(&answer.refusal);
        assert_eq!(answer.start as usize * PAGE_BYTES, loaded.len());
        if answer.start as usize >= (takeovers + 1) * 60 {
            daemon = host.take_over(daemon, &[]);
            (channel, takeovers) = (RawClient::connect(&host), takeovers + 1);
        }
        loaded.extend(client.read(grant));
        (request.open, finish) = (None, copied(&answer));
        if !grant.more {
            break;
        }
    }
    assert!(loaded == engine.contents(&keys));
    assert_eq!(takeovers, 3);
    // The blocks that were staged at a takeover were found again, and not read twice.
    assert!(host.number("/tiers/disk/loaded_bytes") <= (BLOCKS * PAGE_BYTES) as u64);
}

#[test]
fn a_job_past_the_limit_on_open_keys_gets_one_grant_and_no_cursor() {
    let host = TestHost::new();
    let _daemon = host.serve_with_disk("512KiB", "16MiB", &[]);
    let (engine, client) =
        (Engine::attach(&host.socket(), 100, PAGE_BYTES), RawClient::connect(&host));
    let (mut keys, session) = (engine.keys(1, 100), client.session);
    assert_eq!(engine.store(&keys), Ok(100));
    host.wait_for_disk();
    keys.resize(KEYS_PER_CALL_MAX, [1; 32]);
    let has_more = |cursor| {
        let requests = vec![open(cursor, &engine, false, &engine.namespace.digest, &keys)];
        let answers =
            client.transfer(v1::TransferRequest { session, requests, ..Default::default() });
        answers.unwrap()[0].grant.as_ref().unwrap().more
    };
    assert_eq!([0, 1, 2, 3, 4].map(has_more), [true, true, true, true, false]);
}

#[test]
fn cursors_are_limited_and_closing_one_makes_room() {
    let host = TestHost::new();
    let _daemon = host.serve_with_disk("512KiB", "16MiB", &[]);
    let (engine, client) =
        (Engine::attach(&host.socket(), 100, PAGE_BYTES), RawClient::connect(&host));
    let (keys, session) = (engine.keys(1, 100), client.session);
    assert_eq!(engine.store(&keys), Ok(100));
    host.wait_for_disk();
    let call = |close, cursors: std::ops::Range<usize>| {
        let load = |cursor| open(cursor as u64, &engine, false, &engine.namespace.digest, &keys);
        let requests = cursors.map(load).collect();
        client.transfer(v1::TransferRequest { session, close, requests, ..Default::default() })
    };
    assert!(
        call(vec![], 0..CURSORS_MAX + 1).unwrap_err().message().contains("at most 256 requests")
    );
    let opened = call(vec![], 0..CURSORS_MAX).unwrap();
    assert!(opened.iter().all(|answer| answer.grant.as_ref().unwrap().more));
    let one_more = || CURSORS_MAX..CURSORS_MAX + 1;
    assert!(call(vec![], one_more()).unwrap()[0].refusal.contains("at most 256 open cursors"));
    assert_eq!(call(vec![3], one_more()).unwrap()[0].refusal, "");
}
