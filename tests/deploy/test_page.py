"""The live page, in a real browser."""

import shutil
from urllib.parse import urlsplit

import pytest

from harness.process import frozen
from tests.deploy.browser import open_tab
from tests.deploy.observed import HOSTILE, TOKEN, Site, load, prompt, store

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture
def site(socket, tmp_path):
    with Site(socket, tmp_path) as site:
        yield site


@pytest.fixture
def tab(tmp_path):
    with open_tab(CHROMIUM, tmp_path) as tab:
        yield tab
        assert tab.events("Runtime.exceptionThrown") == []


def visit(tab, site, credentials=""):
    tab.call("Page.navigate", url=f"http://{credentials}127.0.0.1:{site.port}/")
    tab.wait_for("#tiers", "DRAM")


def column(tab, table, number):
    return tab.texts(f"#{table} td:nth-child({number})")


def test_it_follows_known_traffic_through_every_tier_and_a_fault(site, tab):
    client = site.fill_tiers()
    visit(tab, site)
    assert tab.texts("#hit-rate, #stored, #faults") == ["\N{EN DASH}", "32 KiB in all"]
    for number in [1, 2, 3, 3, 4]:
        if client.lookup(prompt(number)):
            assert load(client, prompt(number)) == 128
    tab.wait_for("#hits", "32 of 40 blocks")

    assert tab.texts("#hit-rate, #loaded") == ["80.0%", "128 KiB in all"]
    assert tab.texts("#saved, #loaded-tokens") == ["0 s", "512 tokens loaded"]
    assert column(tab, "tiers", 2)[0] == "9.4%"
    assert column(tab, "tiers", 3)[0] == "96 KiB of 1 MiB"
    assert column(tab, "tiers", 4) == column(tab, "tiers", 5) == ["40.0%", "20.0%", "20.0%"]
    assert tab.texts("#peak")[0].endswith("KiB/s")
    assert column(tab, "latencies", 1) == ["Lookup", "Load", "Store", "Disk read", "Remote read"]
    assert column(tab, "latencies", 2)[3:] == ["8", "8"]
    assert all(text.endswith("s") for text in column(tab, "latencies", 5))
    assert [column(tab, "models", n) for n in (1, 3, 6)] == [["llama"], ["1"], ["384"]]
    assert column(tab, "engines", 2) == ["llama"]

    site.break_remote(client)
    tab.wait_for("#faults", "Remote tier: ")


def test_hostile_names_stay_text_and_fit_and_no_other_origin_is_asked(site, tab):
    site.serve()
    names = [HOSTILE, "w" * 1000]
    for number, name in enumerate(names):
        store(site.enter_context(site.client(name, str(number))), prompt(1))
    visit(tab, site)
    assert sorted(column(tab, "models", 1)) == sorted(column(tab, "engines", 2)) == names
    assert tab.evaluate("[document.title, document.images.length]") == ["kvcache", 1]

    for width in [340, 720, 970, 1280]:
        window = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        tab.call("Emulation.setDeviceMetricsOverride", **window)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
    backgrounds = set()
    for scheme in ["light", "dark"]:
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        tab.call("Emulation.setEmulatedMedia", features=features)
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    asked = [event["request"]["url"] for event in tab.events("Network.requestWillBeSent")]
    assert {urlsplit(url).netloc for url in asked} == {f"127.0.0.1:{site.port}"}
    # A breach of the page's own policy, or a missing file, would be here.
    assert tab.events("Log.entryAdded") == []


def test_a_password_lets_it_in_and_it_says_when_the_daemon_is_silent(site, tab):
    site.serve(site.token())
    visit(tab, site, credentials=f"anyone:{TOKEN}@")
    assert tab.texts("#silence") == []
    assert tab.texts(".none") == ["No model has blocks or an engine yet.", "No engine is attached."]
    with frozen(site.daemon):
        tab.wait_for("#silence", "The daemon is not answering. These figures are from")
    tab.wait_until(lambda: not tab.texts("#silence"), "the thawed daemon")
    site.daemon.kill()
    tab.wait_for("#silence", "The daemon is not answering.")
    site.serve(site.token())
    tab.wait_until(lambda: not tab.texts("#silence"), "the new daemon")
