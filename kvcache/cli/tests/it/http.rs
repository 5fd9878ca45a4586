//! Who may read what over HTTP.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use kvcache_daemon::TOKEN_VARIABLE;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::support::{Engine, Process, TIMEOUT, TestHost, refusal};

const TOKEN: &str = "correct-horse-battery-staple";
pub const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// A service mesh relays other hosts' requests from this address, so the daemon treats it as
/// remote.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);

pub fn serve(host: &TestHost, address: &str) -> Command {
    let mut command = host.command(&["serve", "--dram=1MiB", "--http", address]);
    command.env_remove(TOKEN_VARIABLE);
    command
}

fn address(host: &TestHost) -> SocketAddr {
    host.log().split_once("http://").unwrap().1.split_once('/').unwrap().0.parse().unwrap()
}

fn connect(host: &TestHost, from: Ipv4Addr) -> TcpStream {
    let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
    rustix::net::bind(&socket, &SocketAddr::from((from, 0))).unwrap();
    rustix::net::connect(&socket, &SocketAddr::from((HERE, address(host).port()))).unwrap();
    socket.into()
}

/// The whole reply, with its head.
pub fn get(host: &TestHost, from: Ipv4Addr, route: &str, authorization: &str) -> String {
    let (mut stream, mut reply) = (connect(host, from), String::new());
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    write!(stream, "GET /{route} HTTP/1.0\r\nAuthorization: {authorization}\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply
}

/// The HTTP statuses of health, readiness and metrics. The page's status must equal the metrics'.
fn statuses(host: &TestHost, from: Ipv4Addr, authorization: &str) -> [u16; 3] {
    let status = |route, content| {
        let reply = get(host, from, route, authorization);
        let status = reply.split(' ').nth(1).unwrap().parse().unwrap();
        assert_eq!(reply.contains(content), status == 200, "{reply}");
        status
    };
    let metrics = status("metrics", "kvcache_tier");
    for (route, content) in [("", "<title>"), ("page.js", "fetch("), ("status.json", "tiers")] {
        assert_eq!(status(route, content), metrics);
    }
    [status("healthz", "\nok\n"), status("readyz", "\nok\n"), metrics]
}

fn sockets(daemon: &Process) -> usize {
    daemon.descriptors().iter().filter(|to| to.to_string_lossy().starts_with("socket:")).count()
}

#[test]
fn a_bare_port_means_loopback() {
    for port in ["0", ":0", "localhost:0", "127.0.0.1:0"] {
        let host = TestHost::new();
        let _daemon = host.start(&mut serve(&host, port));
        assert_eq!(address(&host).ip(), HERE);
        assert_eq!(statuses(&host, HERE, ""), [200; 3]);
        assert!(!host.log().contains("WARN"));
    }
    assert!(refusal(&mut serve(&TestHost::new(), "65536")).contains("such as 9400"));
}

#[test]
fn without_the_flag_the_daemon_has_no_network_socket() {
    let host = TestHost::new();
    let daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    assert_eq!(engine.store(&engine.keys(1, 4)), Ok(4));
    let tables = ["tcp", "udp"].map(|kind| daemon.file(&format!("net/{kind}"))).concat();
    let mut inodes = tables.lines().filter_map(|line| line.split_whitespace().nth(9));
    let own = daemon.descriptors();
    assert!(inodes.all(|inode| !own.contains(&format!("socket:[{inode}]").into())));
    assert!(sockets(&daemon) > 0);
}

#[test]
fn every_address_with_no_token_gives_other_hosts_only_health() {
    let host = TestHost::new();
    let _daemon = host.start(&mut serve(&host, "0.0.0.0:0"));
    assert_eq!(statuses(&host, HERE, ""), [200; 3]);
    assert_eq!(statuses(&host, ELSEWHERE, ""), [200, 200, 403]);
    assert_eq!(statuses(&host, ELSEWHERE, "Bearer "), [200, 200, 403]);
    assert!(host.log().contains("set a token with --http-token-file"));
}

#[test]
fn a_token_admits_only_its_bearer_and_is_shown_nowhere() {
    for content in [None, Some(TOKEN.into()), Some(format!("\u{feff}{TOKEN}\r\n\r\n"))] {
        let host = TestHost::new();
        let mut command = serve(&host, "0.0.0.0:0");
        match content {
            None => command.env(TOKEN_VARIABLE, TOKEN),
            Some(content) => {
                fs::write(host.file("token"), content).unwrap();
                command.arg("--http-token-file").arg(host.file("token"))
            }
        };
        let daemon = host.start(&mut command);
        for from in [HERE, ELSEWHERE] {
            for scheme in ["Bearer", "bearer"] {
                assert_eq!(statuses(&host, from, &format!("{scheme} {TOKEN}")), [200; 3]);
            }
            for wrong in ["", "Bearer ", "Bearer correct", TOKEN, &format!("Bearer {TOKEN}s")] {
                assert_eq!(statuses(&host, from, wrong), [200, 200, 401]);
            }
        }
        let shown = [host.log(), daemon.file("cmdline"), host.status().unwrap().to_string()];
        assert!(!shown.concat().contains(TOKEN));
    }
}

#[test]
fn a_browser_is_asked_for_the_token_as_a_password() {
    let (host, token) = (TestHost::new(), "a:token:with:colons");
    let _daemon = host.start(serve(&host, "0").env(TOKEN_VARIABLE, token));
    for route in ["", "status.json"] {
        assert!(get(&host, HERE, route, "").contains("www-authenticate: Basic realm="));
    }
    for route in ["metrics", "status.json?no-prompt"] {
        assert!(get(&host, HERE, route, "").contains("www-authenticate: Bearer"));
    }
    let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
    for user in ["", "anyone"] {
        assert_eq!(statuses(&host, HERE, &basic(&format!("{user}:{token}"))), [200; 3]);
    }
    let wrong = ["", ":", token, &format!("{token}:"), &format!(":{token}s")].map(basic);
    for header in wrong.into_iter().chain([format!("Basic {token}")]) {
        assert_eq!(statuses(&host, HERE, &header), [200, 200, 401]);
    }
    let page = get(&host, HERE, "", &basic(&format!(":{token}")));
    assert!(page.contains("content-security-policy: default-src 'none';"));
}

#[test]
fn a_bad_token_stops_the_daemon_and_is_not_repeated() {
    let host = TestHost::new();
    for (token, cause) in [("", "16 to"), ("hunter2", "16 to"), ("hunter2 is my token", "one word")]
    {
        let message = refusal(serve(&host, "0").env(TOKEN_VARIABLE, token));
        assert!(message.contains(cause) && !message.contains("hunter2"), "{message}");
    }
    for (file, cause) in [(host.file("absent"), "No such file"), ("/dev/zero".into(), "to 4096")] {
        assert!(refusal(serve(&host, "0").arg("--http-token-file").arg(file)).contains(cause));
    }
    assert!(!host.socket().exists());
}

#[test]
fn under_run_the_daemon_gets_the_token_and_the_engine_does_not() {
    let host = TestHost::new();
    fs::write(host.file("token"), "too-short").unwrap();
    let run = |flags: &[&str]| {
        let mut command = host.command(&["run", "--dram=1MiB", "--http=0"]);
        command.args(flags).args(["--", "sh", "-c", "env"]).env(TOKEN_VARIABLE, TOKEN);
        command
    };
    let output = run(&[]).output().unwrap();
    let [environment, log] = [output.stdout, output.stderr].map(|t| String::from_utf8(t).unwrap());
    assert!(log.contains("HTTP needs the token"), "{log}");
    assert!(environment.contains("KVCACHE_SOCKET") && !environment.contains(TOKEN));
    let file = format!("--http-token-file={}", host.file("token").display());
    assert!(refusal(&mut run(&[&file])).contains("16 to"));
}

#[test]
fn idle_connections_use_up_no_descriptors_and_lock_nobody_out() {
    let host = TestHost::new();
    let daemon = host.start(&mut serve(&host, "0"));
    let _idle: Vec<_> = (0..300).map(|_| connect(&host, HERE)).collect();
    assert_eq!(statuses(&host, HERE, ""), [200; 3]);
    assert!(sockets(&daemon) < 150);
}

#[test]
fn without_a_token_a_name_that_a_web_site_could_own_is_refused() {
    let host = TestHost::new();
    let _daemon = host.start(&mut serve(&host, "0"));
    let status = |route: &str, name: &str| {
        let (mut stream, mut reply) = (connect(&host, HERE), String::new());
        write!(stream, "GET /{route} HTTP/1.0\r\nHost: {name}\r\n\r\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply.split(' ').nth(1).unwrap().to_owned()
    };
    for name in ["localhost", "LocalHost:9400", "127.0.0.1:9400", "[::1]:9400"] {
        assert_eq!(status("status.json", name), "200", "{name}");
    }
    for name in ["example.org:9400", "localhost.example.org", "127.0.0.1.example.org", "a b"] {
        let statuses = ["", "status.json", "metrics", "healthz"].map(|route| status(route, name));
        assert_eq!(statuses, ["403", "403", "403", "200"], "{name}");
    }
}
