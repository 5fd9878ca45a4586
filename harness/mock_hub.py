"""Enough of the Hugging Face hub, on loopback, for vLLM to download one model by its name."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

MODEL = "kvcache-tests/small"
_COMMIT = "0123456789" * 4


@contextlib.contextmanager
def serving(folder: Path, cache: Path) -> Iterator[dict[str, str]]:
    """Serves the files in `folder` as `MODEL`. Yields the environment that a client needs."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    etags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
    tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": etags[n]} for n in files]
    info = {"id": MODEL, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            name = path.split("/", 5)[-1]  # A file's path is /OWNER/MODEL/resolve/REVISION/NAME.
            if path.startswith(f"/api/models/{MODEL}"):
                self._reply(HTTPStatus.OK, json.dumps(tree if "/tree/" in path else info).encode())
            elif path.startswith(f"/{MODEL}/resolve/") and name in files:
                self._reply(HTTPStatus.OK, files[name], ("ETag", etags[name]))
            else:
                self._reply(HTTPStatus.NOT_FOUND, b"", ("X-Error-Code", "EntryNotFound"))

        do_HEAD = do_GET

        def _reply(self, status: HTTPStatus, body: bytes, *headers: tuple[str, str]) -> None:
            self.send_response(status)
            for header in (
                *headers,
                ("X-Repo-Commit", _COMMIT),
                ("Content-Length", str(len(body))),
            ):
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache),
                "HF_HUB_CACHE": str(cache / "hub"),
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
