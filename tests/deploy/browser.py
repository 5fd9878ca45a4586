"""One tab of a headless Chromium, driven over its DevTools protocol."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import pytest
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
    "--no-proxy-server",
]


class Tab:
    def __init__(self, browser, connection):
        self._browser, self._connection = browser, connection
        self._numbers, self._events = itertools.count(), []
        for domain in ["Network", "Runtime", "Log"]:
            self.call(f"{domain}.enable")

    def _send(self, method, **params):
        number = next(self._numbers)
        self._connection.send(json.dumps({"id": number, "method": method, "params": params}))
        return number

    def call(self, method, **params):
        number = self._send(method, **params)
        while (message := json.loads(self._connection.recv(60))).get("id") != number:
            self._events.append(message)
            # Holding prompts also pauses every request.
            if message.get("method") == "Fetch.requestPaused":
                self._send("Fetch.continueRequest", requestId=message["params"]["requestId"])
        assert "error" not in message, message
        return message["result"]

    def events(self, method):
        self.call("Browser.getVersion")  # Events are only read during a call.
        return [event["params"] for event in self._events if event.get("method") == method]

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        """The text of each visible element that matches."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def column(self, table, number):
        return self.texts(f"#{table} td:nth-child({number})")

    def visit(self, url):
        self.call("Page.navigate", url=url)
        self.wait_for("#tiers", "DRAM")

    def resize(self, width, height=800):
        window = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **window)

    def box(self, selector):
        """Where the element is in the window."""
        found = f"document.querySelector({json.dumps(selector)})"
        return self.evaluate(f"{found}.getBoundingClientRect().toJSON()")

    def click(self, selector):
        box = self.box(selector)
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ["mousePressed", "mouseReleased"]:
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **middle)

    @contextlib.contextmanager
    def paused(self):
        """Stops the page's script, so that it sees nothing of what happens meanwhile."""
        earlier = len(self.events("Debugger.paused"))
        self.call("Debugger.enable")
        self.call("Debugger.pause")
        self.wait_until(lambda: len(self.events("Debugger.paused")) > earlier, "a pause")
        yield
        self.call("Debugger.disable")

    def hold_prompts(self):
        """From now on each password prompt stays open until `answer_prompt` closes it."""
        self.call("Fetch.enable", handleAuthRequests=True)

    def prompts(self):
        return self.events("Fetch.authRequired")

    def answer_prompt(self, number, password):
        """Waits for the prompt of this number, counting from 1. No password cancels it."""
        self.wait_until(lambda: len(self.prompts()) >= number, "a password prompt")
        answer = {"response": "ProvideCredentials", "username": "anyone", "password": password}
        self.call(
            "Fetch.continueWithAuth",
            requestId=self.prompts()[number - 1]["requestId"],
            authChallengeResponse=answer if password else {"response": "CancelAuth"},
        )

    def wait_for_polls(self, polls):
        def asked():
            sent = self.events("Network.requestWillBeSent")
            return sum("status.json" in event["request"]["url"] for event in sent)

        goal = asked() + polls
        self.wait_until(lambda: asked() >= goal, f"{polls} polls")

    def wait_until(self, predicate, what):
        self._browser.wait_until(predicate, what, timeout=30)

    def wait_for(self, selector, text):
        self.wait_until(lambda: text in "".join(self.texts(selector)), f"{text} in {selector}")


@contextlib.contextmanager
def open_tab(folder: Path, address: str = "127.0.0.1") -> Iterator[Tab]:
    """The tab can reach only `address`. An uncaught exception in it fails the test."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    port = free_port()
    flags = [*_FLAGS, f"--user-data-dir={folder / 'profile'}", f"--remote-debugging-port={port}"]
    flags.append(f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {address}")
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # It refuses to start as root otherwise.
    with Process([chromium, *flags, "about:blank"], folder / "chromium.log") as browser:
        browser.wait_until(lambda: is_listening(port), "DevTools")
        tab = requests.put(f"http://127.0.0.1:{port}/json/new", timeout=60).json()
        # A ping's answer would wait behind the events that are unread while an engine starts.
        with connect(tab["webSocketDebuggerUrl"], max_size=None, ping_interval=None) as connection:
            yield (opened := Tab(browser, connection))
            assert opened.events("Runtime.exceptionThrown") == []
