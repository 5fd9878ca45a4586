"""Enough of vLLM's HTTP API to test the benchmark's client, with failures on demand."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOSTILE = "<script>alert(1)</script>\x1b[2J"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        pool = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="250"} 1\n'
        self.reply(pool if self.path == "/metrics" else json.dumps({"data": [{"id": "m"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/detokenize":
            self.reply(json.dumps({"prompt": f"w{body['tokens'][0]}"}))
        elif self.path == "/tokenize":
            self.reply(json.dumps({"tokens": [int(word[1:]) for word in body["prompt"].split()]}))
        elif self.path == "/v1/completions":
            self.complete(body)
        else:
            self.reply("", 404)

    def complete(self, body):
        prompt = body["prompt"].split() if isinstance(body["prompt"], str) else body["prompt"]
        with self.server.lock:
            self.server.prompts.append(prompt)
            fault = self.server.fault(len(self.server.prompts))
        if fault == "refuse":
            self.reply(HOSTILE, 500)
        elif fault != "disconnect":
            counts = range(1, body["max_tokens"] + (fault != "cut short"))
            usages = [{"prompt_tokens": len(prompt), "completion_tokens": n} for n in counts]
            events = [{"choices": [{"text": "w"}], "usage": usage} for usage in usages]
            events += [{"error": {"message": "the engine died"}}] if fault == "error" else []
            self.reply("".join(f"data: {json.dumps(event)}\n\n" for event in events))

    def reply(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextlib.contextmanager
def serving():
    """`fault` takes the number of a completion request, from 1, and says how it is to fail."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.prompts, server.fault, server.lock = [], lambda _: None, threading.Lock()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()
