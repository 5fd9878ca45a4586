//! Many clients at once, some of them stuck.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Barrier;
use std::time::Duration;

use kvcache_client::Direction;
use kvcache_proto::{PROTOCOL_VERSION, socket_path, v1};
use rustix::process::Signal;

use crate::raw_client::{RawClient, open_session};
use crate::support::{Engine, Process, TIMEOUT, TestHost, eventually};

const CLIENTS: u32 = 64;
const ROUNDS: u32 = 12;
const BLOCKS: usize = 6;

/// Each call has the client's deadline, so one that waited for a stuck client would fail.
fn churn(host: &TestHost) {
    let page_bytes = |client: u32| [1024, 4096, 6400, 20_480][client as usize % 4];
    let attach = |client| Engine::attach(&host.socket(), BLOCKS, page_bytes(client));
    let (engines, start) = (Vec::from_iter((0..CLIENTS).map(attach)), Barrier::new(CLIENTS as _));
    let work = |client: u32, engine: &Engine| {
        start.wait();
        let round = |round: u32| {
            // Two clients of each model race to store every prompt.
            let prompt = |client: u32| 1000 + round * CLIENTS + client % CLIENTS / 8;
            engine.store(&engine.keys(prompt(client), BLOCKS)).unwrap();
            let load = |client| engine.load(&engine.keys(prompt(client), BLOCKS)).unwrap();
            load(client) + load(client + 8)
        };
        (0..ROUNDS).map(round).sum::<usize>()
    };
    let hits: usize = std::thread::scope(|scope| {
        let start = |(client, engine)| scope.spawn(move || work(client, engine));
        let threads: Vec<_> = (0..).zip(&engines).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert!(hits > (CLIENTS * ROUNDS) as usize * BLOCKS / 2, "{hits}");
    assert!(host.status().unwrap()["evicted_blocks"].as_u64() > Some(500));
}

#[test]
fn sixty_four_clients_get_exact_bytes_while_others_are_stuck_at_every_step() {
    let host = TestHost::new();
    let _daemon = host.serve("6MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    let (read, written) = (engine.keys(1, 4), engine.keys(2, 4));
    engine.store(&read).unwrap();

    let _never_reads = UnixStream::connect(socket_path::pool(&host.socket())).unwrap();
    let mut in_its_greeting = UnixStream::connect(host.socket()).unwrap();
    in_its_greeting.write_all(b"PRI * HTTP/2").unwrap();
    let [in_its_copies, in_its_calls] = [(); 2].map(|()| RawClient::connect(&host));
    let load = in_its_copies.lease(Direction::Load, &engine, &read);
    let store = in_its_copies.lease(Direction::Store, &engine, &written);
    // These calls overfill the socket both ways, so some stay half sent and some answers unread.
    for call in 0..2000 {
        let mut rpc = in_its_calls.rpc();
        in_its_calls.runtime.spawn(async move {
            match call % 500 {
                499 => rpc
                    .lookup(v1::LookupRequest {
                        keys: vec![0; 8 << 20].into(),
                        ..Default::default()
                    })
                    .await
                    .is_ok(),
                _ => rpc.status(v1::StatusRequest {}).await.is_ok(),
            }
        });
    }
    in_its_calls.runtime.block_on(async { tokio::time::sleep(Duration::from_millis(50)).await });

    churn(&host);

    // A block that is being written is neither waited for, nor a hit, nor written twice.
    assert_eq!((engine.store(&written), engine.load(&written)), (Ok(0), Ok(0)));
    assert!(in_its_copies.read(&load) == engine.contents(&read));
    in_its_copies.write(&store, &engine.contents(&written));
    [load, store].iter().for_each(|grant| in_its_copies.finish(grant));
    assert_eq!(engine.load(&written), Ok(4));
    eventually(|| host.status().unwrap()["leases"] == 0);
}

#[test]
fn a_client_that_floods_the_pool_socket_holds_up_no_other() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let mut flood = UnixStream::connect(socket_path::pool(&host.socket())).unwrap();
    flood.set_write_timeout(Some(TIMEOUT)).unwrap();
    std::thread::scope(|scope| {
        let other = scope.spawn(|| {
            let engine = Engine::attach(&host.socket(), 4, 4096);
            for keys in (1..30).map(|prompt| engine.keys(prompt, 4)) {
                assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(4), Ok(4)));
            }
        });
        while !other.is_finished() {
            flood.write_all(&[0; 1 << 16]).unwrap();
        }
    });
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_clients_nor_a_shutdown() {
    let host = TestHost::new();
    let mut serve = host.command(&["serve", "--dram=1MiB"]);
    let mut daemon = Process(serve.stderr(Stdio::piped()).spawn().unwrap());
    eventually(|| host.status().is_some());
    // The daemon logs each one's arrival and clean-up, which fills the pipe many times over.
    let client = RawClient::connect(&host);
    for _ in 0..2000 {
        let (_stream, session) = open_session(&host);
        let (protocol_version, name) = (PROTOCOL_VERSION, "n".repeat(256));
        let request = v1::AttachRequest { protocol_version, session, name, ..Default::default() };
        let attach = async { tokio::time::timeout(TIMEOUT, client.rpc().attach(request)).await };
        client.runtime.block_on(attach).unwrap().unwrap();
    }
    let engine = Engine::attach(&host.socket(), 4, 4096);
    assert_eq!(engine.store(&engine.keys(1, 4)), Ok(4));
    daemon.signal(Signal::TERM);
    eventually(|| daemon.0.try_wait().unwrap().is_some_and(|exit| exit.success()));
}

#[test]
fn a_client_past_the_limit_of_sessions_is_told_so() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let mut sessions: Vec<_> = (0..4096).map(|_| crate::raw_client::open_session(&host)).collect();
    let client = kvcache_client::Client::new(&host.socket(), Default::default()).unwrap();
    let message = client.attached(crate::support::TIMEOUT).unwrap_err().to_string();
    assert!(message.contains("4096 sessions already"), "{message}");
    sessions.pop();
    crate::support::eventually(|| client.attached(crate::support::TIMEOUT).is_ok());
}
