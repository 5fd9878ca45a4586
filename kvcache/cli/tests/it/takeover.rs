//! `kvcache serve --takeover`.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};

use kvcache_client::Direction;
use kvcache_proto::socket_path;
use rustix::process::Signal;

use crate::raw_client::RawClient;
use crate::support::{Engine, TIMEOUT, TestHost, eventually, refusal};

const PAGE_BYTES: usize = 16 << 10;

#[test]
fn blocks_sessions_and_live_leases_pass_to_the_new_daemon() {
    let host = TestHost::new();
    let old = host.serve("1MiB");
    let (engine, copier) =
        (Engine::attach(&host.socket(), 8, PAGE_BYTES), RawClient::connect(&host));
    let [kept, read, written] = [1, 2, 3].map(|prompt| engine.keys(prompt, 8));
    assert_eq!((engine.store(&kept), engine.store(&read)), (Ok(8), Ok(8)));
    let load = copier.lease(Direction::Load, &engine, &read);
    let store = copier.lease(Direction::Store, &engine, &written);

    let mut new = host.take_over(old, &[]);
    assert_eq!([host.number("/leases"), host.number("/tiers/dram/capacity_bytes")], [2, 1 << 20]);
    // The engine's first load succeeds, since its session has survived.
    assert_eq!(engine.load(&kept), Ok(8));
    (10..30).for_each(|prompt| assert_eq!(engine.store(&engine.keys(prompt, 8)), Ok(8)));
    assert!(copier.read(&load) == engine.contents(&read));
    copier.write(&store, &engine.contents(&written));
    // The client's gRPC connection was closed by the takeover, so it needs a new one.
    let (channel, session) = (RawClient::connect(&host), copier.session);
    channel.finish_for(session, &store);
    assert_eq!(engine.load(&written), Ok(8));
    drop(copier);
    eventually(|| host.number("/leases") == 0);

    new.signal(Signal::TERM);
    assert!(new.0.wait().unwrap().success() && !host.socket().exists());
}

#[test]
fn the_http_listener_the_policy_and_the_disk_stay_and_the_pool_can_grow() {
    let host = TestHost::new();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let old = host.serve_with_disk("256KiB", "16MiB", &["--http", &address, "--policy=lru"]);
    let engine = Engine::attach(&host.socket(), 100, PAGE_BYTES);
    let keys = engine.keys(1, 100);
    assert_eq!(engine.store(&keys), Ok(100));
    let _new = host.take_over(old, &["--dram=2MiB"]);
    eventually(|| host.number("/tiers/disk/blocks") == 100);
    assert_eq!((engine.search(&keys), engine.load(&keys)), (Ok(100), Ok(100)));
    eventually(|| host.number("/tiers/dram/ready_bytes") == 2 << 20);
    assert_eq!(host.status().unwrap()["eviction"]["policy"], "lru");
    let (mut http, mut reply) = (TcpStream::connect(address).unwrap(), String::new());
    http.write_all(b"GET /readyz HTTP/1.0\r\n\r\n").unwrap();
    http.read_to_string(&mut reply).unwrap();
    assert!(reply.contains("200 OK"), "{reply}");
}

/// A successor that has read one message and stops there.
fn read_message(mut peer: &UnixStream, descriptors: usize) {
    let mut length = [0; 8];
    peer.read_exact(&mut length).unwrap();
    peer.read_exact(&mut vec![0; u64::from_le_bytes(length) as usize + descriptors]).unwrap();
}

#[test]
fn the_old_daemon_carries_on_wherever_the_new_one_fails() {
    let host = TestHost::new();
    let old = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 8, PAGE_BYTES);
    let (keys, next) = (engine.keys(1, 8), socket_path::next(&host.socket()));
    assert_eq!(engine.store(&keys), Ok(8));
    assert_eq!(next.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let mut failures = 0;
    let mut carries_on = || {
        failures += 1;
        eventually(|| host.log().matches("this daemon carries on").count() == failures);
        assert_eq!((host.number("/pid"), engine.load(&keys)), (old.0.id().into(), Ok(8)));
    };

    let message =
        refusal(&mut host.command(&["serve", "--takeover", "--record-trace=/no/such/folder/t"]));
    assert!(message.contains("cannot record a trace"), "{message}");
    carries_on();
    for steps in 0..4 {
        let mut peer = UnixStream::connect(&next).unwrap();
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        if steps > 0 {
            read_message(&peer, 4);
        }
        if steps > 1 {
            peer.write_all(b"P").unwrap();
            read_message(&peer, 1);
        }
        // The last successor freezes, and must then find that it can no longer take over.
        let frozen = (steps == 3).then_some(peer);
        carries_on();
        assert!(frozen.is_none_or(|mut peer| peer.write_all(b"S").is_err()));
    }
    let _new = host.take_over(old, &[]);
    assert_eq!(engine.load(&keys), Ok(8));
}

#[test]
fn with_no_daemon_it_starts_one_and_each_tells_the_service_manager() {
    let host = TestHost::new();
    let manager = UnixDatagram::bind(host.file("notify")).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut serve = host.command(&["serve", "--takeover", "--dram=1MiB"]);
    let old = host.start(serve.env("NOTIFY_SOCKET", host.file("notify")));
    let pids = [old.0.id(), host.replace(old, &mut serve).0.id()];
    for pid in pids {
        let mut message = [0; 100];
        let length = manager.recv(&mut message).unwrap();
        assert_eq!(message[..length], *format!("MAINPID={pid}\nREADY=1\n").as_bytes());
    }
}
