"""The live page's figures, in a real browser."""

from urllib.parse import urlsplit

from tests.deploy.observed import HOSTILE, load, prompt, store


def test_it_follows_known_traffic_through_every_tier_and_a_fault(site, tab):
    client = site.fill_tiers()
    tab.visit(site.url())
    assert tab.texts("#faults, #stored, #hit-rate") == ["32 KiB in all", "\N{EN DASH}"]
    for number in [1, 2, 3, 3, 4]:
        if client.lookup(prompt(number)):
            assert load(client, prompt(number)) == 128
    tab.wait_for("#hits", "32 of 40 blocks")

    assert tab.texts("#loaded, #hit-rate") == ["128 KiB in all", "80.0%"]
    # This client reports neither its requests nor a prefill rate.
    assert tab.texts("#saved, #loaded-tokens") == ["unknown", "512 tokens loaded"]
    assert tab.texts("#shares strong") == tab.column("tiers", 4) == ["unknown"] * 3
    assert tab.texts("#shares p, #causes") == []
    assert tab.texts("#no-causes") == ["Unknown until there is a request."]
    assert tab.column("tiers", 2)[0] == "9.4%"
    assert tab.column("tiers", 3)[0] == "96 KiB of 1 MiB"
    assert tab.column("tiers", 5) == tab.column("tiers", 6) == ["40.0%", "20.0%", "20.0%"]
    assert tab.texts("#peak")[0].endswith("KiB/s")
    assert tab.column("latencies", 1) == ["Lookup", "Load", "Store", "Disk read", "Remote read"]
    assert tab.column("latencies", 2)[3:] == ["8", "8"]
    assert all(text.endswith("s") for text in tab.column("latencies", 5))
    assert [tab.column("models", n) for n in (1, 3, 6)] == [["llama"], ["1"], ["384"]]
    assert tab.column("engines", 2) == ["llama"]

    site.break_remote(client)
    tab.wait_for("#faults", "Remote tier: ")


def test_hostile_names_stay_text_and_fit_and_no_other_origin_is_asked(site, tab):
    site.serve()
    names = [HOSTILE, "w" * 1000]
    for number, name in enumerate(names):
        store(site.enter_context(site.client(name, str(number))), prompt(1))
    tab.visit(site.url())
    assert sorted(tab.column("models", 1)) == sorted(tab.column("engines", 2)) == names
    assert tab.evaluate("[document.title, document.images.length]") == ["kvcache", 1]

    for width in [340, 720, 970, 1280]:
        tab.resize(width)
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


def test_the_model_with_the_most_blocks_comes_first(site, tab):
    site.serve()
    clients = {name: site.enter_context(site.client(name)) for name in "abcde"}
    for size, name in enumerate("cadeb", 1):
        assert store(clients[name], prompt(1, blocks=size)) > 0
    tab.visit(site.url())
    assert tab.column("models", 1) == list("bedac")
    assert store(clients["c"], prompt(2)) == 128
    tab.wait_until(lambda: tab.column("models", 1) == list("cbeda"), "the new order")
