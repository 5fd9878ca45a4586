"""One tab of a headless Chromium, driven over its DevTools protocol."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import requests
from websockets.sync.client import connect

from harness.process import Process, free_port, is_listening

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Tab:
    def __init__(self, browser, connection):
        self._browser, self._connection = browser, connection
        self._numbers, self._events = itertools.count(), []
        for domain in ["Network", "Runtime", "Log"]:
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._connection.recv(60))).get("id") != number:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def events(self, method):
        return [event["params"] for event in self._events if event.get("method") == method]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """The text of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_until(self, predicate, what):
        self._browser.wait_until(predicate, what, timeout=30)

    def wait_for(self, selector, text):
        self.wait_until(lambda: text in "".join(self.texts(selector)), f"{text} in {selector}")


@contextlib.contextmanager
def open_tab(chromium: str, folder: Path) -> Iterator[Tab]:
    port = free_port()
    flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}", f"--remote-debugging-port={port}"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # It refuses to start as root otherwise.
    with Process([chromium, *flags, "about:blank"], folder / "chromium.log") as browser:
        browser.wait_until(lambda: is_listening(port), "DevTools")
        tab = requests.put(f"http://127.0.0.1:{port}/json/new", timeout=60).json()
        with connect(tab["webSocketDebuggerUrl"], max_size=None) as connection:
            yield Tab(browser, connection)
