"""A bucket with the faults of AWS's, on demand: missing rights, throttling and slow objects."""

import contextlib
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Bucket(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"s3://key:secret@bucket?endpoint=http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.sent_bytes = 0
        self.latency = 0
        self.has_conditions = True
        """Whether it implements `If-None-Match` on a PUT."""
        self.rights = {"GET", "PUT", "DELETE", "LIST"}
        self.throttled_share = 0
        self.delays = {}
        """The seconds for which the next long reply with an object stalls halfway."""
        self.chance = random.Random(0)

    def blocks(self):
        return [name for name in self.objects if "/probe/" not in name]

    def handle_error(self, *_):
        """A client that has given up on a slow reply hangs up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        bucket, verb = self.server, self.command.replace("HEAD", "GET")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(bucket.latency)
        if bucket.chance.random() < bucket.throttled_share:
            return self.refuse(503, "SlowDown")
        is_absent = verb == "GET" and self.path not in bucket.objects
        if verb not in bucket.rights or (is_absent and "LIST" not in bucket.rights):
            return self.refuse(403, "AccessDenied")
        if is_absent:
            return self.refuse(404, "NoSuchKey")
        if verb == "GET":
            return self.send_object(bucket.objects[self.path])
        if verb == "DELETE":
            bucket.objects.pop(self.path, None)
        elif "If-None-Match" not in self.headers:
            bucket.objects[self.path] = body
        elif not bucket.has_conditions:
            return self.refuse(501, "NotImplemented")
        elif bucket.objects.setdefault(self.path, body) is not body:
            return self.refuse(412, "PreconditionFailed")
        return self.reply(200, b"")

    def send_object(self, whole):
        if "Range" not in self.headers:
            return self.reply(200, whole)
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        if not (part := whole[first : last + 1]):
            return self.refuse(416, "InvalidRange")
        return self.reply(206, part, f"bytes {first}-{first + len(part) - 1}/{len(whole)}")

    do_GET = do_HEAD = do_PUT = do_DELETE = answer

    def do_POST(self):
        """Refuses a deletion of many objects, which is the only call that uses POST."""
        self.rfile.read(int(self.headers["Content-Length"]))
        self.refuse(403, "AccessDenied")

    def refuse(self, status, code):
        self.reply(status, f"<Error><Code>{code}</Code></Error>".encode())

    def reply(self, status, body, content_range=None):
        self.send_response(status)
        if content_range:
            self.send_header("Content-Range", content_range)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"0"')
        self.send_header("Last-Modified", self.date_time_string())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2])
            if len(body) > 1 << 16:
                time.sleep(self.server.delays.pop(self.path, 0))
            self.wfile.write(body[len(body) // 2 :])
            self.server.sent_bytes += len(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Bucket() as bucket:
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        yield bucket
        bucket.shutdown()
