"""Nothing that kvcache writes or serves holds a prompt's tokens or its salt."""

import base64
import http.client
import itertools
import json
import logging
import random
import re

import pytest

from harness.daemon import Daemon
from kvcache_connector.client import log
from tests.simulation import BLOCK
from tests.support import eventually, frozen

# Nine digits, so that no size, time or id matches one by chance.
PROMPT = random.Random(0).sample(range(10**8, 10**9), 4 * BLOCK + 5)
SALT = "the-salt-of-one-tenant"


def holds_a_secret(content):
    salt = SALT.encode()
    tokens = [token.to_bytes(4, "little") for token in PROMPT]
    pairs = [first + second for first, second in itertools.pairwise(tokens)]
    raw = [salt, *pairs]
    forms = [*raw, *(secret.hex().encode() for secret in raw), base64.b64encode(salt)[:24]]
    forms += [str(list(salt))[1:-1].encode(), *(str(token).encode() for token in PROMPT)]
    return any(form in content for form in forms)


@pytest.fixture
def connector_log(monkeypatch):
    """Collects the connector's log lines at every level, with any exception's text."""
    lines = []
    log.warn_once.cache_clear()
    monkeypatch.setattr(log.logger, "isEnabledFor", lambda _: True)
    monkeypatch.setattr(log.logger, "handle", lambda r: lines.append(logging.Formatter().format(r)))
    return lines


def test_logs_status_metrics_and_traces_hold_no_tokens_or_salts(
    simulate, socket, tmp_path, connector_log
):
    trace = tmp_path / "trace.jsonl"
    flags = ["--http=0", f"--record-trace={trace}"]
    with Daemon(socket, "1MiB", tmp_path / "log", args=flags) as daemon:
        engine = simulate().attached()

        def serve():
            return engine.serve(PROMPT, variant=SALT, cache_salt=SALT)

        assert [serve(), serve()] == [0, 4 * BLOCK]
        with frozen(daemon):
            assert serve() == 0
        eventually(lambda: serve() == 4 * BLOCK)
        connection = http.client.HTTPConnection(re.search(r"http://([^/]+)", daemon.log_text())[1])
        connection.request("GET", "/metrics")
        written = {"metrics": connection.getresponse().read()}
        written["status"] = json.dumps(daemon.status()).encode()
        eventually(lambda: daemon.status()["total"]["requests"] > 2)
        written["explain"] = json.dumps(daemon.explain()).encode()
    assert serve() == 0
    written |= {"daemon's log": daemon.log.read_bytes(), "trace": trace.read_bytes()}
    written["connector's log"] = "\n".join(connector_log).encode()

    assert all(written.values())
    assert [name for name, content in written.items() if holds_a_secret(content)] == []
    assert holds_a_secret(repr(PROMPT[7:8]).encode())
    assert holds_a_secret(SALT.encode().hex().encode())
