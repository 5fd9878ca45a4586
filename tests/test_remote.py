"""The remote tier on real stores, between two daemons. Every load checks its bytes."""

import json
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.daemon import connector_config
from harness.process import free_port
from harness.stores import Valkey
from tests.hosts import BLOCK, BLOCK_BYTES, clear, contents
from tests.slow_link import far_away
from tests.support import eventually, fresh_prompt, frozen

PASSWORD = "correct/horse"


@pytest.mark.parametrize("kind", ["valkey", "cluster", "s3", "folder"])
def test_a_second_daemon_hits_what_the_first_stored(request, host, kind):
    store = request.getfixturevalue(kind)
    # The prompt is three of either pool, so it streams through both.
    first, second = host(store.url, "1MiB"), host(store.url, "1MiB")
    prompt = first.publish(96)
    assert second.client.lookup(prompt[: 40 * BLOCK] + fresh_prompt(99)) == 40 * BLOCK
    assert second.load(prompt) == 96
    assert (second.tier()["corrupt_blocks"], first.tier()["dropped_blocks"]) == (0, 0)
    if kind == "cluster":
        assert 0 < int(store.call("DBSIZE")) < 96

    first.daemon.stop()  # It would send what it has in use again.
    assert clear(second.daemon, "--model=m") == 96
    assert second.client.lookup(prompt) == 0


