//! `kvcache bench serve`, against mock servers.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::mock_server::{MockServer, Reply, Request, stream};
use crate::support::{self, TestHost, kvcache, refusal};

const CHAT: &str = "/chat/completions";

fn bench(server: &MockServer, flags: &[&str]) -> Command {
    let mut command = kvcache(&["bench", "serve", "--samples=6", "--url", &server.url]);
    command.args(flags).env_remove("OPENAI_API_KEY");
    command
}

fn report(command: &mut Command) -> Value {
    support::json(command).unwrap_or_else(|| panic!("{}", refusal(command)))
}

/// One field of each phase.
fn column(server: &Value, field: &str) -> Value {
    server["phases"].as_array().unwrap().iter().map(|phase| phase[field].clone()).collect()
}

/// A server that gives its own reply to the chat requests for which `reply` has one. They are
/// counted from 1, and the first two are not timed.
fn faulty(reply: fn(usize) -> Option<Reply>) -> MockServer {
    let mut chats = 0;
    MockServer::with(move |request: &Request| {
        chats += usize::from(request.path.ends_with(CHAT));
        reply(chats).filter(|_| request.path.ends_with(CHAT))
    })
}

#[test]
fn each_workload_misses_then_hits_and_misses_again_once_the_cache_has_overflowed() {
    let server = MockServer::start();
    for workload in ["chat", "documents", "agent"] {
        let report = report(&mut bench(&server, &["--workload", workload]));
        assert_eq!(report["engine_cache"]["tokens"], 4000);
        assert_eq!(column(&report["servers"][0], "answered"), json!([6, 6, 6]));
        for request in report["servers"][0]["requests"].as_array().unwrap() {
            let count = |field: &str| request[field].as_f64().unwrap();
            assert!((1200.0..1800.0).contains(&count("prompt_tokens")), "{request}");
            match request["phase"] == "warm" {
                true => assert!(count("cached_tokens") > 0.85 * count("prompt_tokens")),
                false => assert_eq!(count("cached_tokens"), 0.0),
            }
        }
    }
    let others = server.take("").into_iter().map(|request| request.path);
    let known = ["/v1/models", "/metrics", "/v1/chat/completions"];
    assert_eq!(Vec::from_iter(others.filter(|path| !known.contains(&&**path))), [""; 0]);
}

#[test]
fn no_run_and_no_server_gets_the_prompts_of_another() {
    let server = MockServer::start();
    let again = format!("{}/v1", server.url);
    for _ in 0..2 {
        let flags = ["--url", &again, "--tokens=256", "--cache-tokens=0", "--workload=documents"];
        for arm in report(&mut bench(&server, &flags))["servers"].as_array().unwrap() {
            assert_eq!(column(arm, "phase"), json!(["cold", "warm"]));
        }
    }
    let start =
        |own: &Request| own.body["messages"][0]["content"].as_str().unwrap()[..48].to_owned();
    let starts = std::collections::HashSet::<_>::from_iter(server.take(CHAT).iter().map(start));
    assert_eq!(starts.len(), 2 * 2 * (2 + 6));
}

#[test]
fn two_servers_take_turns_to_go_first_and_are_compared_in_pairs() {
    let (host, servers) = (TestHost::new(), [MockServer::start(), MockServer::start()]);
    let mut command = bench(&servers[0], &["--url", &servers[1].url, "--plot"]);
    let report = report(command.arg(host.file("plot.svg")));
    let [first, second] = servers.each_ref().map(|server| server.take(CHAT));
    let leads: Vec<_> = first.iter().zip(&second).map(|(a, b)| a.at < b.at).collect();
    assert_eq!(leads[2..14], [true, true, false, false].repeat(3));
    assert_eq!(leads[leads.len() - 6..], [true, false].repeat(3));
    for speedup in report["speedups"].as_array().unwrap() {
        assert_eq!(speedup["pairs"], 6);
        assert!(speedup["ratio"]["interval"][0].as_f64() <= speedup["ratio"]["median"].as_f64());
    }
    let plot = fs::read_to_string(host.file("plot.svg")).unwrap();
    assert_eq!(plot.matches("<circle").count(), 2 * 3 * 6);
    assert!(plot.contains(&servers[1].url) && plot.contains("overflowed"));
}

