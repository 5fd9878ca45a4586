//! An OpenAI-compatible server with a small prefix cache, which records what it is sent.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

const CACHE_TOKENS: usize = 4000;

pub struct Request {
    pub path: String,
    pub body: Value,
    pub authorization: Option<String>,
    pub at: Instant,
}

/// A status and a body.
pub type Reply = (u16, String);
type Hook = Box<dyn FnMut(&Request) -> Option<Reply> + Send>;

pub struct MockServer {
    pub url: String,
    state: Arc<Mutex<State>>,
}

struct State {
    hook: Hook,
    requests: Vec<Request>,
    /// The latest prompt comes last.
    cache: VecDeque<Vec<u32>>,
}

/// A token is two bytes, so that a text's last token can depend on what follows it.
pub fn chat_tokens(messages: &Value) -> Vec<u32> {
    let text = |field: &Value| field.as_str().unwrap().to_owned();
    let turn = |own: &Value| format!("<{}>{}</>", text(&own["role"]), text(&own["content"]));
    let all: String = messages.as_array().unwrap().iter().map(turn).collect();
    let token = |pair: &[u8]| pair.iter().fold(0, |token, &byte| token << 8 | u32::from(byte));
    (all + "<assistant>").as_bytes().chunks(2).map(token).collect()
}

pub fn stream(events: &[Value]) -> Reply {
    (200, events.iter().map(|event| format!("data: {event}\r\n\r\n")).collect())
}

impl MockServer {
    pub fn start() -> Self {
        Self::with(|_| None)
    }

    /// `hook` sees each request first, and may answer it.
    pub fn with(hook: impl FnMut(&Request) -> Option<Reply> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = State { hook: Box::new(hook), requests: Vec::new(), cache: VecDeque::new() };
        let state = Arc::new(Mutex::new(state));
        let served = Arc::clone(&state);
        thread::spawn(move || listener.incoming().for_each(|peer| serve(&served, &peer.unwrap())));
        Self { url, state }
    }

    /// Takes the requests so far whose paths end with `route`.
    pub fn take(&self, route: &str) -> Vec<Request> {
        let requests = &mut self.state.lock().unwrap().requests;
        requests.extract_if(.., |request| request.path.ends_with(route)).collect()
    }
}

fn serve(state: &Mutex<State>, mut peer: &TcpStream) {
    let mut reader = BufReader::new(peer);
    let head: Vec<_> =
        (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        let mut fields = head.iter().filter_map(|line| line.split_once(": "));
        fields.find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_owned())
    };
    let mut body = vec![0; header("content-length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();
    let request = Request {
        path: head[0].split(' ').nth(1).unwrap().into(),
        body: serde_json::from_slice(&body).unwrap_or_default(),
        authorization: header("authorization"),
        at: Instant::now(),
    };
    let mut state = state.lock().unwrap();
    let (status, body) = (state.hook)(&request).unwrap_or_else(|| state.answer(&request));
    state.requests.push(request);
    let _ = write!(peer, "HTTP/1.1 {status} X\r\nConnection: close\r\n\r\n{body}");
}

impl State {
    fn answer(&mut self, request: &Request) -> Reply {
        let body = match &*request.path {
            "/v1/models" => json!({ "data": [{ "id": "m", "max_model_len": 2048 }] }),
            "/tokenize" => json!({ "tokens": chat_tokens(&request.body["messages"]) }),
            "/v1/completions" => json!({ "choices": [] }),
            "/v1/chat/completions" => return self.chat(chat_tokens(&request.body["messages"])),
            "/metrics" => {
                let labels = format!(r#"block_size="16",num_gpu_blocks="{}""#, CACHE_TOKENS / 16);
                return (200, format!("vllm:cache_config_info{{{labels}}} 1.0\n"));
            }
            _ => return (404, String::new()),
        };
        (200, body.to_string())
    }

    fn chat(&mut self, prompt: Vec<u32>) -> Reply {
        let shared = |old: &Vec<u32>| old.iter().zip(&prompt).take_while(|(a, b)| a == b).count();
        let cached = self.cache.iter().map(shared).max().unwrap_or(0) / 16 * 16;
        let details = json!({ "cached_tokens": cached });
        let usage = json!({ "prompt_tokens": prompt.len(), "prompt_tokens_details": details });
        self.cache.push_back(prompt);
        while self.cache.iter().map(Vec::len).sum::<usize>() > CACHE_TOKENS {
            self.cache.pop_front();
        }
        stream(&[
            json!({ "choices": [{ "delta": { "role": "assistant", "content": "" } }] }),
            json!({ "choices": [{ "delta": { "content": "Hi" }, "finish_reason": "length" }] }),
            json!({ "choices": [], "usage": usage }),
        ])
    }
}
