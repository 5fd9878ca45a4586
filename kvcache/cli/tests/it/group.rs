//! Who may use the sockets.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use kvcache_client::{Client, Identity};
use kvcache_proto::socket_path;
use rustix::process::{Gid, Signal, Uid, getegid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::support::{Engine, Process, TIMEOUT, TestHost, eventually, refusal};

const USER: u32 = 54_321;
const STRANGER: u32 = 54_320;
const GROUP: u32 = 54_322;

/// Linux keeps credentials for each thread, and hands them on to those that it starts.
fn as_another_user(groups: &[u32], work: impl FnOnce() + Send) {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            set_thread_groups(&Vec::from_iter(groups.iter().map(|&id| Gid::from_raw(id)))).unwrap();
            set_thread_gid(Gid::from_raw(USER)).unwrap();
            set_thread_uid(Uid::from_raw(USER)).unwrap();
            work();
        });
    });
}

fn serve(host: &TestHost, socket: &Path, flags: &[&str]) -> Process {
    let mut command = host.command(&["serve", "--dram=1MiB", "--socket"]);
    let log = fs::File::create(host.file("log")).unwrap();
    let daemon = Process(command.arg(socket).args(flags).stderr(log).spawn().unwrap());
    eventually(|| host.log().contains("DRAM pool ready"));
    daemon
}

fn assert_shut_out(socket: &Path) {
    for socket in [socket.into(), socket_path::pool(socket)] {
        let refusal = UnixStream::connect(socket).unwrap_err();
        assert_eq!(refusal.kind(), std::io::ErrorKind::PermissionDenied);
    }
}

#[test]
#[ignore = "needs root: make test-rust"]
fn as_root_another_user_gets_in_only_as_a_member_of_the_group() {
    let host = TestHost::new();
    fs::set_permissions(host.file(""), Permissions::from_mode(0o755)).unwrap();
    for socket in [host.socket(), host.file("new/folders/kvcache.sock")] {
        let shared = serve(&host, &socket, &[&format!("--socket-group={GROUP}")]);
        as_another_user(&[], || assert_shut_out(&socket));
        as_another_user(&[GROUP], || {
            let engine = Engine::attach(&socket, 4, 4096);
            let keys = engine.keys(1, 4);
            assert_eq!((engine.store(&keys), engine.load(&keys)), (Ok(4), Ok(4)));
            assert!(fs::remove_file(&socket).is_err(), "a member could replace the daemon");
        });
        drop(shared);
        let _daemon = serve(&host, &socket, &[]);
        as_another_user(&[GROUP], || assert_shut_out(&socket));
    }
}

#[test]
#[ignore = "needs root: make test-rust"]
fn as_root_a_member_trusts_its_default_folder_from_root_but_not_from_a_stranger() {
    let (host, folder) = (TestHost::new(), PathBuf::from(format!("/tmp/kvcache-{USER}")));
    let socket = folder.join(format!("{}.sock", std::process::id()));
    let mut daemon = serve(&host, &socket, &[&format!("--socket-group={GROUP}")]);
    for (owner, trusted) in [(STRANGER, false), (0, true)] {
        std::os::unix::fs::chown(&folder, Some(owner), None).unwrap();
        as_another_user(&[GROUP], || {
            let client = Client::new(&socket, Identity::default()).unwrap();
            let refusal = client.attached(TIMEOUT).err().map(|error| error.to_string());
            assert_eq!(refusal.is_none(), trusted, "{refusal:?}");
            assert!(refusal.is_none_or(|text| text.contains("belongs to another user")));
        });
    }
    daemon.signal(Signal::TERM);
    daemon.0.wait().unwrap();
    let _ = fs::remove_dir(folder);
}

#[test]
fn only_a_folder_of_the_daemons_making_is_opened_to_the_group() {
    let (host, group) = (TestHost::new(), getegid().as_raw().to_string());
    let mode = |name: &str| host.file(name).metadata().unwrap().mode() & 0o777;
    let modes = |folder: &str| ["", "/s", "/s.pool"].map(|name| mode(&format!("{folder}{name}")));
    let _shared = serve(&host, &host.file("shared/s"), &["--socket-group", &group]);
    assert_eq!(modes("shared"), [0o750, 0o660, 0o660]);
    assert!(host.log().contains("may use the sockets"));
    let private = serve(&host, &host.file("private/s"), &[]);
    assert_eq!(modes("private"), [0o700, 0o600, 0o600]);
    drop(private);

    for (command, rest) in [("serve", &[][..]), ("run", &["--", "true"])] {
        for (group, cause) in [(&*group, "cannot enter"), ("no-such", "no group \"no-such\"")] {
            let mut command = host.command(&[command, "--dram=1MiB", "--socket-group", group]);
            let message = refusal(command.arg("--socket").arg(host.file("private/s")).args(rest));
            assert!(message.contains(cause), "{message}");
        }
    }
    assert_eq!(mode("private"), 0o700);
}