def test_tls_and_a_password_which_no_log_or_status_shows(host, stack, tmp_path, monkeypatch):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=t"
    )
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    files = ["-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *extensions, *files], check=True, capture_output=True)
    tls = ["--tls-port", str(port), "--tls-cert-file", str(certificate), "--tls-key-file", str(key)]
    stack.enter_context(
        Valkey(tmp_path, [*tls, "--tls-auth-clients", "no", "--requirepass", PASSWORD])
    )
    url = f"valkeys://:{PASSWORD.replace('/', '%2F')}@127.0.0.1:{port}"

    distrustful = host(url)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    first, mistaken = host(url), host(url.replace("horse", "horse2"))
    monkeypatch.setenv("KVCACHE_REMOTE_PASSWORD", PASSWORD)
    second, prompt = host(f"rediss://127.0.0.1:{port}"), first.publish(8)
    assert [own.load(prompt) for own in (second, distrustful, mistaken)] == [8, 0, 0]
    assert "certificate" in distrustful.tier()["fault"]
    assert "password" in mistaken.tier()["fault"].lower()
    eventually(lambda: "serving without the remote tier" in mistaken.daemon.log_text())
    for own in (first, second, distrustful, mistaken):
        assert "horse" not in own.daemon.log_text() + json.dumps(own.daemon.status())


def test_wrong_s3_keys_are_a_fault_that_shows_neither(host, s3):
    own = host(s3.url.replace("secret", "secret2"))
    assert own.load(own.store(2)) == 2
    eventually(lambda: "serving without the remote tier" in own.daemon.log_text())
    assert "kvcache-test" not in own.daemon.log_text() + json.dumps(own.daemon.status())


@pytest.mark.parametrize("damage", [("SETRANGE", "999", "?"), ("APPEND", "?"), ("DEL",)], ids=str)
def test_a_damaged_value_is_a_miss(host, valkey, damage):
    first, second = host(valkey.url), host(valkey.url)
    prompt = fresh_prompt(8 * BLOCK)
    for blocks in (5, 6, 8):
        before = set(valkey.call("KEYS", "*").split())
        first.client.store(prompt[: blocks * BLOCK], contents(prompt))
        eventually(lambda: first.tier()["queued_blocks"] == 0)
        if blocks == 6:
            (sixth,) = set(valkey.call("KEYS", "*").split()) - before
    first.daemon.stop()  # It would send a lost block again.
    valkey.call(damage[0], sixth, *damage[1:])
    assert second.load(prompt) == 5
    assert second.client.lookup(prompt) == 5 * BLOCK
    assert second.tier()["corrupt_blocks"] == (damage[0] != "DEL")


@pytest.mark.parametrize(
    ("kind", "fault"), [("valkey", "kill"), ("valkey", "freeze"), ("s3", "freeze")]
)
def test_a_store_that_fails_in_a_transfer_costs_only_hits(request, host, stack, kind, fault):
    store, quick = request.getfixturevalue(kind), ["--remote-timeout=500ms"]
    first = host(store.url, "64MiB")
    prompt = first.publish(300)
    # Its pool lets only a block or two through at a time, so the load takes many round trips.
    second = host(store.url, "256KiB", quick)
    with ThreadPoolExecutor(1) as thread:
        pages, expected = torch.zeros_like(contents(prompt)), contents(prompt)
        load = thread.submit(second.client.load, prompt, pages)
        while not (pages[0, 0] or load.done()):
            time.sleep(0.0005)
        with frozen(store):
            written = first.store(300)
            if fault == "kill":
                store.kill()
            blocks = load.result() // BLOCK
            assert 0 < blocks < 300
            assert torch.equal(pages[:blocks], expected[:blocks])
            assert second.tier()["fault"]
            assert second.load(second.store(2)) == 2
    if fault == "kill":
        stack.enter_context(Valkey(store.log.parent, port=store.port))
    eventually(lambda: not second.tier()["fault"])
    # The blocks that were stored during the outage are uploaded now.
    eventually(lambda: second.load(written) == 300, 60)


@pytest.mark.parametrize("kind", ["valkey", "s3", "folder"])
def test_a_hybrid_model_decodes_on_one_host_what_another_has_just_prefilled(
    request, start_daemon, simulate, kind
):
    from tests.simulated_caches import FULL, STATE, WINDOW
    from tests.simulation import BLOCK, OLDEST

    store, caches = request.getfixturevalue(kind), [FULL] if OLDEST else [FULL, WINDOW, STATE]
    daemons = {phase: start_daemon(store.url) for phase in ("prefill", "decode")}
    prefill, decode = (
        simulate(
            caches=caches,
            pages=256,
            ranks=2,
            transfer=connector_config(daemon.socket, phase=phase, lookup_timeout_ms=1500),
        ).attached()
        for phase, daemon in daemons.items()
    )
    for blocks in (1, 7, 20):
        prompt = fresh_prompt(blocks * BLOCK + 5)
        # The decoder asks before the first block exists.
        waiting = decode.add(prompt, 4)
        for _ in range(3):
            decode.step()
        assert prefill.serve(prompt) == 0
        decode.drain()
        assert decode.skipped(waiting) == blocks * BLOCK

    prompt = fresh_prompt(3 * BLOCK + 5)
    prefill.serve(prompt)
    eventually(lambda: daemons["prefill"].status()["tiers"]["remote"]["queued_blocks"] == 0)
    clear(start_daemon(store.url), "--all")
    # The prefill is now a hit, and what the store has lost is sent again.
    assert [prefill.serve(prompt), decode.serve(prompt)] == [3 * BLOCK] * 2


def test_a_decoder_whose_prompt_never_comes_computes_it(start_daemon, valkey, simulate, warnings):
    config = connector_config(start_daemon(valkey.url).socket, prefill_wait_ms=50)
    engine = simulate(transfer=config).attached()
    request = engine.add(fresh_prompt(200), params={"kvcache_phase": "decode"})
    engine.drain()
    assert engine.skipped(request) == 0
    assert any("prefill_wait_ms" in warning for warning in warnings)


def test_a_tier_that_is_slower_than_the_engine_is_left_out(host, valkey, stack):
    first, port = host(valkey.url), stack.enter_context(far_away(valkey.port, 0.02))
    second = host(f"valkey://127.0.0.1:{port}", args=["--remote-connections=1"])
    assert second.load(first.publish(20)) == 20
    rate = second.tier()["read_bytes_per_second"] / BLOCK_BYTES * BLOCK

    def hit_tokens(prefill_rate):
        client, chain = second.client, second.client._chain(first.publish(40), "")
        parts = [(chain, None)], [client._namespace]
        return client._client.search(*parts, 1 << 20, False, prefill_rate).wait(10)[0]

    assert [hit_tokens(4 * rate), hit_tokens(rate / 4)] == [0, 40 * BLOCK]
    assert second.tier()["bypassed_blocks"] == 40
