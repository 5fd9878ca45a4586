//! `kvcache warm`, against a mock server that stores its prompts in a real daemon.

use std::fs;
use std::num::NonZeroUsize;
use std::process::Command;
use std::sync::Arc;

use kvcache_core::{Extra, ExtraTag, Key, KeyChain};
use serde_json::{Value, json};

use crate::mock_server::{MockServer, chat_tokens};
use crate::support::{self, Engine, Process, TestHost, refusal};

struct Rig {
    host: TestHost,
    engine: Arc<Engine>,
    server: MockServer,
    _daemon: Process,
}

fn keys(engine: &Engine, tokens: &[u32], salt: Option<&str>) -> Vec<Key> {
    let salt = salt.map(|salt| Extra { block: 0, tag: ExtraTag::Salt, value: salt.into() });
    let size = NonZeroUsize::new(16).unwrap();
    let mut chain = KeyChain::new(engine.namespace.digest, size, Vec::from_iter(salt));
    chain.extend(tokens);
    chain.keys().to_vec()
}

impl Rig {
    /// The engine stores as many blocks of each prompt as `limits` says in turn, and then all.
    fn start(limits: &'static [usize]) -> Self {
        let host = TestHost::new();
        let _daemon = host.serve("1MiB");
        let engine = Arc::new(Engine::attach(&host.socket(), 128, 1024));
        assert_eq!(engine.store(&engine.keys(0, 1)), Ok(1));
        let (own, mut limits) = (Arc::clone(&engine), limits.iter());
        let server = MockServer::with(move |request| {
            let tokens: Vec<u32> = serde_json::from_value(request.body["prompt"].clone()).ok()?;
            let mut keys = keys(&own, &tokens, request.body["cache_salt"].as_str());
            keys.truncate(*limits.next().unwrap_or(&usize::MAX));
            assert!(keys.is_empty() || own.store(&keys).is_ok());
            None
        });
        Self { host, engine, server, _daemon }
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.host.file(name), content).unwrap();
    }

    fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.host.command(&["warm", "--url", &self.server.url]);
        command.args(flags).current_dir(self.host.file(""));
        command
    }

    fn warm(&self, flags: &[&str]) -> Value {
        let report = support::json(&mut self.command(flags));
        report.unwrap_or_else(|| panic!("{}", refusal(&mut self.command(flags))))["prompts"].take()
    }

    /// The tokens that a chat would load.
    fn hit(&self, system: &str, user: &str, salt: Option<&str>) -> usize {
        let messages =
            json!([{ "role": "system", "content": system }, { "role": "user", "content": user }]);
        16 * self.host.lookup(&keys(&self.engine, &chat_tokens(&messages), salt), false)
    }
}

#[test]
fn later_chats_share_all_that_is_pinned_wherever_the_text_ends_in_a_block() {
    let rig = Rig::start(&[]);
    for length in [119, 120, 110] {
        let system = "s".repeat(length) + "\n";
        rig.write("system", &system);
        let tokens = (length + "<system>".len()) / 32 * 16;
        assert_eq!(rig.warm(&["--system=system", "--pin=1h"])[0]["cached_tokens"], tokens);
        assert_eq!(rig.hit(&format!("{}. It is Monday", system.trim()), "Why?", None), tokens);
    }
    let document = "d".repeat(200);
    rig.write("system", "Be brief.");
    rig.write("document", &document);
    let flags = ["--system=system", "document", "--salt=t", "--pin=1h"];
    let (before, warmed) = (rig.host.number("/pins"), rig.warm(&flags));
    assert_eq!((&warmed[0]["file"], &warmed[0]["tokens"]), (&json!("document"), &json!(112)));
    let question = format!("{document}\n\nWho?");
    assert_eq!([Some("t"), None].map(|salt| rig.hit("Be brief.", &question, salt)), [112, 0]);
    assert_eq!(rig.host.number("/pins"), before + 1);

    rig.server.take("");
    let ended = rig.warm(&["--system=system", "document", "--salt=t", "--pin=0s"]);
    assert_eq!((&ended[0]["pin"], rig.host.number("/pins")), (&warmed[0]["pin"], before));
    assert_eq!(rig.server.take("completions").len(), 0);
}

#[test]
fn a_file_gives_the_same_prompt_however_it_was_saved() {
    let (rig, text) = (Rig::start(&[]), "Zwölf Boxkämpfer\n".repeat(20));
    let crlf = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    rig.write("plain", &text);
    rig.write("crlf", &crlf);
    rig.write("utf16", Vec::from_iter(crlf.encode_utf16().flat_map(u16::to_le_bytes)));
    let warmed = rig.warm(&["plain", "crlf", "utf16", "--pin=1h"]);
    assert!(warmed[0]["pin"].is_string());
    assert_eq!([&warmed[1]["pin"], &warmed[2]["pin"]], [&warmed[0]["pin"]; 2]);
    rig.warm(&["--system=crlf", "--keep-crlf"]);
    assert_eq!([&crlf[3..], &text].map(|system| rig.hit(system, "Hi", None)), [192, 0]);
}

#[test]
fn a_bad_file_is_named_and_stops_only_what_it_must() {
    let rig = Rig::start(&[]);
    rig.write("good", "g".repeat(100));
    rig.write("empty", "\u{feff}\r\n");
    rig.write("latin", b"Zw\xf6lf");
    for (file, cause) in [("empty", "is empty"), ("latin", "is not text"), ("lost", "cannot read")]
    {
        let message = refusal(&mut rig.command(&["good", file]));
        assert!(message.contains(cause) && message.contains(file), "{message}");
    }
    assert_eq!(rig.server.take("").len(), 0);

    rig.write("long", "l".repeat(5000));
    rig.write("short", "Hi");
    let warmed = rig.warm(&["long", "short", "good"]);
    assert!(warmed[0]["error"].as_str().unwrap().contains("2510 tokens, and the model takes 2048"));
    assert!(warmed[1]["error"].as_str().unwrap().contains("do not fill a block of 16"));
    assert_eq!((&warmed[2]["error"], &warmed[2]["cached_tokens"]), (&Value::Null, &json!(48)));
    assert!(
        refusal(&mut rig.command(&["long", "short", "good"])).contains("2 of 3 prompts failed")
    );
}

#[test]
fn a_prompt_that_the_daemon_lacks_is_sent_again() {
    let rig = Rig::start(&[2]);
    rig.write("text", "t".repeat(200));
    assert_eq!(rig.warm(&["text"])[0]["cached_tokens"], 96);
    assert_eq!(rig.server.take("/v1/completions").len(), 2);
}

#[test]
fn a_prompt_that_never_arrives_whole_is_a_failure() {
    let rig = Rig::start(&[2; 4]);
    rig.write("text", "t".repeat(200));
    let output = rig.command(&["text", "--pin=1h"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(text.contains("32 of 96 tokens") && text.contains("FAILED"), "{text}");
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn a_server_of_another_model_is_sent_nothing() {
    let rig = Rig::start(&[]);
    rig.write("text", "t".repeat(200));
    let message = refusal(&mut rig.command(&["text", "--model=other"]));
    assert!(message.contains("does not seem to use this daemon"), "{message}");
    assert_eq!(rig.server.take("completions").len(), 0);
}
