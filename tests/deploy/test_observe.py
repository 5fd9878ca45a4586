"""The dashboard's queries and the alert rules, in a real Prometheus that scrapes a real daemon."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from harness.process import Process, free_port, installed_program, is_listening
from harness.tools import tool
from tests.deploy.observed import HOSTILE, load, prompt, store
from tests.simulation import BLOCK
from tests.support import fresh_prompt

DEPLOY = Path(__file__).parents[2] / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana/kvcache.json").read_text())
ALERTS = DEPLOY / "prometheus/alerts.yml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
VARIABLES = {"$job": ".+", "$instance": ".+", "$__rate_interval": "1m", "$__range": "1h"}


class Prometheus(Process):
    """A Prometheus with the shipped rules, and a copy in the group "eager" that fires at once."""

    def __init__(self, site):
        eager = [{**rule, "for": "0s"} for rule in RULES.values()]
        eager = [{**rule, "labels": {"eager": "yes"}} for rule in eager]
        (site.folder / "eager.yml").write_text(
            yaml.dump({"groups": [{"name": "eager", "rules": eager}]})
        )
        job = {
            "job_name": "any",
            "authorization": {"credentials_file": "token"},
            "static_configs": [{"targets": [f"127.0.0.1:{site.port}"]}],
        }
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(ALERTS), "eager.yml"],
            "scrape_configs": [job],
        }
        (site.folder / "prometheus.yml").write_text(yaml.dump(config))
        self._port = free_port()
        command = [
            tool("prometheus"),
            f"--config.file={site.folder / 'prometheus.yml'}",
            f"--storage.tsdb.path={site.folder / 'tsdb'}",
            f"--web.listen-address=127.0.0.1:{self._port}",
        ]
        super().__init__(command, site.folder / "prometheus.log")
        self._wait_until_ready(self._is_ready, "its start", 60)

    def _is_ready(self):
        return is_listening(self._port) and self._get("-/ready").ok

    def _get(self, path, **parameters):
        return requests.get(f"http://127.0.0.1:{self._port}/{path}", parameters, timeout=30)

    def ask(self, path, **parameters):
        reply = self._get(f"api/v1/{path}", **parameters).json()
        assert reply["status"] == "success", reply
        return reply["data"]

    def query(self, expression):
        """The series that have a number."""
        found = self.ask("query", query=expression)["result"]
        return [(s["metric"], float(s["value"][1])) for s in found if s["value"][1] != "NaN"]

    def wait_for(self, expression):
        self.wait_until(lambda: self.query(expression), expression)

    def firing(self):
        alerts = [alert for alert in self.ask("alerts")["alerts"] if "eager" in alert["labels"]]
        return {alert["labels"]["alertname"]: alert for alert in alerts}

    def summary(self, alert):
        """Waits for the alert to fire, and returns its summary."""
        self.wait_until(lambda: alert in self.firing(), alert)
        return self.firing()[alert]["annotations"]["summary"]


@pytest.fixture
def prometheus(site):
    with Prometheus(site) as running:
        yield running


def queries(panel):
    expressions = [target["expr"] for target in panel["targets"]]
    return [re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], text) for text in expressions]


def test_the_dashboard_leads_with_what_kvcache_supplied(site, prometheus, simulate):
    panels = {panel["title"]: queries(panel)[0] for panel in DASHBOARD["panels"]}
    leading = ["Loaded from kvcache", "Engine's own cache", "Computed"]
    assert list(panels)[:3] == leading

    def shown(title, label=None):
        return [(labels.get(label), value) for labels, value in prometheus.query(panels[title])]

    site.serve(site.token())
    prometheus.wait_for("count_over_time(kvcache_requests_total[1m]) > 1")
    assert [shown(title) for title in leading] == [[], [], []]
    assert shown("Prefill saved (estimate)", "bound") == [("about", 0)]
    # This client knows no prefill rate.
    with site.client() as client:
        store(client, prompt(1))
        assert load(client, prompt(1)) == 128
        prometheus.wait_for("kvcache_unestimated_tokens_total == 128")
    assert shown("Prefill saved (estimate)") == []

    hit, length = 12 * BLOCK, 12 * BLOCK + 5
    engine, tokens = simulate().attached(), fresh_prompt(length)
    assert [engine.serve(tokens) for _ in range(2)] == [0, hit]
    for _ in range(3):
        engine.add(tokens)
        engine.drain()
    for _ in range(2):
        assert engine.serve(fresh_prompt(7) + tokens) == 0
    prometheus.wait_for("kvcache_requests_total == 7")

    whole = 7 * length + 2 * 7
    expected = [[(None, pytest.approx(n / whole))] for n in [hit, 3 * hit, whole - 4 * hit]]
    assert [shown(title) for title in leading] == expected
    causes = [(c["reason"], c["tokens"] / whole) for c in site.daemon.status()["causes"]]
    assert [reason for reason, _ in causes[:2]] == ["changed_prefix", "new"]
    assert shown("Why tokens were computed", "reason") == [(r, pytest.approx(n)) for r, n in causes]
    assert [bound for bound, _ in shown("Prefill saved (estimate)", "bound")] == ["at least"]


def test_every_dashboard_query_has_data_and_a_healthy_daemon_no_alert(site, prometheus, simulate):
    client = site.fill_tiers(site.token())
    for weights_id in "ab":
        store(site.enter_context(site.client(HOSTILE, weights_id)), prompt(1))
    quota = [installed_program("kvcache"), "quota", "--model=llama", "--dram=512KiB"]
    subprocess.run([*quota, "--socket", site.socket], check=True)
    prometheus.wait_for("kvcache_model_quota_bytes")
    for number, hits in [(1, 128), (2, 128), (3, 128), (4, 0)]:
        assert client.lookup(prompt(number)) == hits
        assert load(client, prompt(number)) == hits
    prometheus.wait_for("kvcache_looked_up_blocks_total >= 32")

    hits = {labels["tier"]: n for labels, n in prometheus.query("kvcache_tier_hit_blocks_total")}
    assert hits == {"dram": 8, "disk": 8, "remote": 8}
    models = [labels["model"] for labels, _ in prometheus.query("kvcache_model_dram_tokens")]
    assert sorted(models) == [HOSTILE, HOSTILE, "llama"]

    engine, tokens = simulate().attached(), fresh_prompt(12 * BLOCK + 5)
    assert [engine.serve(tokens) for _ in range(2)] == [0, 12 * BLOCK]
    prometheus.wait_for("kvcache_requests_total == 2")
    asked = [query for panel in DASHBOARD["panels"] for query in queries(panel)]
    assert len(asked) > 20
    assert [query for query in asked if not prometheus.query(query)] == []
    for variable in DASHBOARD["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert prometheus.query(selector.replace("$job", ".+"))[0][0][label]

    # The daemons that filled the tiers may have been scraped too.
    quiet = RULES.keys() - {"KVCacheRestarting"}
    assert not [name for name in quiet if prometheus.query(RULES[name]["expr"])]

    # Nothing here can slow the daemon or its disk that much, so only their series are checked.
    for alert in ["KVCacheSlowLookups", "KVCacheWritesDropped"]:
        assert prometheus.query(re.sub(r"> [\d.]+", ">= 0", RULES[alert]["expr"])), alert


def test_the_rules_load_and_fire(site, prometheus):
    instance = f"127.0.0.1:{site.port}"
    site.serve(*site.lower_tiers(), site.token())
    assert instance in prometheus.summary("KVCacheNoEngines")
    with site.client() as client:
        site.store_through(client, prompt(1))
        assert client.lookup(prompt(2, blocks=2000)) == 0
        assert "hits 0% of blocks" in prometheus.summary("KVCacheLowHitRate")
        site.break_remote(client)
        assert f"The remote tier on {instance}" in prometheus.summary("KVCacheTierFault")

    for _ in range(3):
        prometheus.wait_for("kvcache_uptime_seconds >= 3")
        site.daemon.stop()
        assert instance in prometheus.summary("KVCacheDown")
        site.serve(*site.lower_tiers(), site.token())
        prometheus.wait_until(lambda: "KVCacheDown" not in prometheus.firing(), "the daemon")
    assert "restarted 3 times" in prometheus.summary("KVCacheRestarting")

    for file in (site.folder / "disk").glob("*.data"):
        with file.open("r+b") as data:
            data.write(bytes(file.stat().st_size))
    with site.client() as client:
        client.lookup(prompt(1))
        assert load(client, prompt(1)) == 0
    assert f"The disk tier on {instance}" in prometheus.summary("KVCacheCorruptBlocks")

    (shipped,) = [g for g in prometheus.ask("rules")["groups"] if g["name"] == "kvcache"]
    assert {rule["name"]: rule["health"] for rule in shipped["rules"]} == dict.fromkeys(RULES, "ok")


def test_the_manual_names_every_alert():
    manual = (DEPLOY.parent / "docs/reference/monitoring.md").read_text()
    assert set(re.findall(r"^\| `(KVCache\w+)`", manual, re.MULTILINE)) == set(RULES)