#[test]
fn what_a_plain_server_does_not_say_is_unknown() {
    let server = MockServer::with(|request| match &*request.path {
        "/v1/chat/completions" => {
            let (_, events) = stream(&[json!({ "choices": [{ "delta": { "content": "Hi" } }] })]);
            Some((200, events + "data: [DONE]\n\n"))
        }
        _ => Some((404, "<html>".into())),
    });
    let output = bench(&server, &["--model=x\u{1b}[2J"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !text.contains('\u{1b}'));
    assert_eq!(text.matches("unknown        unknown").count(), 2, "{text}");
    assert!(text.contains("was not overflowed") && text.contains("--cache-tokens"), "{text}");

    let report = report(&mut bench(&server, &["--model=x", "--cache-tokens=10k"]));
    assert_eq!(report["engine_cache"], json!({ "tokens": 10_000, "source": "--cache-tokens" }));
    assert_eq!(report["servers"][0]["overflow_tokens"], 4 * 3072);
    assert_eq!(column(&report["servers"][0], "cached_tokens"), json!([null, null, null]));
}

#[test]
fn failed_requests_are_counted_by_cause_and_their_sequels_are_not_timed() {
    let server = faulty(|chat| match chat {
        3 => Some((500, json!({ "error": { "message": "out of\nmemory" } }).to_string())),
        5 => Some(stream(&[json!({ "error": { "message": "the engine died" } })])),
        7 => Some(stream(&[json!({ "choices": [{ "delta": { "content": "Hi" } }] })])),
        9 => Some(stream(&[json!({ "choices": [{ "delta": { "role": "assistant" } }] })])),
        14 => Some((429, String::new())),
        _ => None,
    });
    let output = bench(&server, &["--json"]).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let (arm, url) = (&report["servers"][0], format!("{}/v1{CHAT}", server.url));
    assert_eq!(column(arm, "failed"), json!([1, 4, 4]));
    let expected = json!({
        format!("{url} answered 500 Internal Server Error: out of memory"): 1,
        format!("{url} answered 429 Too Many Requests"): 1,
        "the reply ended with an error: the engine died": 1,
        "the reply broke off": 1,
        "the reply streamed no token": 1,
        "not sent, since the request that it follows failed": 5,
    });
    assert_eq!(arm["failures"], expected);
    assert_eq!(arm["phases"][1]["first_token_ms"]["interval"], Value::Null);
}

#[test]
fn a_server_that_fails_while_it_is_overflowed_is_given_up() {
    let server = faulty(|chat| (chat > 14).then(|| (503, String::new())));
    let report = report(&mut bench(&server, &["--cache-tokens=1g"]));
    assert_eq!(column(&report["servers"][0], "answered"), json!([6, 6, 0]));
    assert_eq!(server.take(CHAT).len(), 14 + 8);
}

#[test]
fn a_trace_keeps_what_its_prompts_share() {
    let (host, server) = (TestHost::new(), MockServer::start());
    let prompts = [[1, 2, 3], [1, 2, 4], [5, 6, 7], [8, 9, 10], [11, 12, 13], [1, 2, 14]];
    let line =
        |ids| json!({ "timestamp": 0, "input_length": 1600, "output_length": 1, "hash_ids": ids });
    fs::write(host.file("trace"), prompts.map(|ids| format!("{}\n", line(ids))).concat()).unwrap();
    let report = report(bench(&server, &["--trace"]).arg(host.file("trace")));
    let requests = report["servers"][0]["requests"].as_array().unwrap();
    let outcome = |own: &Value| (own["phase"].clone(), own["cached_tokens"].as_u64() > Some(900));
    let (cold, late) = (json!(["cold", false]), json!(["overflowed", false]));
    let expected = json!([cold, ["warm", true], cold, cold, cold, late, late, late, late, late]);
    assert_eq!(json!(Vec::from_iter(requests.iter().map(outcome))), expected);
    assert_eq!(report["cut_prompts"], 6);
}

#[test]
fn the_api_key_is_sent_and_never_shown() {
    let server = MockServer::with(|request| match request.authorization.as_deref() {
        Some("Bearer right") => None,
        other => Some((401, json!({ "error": format!("{other:?} is wrong") }).to_string())),
    });
    let run = report(bench(&server, &[]).env("OPENAI_API_KEY", "right\n"));
    assert_eq!(column(&run["servers"][0], "answered"), json!([6, 6, 6]));
    for key in ["hunter2", "hunter2\nmore"] {
        let message = refusal(bench(&server, &[]).env("OPENAI_API_KEY", key));
        assert!(message.contains("OPENAI_API_KEY") && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn bad_flags_are_refused_before_any_prompt_is_sent() {
    let server = MockServer::start();
    let url = format!("--url={}", server.url);
    for (flags, cause) in [
        (&["--tokens=2k"][..], "context of 2048"),
        (&["--tokens=10"], "at least 256"),
        (&["--plot=plot.png"], "end in .svg"),
        (&["--plot=/missing/plot.svg"], "folder does not exist"),
        (&["--trace=/missing"], "cannot read the trace"),
        (&["--timeout=0s"], "give a time"),
        (&[&url, &url], "twice"),
    ] {
        let message = refusal(&mut bench(&server, flags));
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(server.take(CHAT).len(), 0);
    let models = json!({ "data": [{ "id": "a" }, { "id": "b" }] }).to_string();
    let gateway = MockServer::with(move |_| Some((200, models.clone())));
    assert!(refusal(&mut bench(&gateway, &[])).contains("a, b: choose one with --model"));
}
