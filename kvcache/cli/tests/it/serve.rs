use std::fs;
use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use crate::support::{Engine, TestHost, refusal};

#[test]
fn bad_flags_name_their_cause_and_leave_no_socket() {
    let host = TestHost::new();
    let long = format!("/tmp/{}", "s".repeat(200));
    for (args, cause) in [
        (["--dram", "64"], "has no unit"),
        (["--dram", "64 gigs"], "unknown unit"),
        (["--dram", "1KiB"], "too small"),
        (["--dram", "900TiB"], "a DRAM pool of 900 TiB plus 64 MiB for the daemon exceeds"),
        (["--drams", "1GiB"], "--drams"),
        (["--socket", &long], "longer than 102 bytes"),
    ] {
        let message = refusal(host.command(&["serve"]).args(args));
        assert!(message.contains(cause), "{args:?}: {message}");
        assert!(!host.socket().exists());
    }
}

#[test]
fn a_socket_in_use_is_refused_and_its_daemon_keeps_its_data() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let engine = Engine::attach(&host.socket(), 4, 4096);
    assert_eq!(engine.store(&engine.keys(1, 4)), Ok(4));
    assert!(refusal(&mut host.command(&["serve", "--dram", "1MiB"])).contains("is in use"));
    assert_eq!(Engine::attach(&host.socket(), 4, 4096).load(&engine.keys(1, 4)), Ok(4));
}

#[test]
fn a_stale_socket_is_replaced_but_another_file_is_not() {
    let host = TestHost::new();
    drop(host.serve("1MiB"));
    assert!(host.socket().exists());
    assert!(refusal(&mut host.command(&["status"])).contains("no daemon is listening"));
    drop(host.serve("1MiB"));
    assert!(host.log().contains("replacing the stale socket"));

    fs::remove_file(host.socket()).unwrap();
    fs::write(host.socket(), "precious").unwrap();
    assert!(refusal(&mut host.command(&["serve", "--dram", "1MiB"])).contains("not a socket"));
    assert_eq!(fs::read_to_string(host.socket()).unwrap(), "precious");
}

#[test]
fn a_signal_ends_the_daemon_cleanly_with_clients_attached() {
    for signal in [Signal::TERM, Signal::INT] {
        let host = TestHost::new();
        let mut daemon = host.serve("1 mib");
        let sockets = [host.socket(), host.file("kvcache.sock.pool")];
        for socket in &sockets {
            assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        }
        let _engine = Engine::attach(&host.socket(), 4, 4096);
        daemon.signal(signal);
        assert!(daemon.0.wait().unwrap().success());
        assert!(sockets.iter().all(|socket| !socket.exists()));
        assert!(host.log().contains("dram 1 MiB"));
    }
}

#[test]
fn status_counts_what_was_moved_and_escapes_names() {
    let host = TestHost::new();
    let _daemon = host.serve("1MiB");
    let mut engine = Engine::attach(&host.socket(), 4, 4096);
    engine.namespace.model = "red\x1b[31m\nline".into();
    engine.store(&engine.keys(1, 3)).unwrap();
    engine.load(&engine.keys(1, 2)).unwrap();
    crate::support::eventually(|| host.status().unwrap()["leases"] == 0);

    let status = host.status().unwrap();
    let dram = &status["tiers"]["dram"];
    assert_eq!(
        [&dram["capacity_bytes"], &dram["used_bytes"], &dram["blocks"]],
        [1 << 20, 12288, 3]
    );
    assert_eq!([&status["stored_bytes"], &status["loaded_bytes"]], [12288, 8192]);
    let table = String::from_utf8(host.command(&["status"]).output().unwrap().stdout).unwrap();
    assert!(table.contains("12 KiB") && table.contains(r"red\u{1b}[31m\nline"), "{table}");
}
