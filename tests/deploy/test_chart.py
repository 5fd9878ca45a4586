"""What the Helm chart renders, and what it refuses."""

import json
import re
from pathlib import Path

import pytest
import yaml

from harness.daemon import connector_config
from harness.sglang.engine import linker_flags
from tests.deploy.chart import CHART, ROOT, Refused, containers, helm, named, pod, pods, render

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
TIERS = {
    "hbm": "8GiB",
    "disk": {"size": "1TiB"},
    "remote": {"url": "s3://bucket/kv?endpoint=http://s3:8333&region=here", "secret": "store"},
    "http": {"tokenSecret": "scraper"},
}
CLAIM = {"size": "1TiB", "volume": {"persistentVolumeClaim": {"claimName": "kv"}}}
TMPFS = {"emptyDir": {"medium": "Memory"}}
SHARED = {"disk": {"size": "1TiB"}, "remote": CLAIM}


def sidecar(**values):
    return containers(pod(render(**values), "Deployment"))["kvcache"]


def memory(daemon):
    resources = daemon["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    return int(resources["limits"]["memory"].removesuffix("Mi")) * MIB


@pytest.mark.parametrize("mode", ["sidecar", "node"])
@pytest.mark.parametrize("tiers", [{}, TIERS, SHARED], ids=["dram", "all-tiers", "folder"])
def test_it_lints_and_is_consistent_and_unprivileged(mode, tiers):
    assert "0 chart(s) failed" in helm("lint", "--strict", mode=mode, **tiers)
    objects = render(mode=mode, **tiers)
    pods = [each["spec"]["template"] for each in objects if each["kind"] != "Service"]
    for spec in (template["spec"] for template in pods):
        assert not {"hostIPC", "hostPID", "hostNetwork"} & spec.keys()
        assert spec["enableServiceLinks"] is False
        assert spec["securityContext"]["runAsNonRoot"]
        mounted = set()
        for name, container in containers(spec).items():
            security = container["securityContext"]
            added = {"add": ["CHOWN"]} if name == "own-folders" else {}
            assert security["capabilities"] == {"drop": ["ALL"], **added}
            assert security["allowPrivilegeEscalation"] is False
            assert (security.get("runAsUser") == 0) == (name == "own-folders")
            mounted |= named(container["volumeMounts"]).keys()
        assert mounted == named(spec["volumes"]).keys()
    for service in (each["spec"] for each in objects if each["kind"] == "Service"):
        (chosen,) = [each for each in pods if each["metadata"]["labels"] == service["selector"]]
        ports = [port for c in containers(chosen["spec"]).values() for port in c.get("ports", ())]
        assert service["ports"][0]["port"] in [port["containerPort"] for port in ports]


def test_sglang_gets_the_linkers_flags_and_needs_an_image_of_its_own():
    engine = {"kind": "sglang", "model": "a/model", "connector": {"weights_id": "v2"}}
    with pytest.raises(Refused, match="an image of SGLang"):
        render(engine=engine)
    objects = render(engine=engine | {"image": "registry.example/sglang"})
    assert "kvcache-sglang" in [
        own["metadata"]["name"] for own in objects if own["kind"] == "Service"
    ]
    sglang = containers(pod(objects, "Deployment"))["sglang"]
    *words, config = sglang["command"] + sglang["args"]
    *flags, expected = linker_flags(Path("/run/kvcache/kvcache.sock"), weights_id="v2")
    assert words == ["sglang", "serve", "a/model", "--port=8000", "--host=0.0.0.0", *flags]
    assert json.loads(config.partition("=")[2]) == json.loads(expected.partition("=")[2])


def test_the_sidecar_is_native_and_uses_nothing_of_the_host():
    spec = pod(render(disk={"size": "1TiB"}), "Deployment")
    daemon = named(spec["initContainers"])["kvcache"]
    assert daemon["restartPolicy"] == "Always"
    assert {key for key in daemon if key.endswith("Probe")} == {"startupProbe", "livenessProbe"}
    assert all("emptyDir" in volume for volume in spec["volumes"])


def test_a_node_shares_its_socket_with_an_engine_if_there_is_one():
    objects = render(mode="node", node={"socketPath": "/run/kv"})
    for kind in ("DaemonSet", "Deployment"):
        socket = named(pod(objects, kind)["volumes"])["kvcache-socket"]
        assert socket["hostPath"]["path"] == "/run/kv"
    assert "kvcache" not in containers(pod(objects, "Deployment"))
    assert {each["kind"] for each in render(mode="node", engine={})} == {"DaemonSet", "Service"}


def test_the_engine_gets_the_connector_and_the_users_settings():
    engine = {
        "model": "a/model",
        "args": ["--max-model-len", 1000000, "--gpu-memory-utilization", 0.8],
        "connector": {"lookup_timeout_ms": 200},
        "pod": {"runtimeClassName": "nvidia", "securityContext": {"supplementalGroups": [109]}},
        "securityContext": {"runAsUser": 1234},
    }
    spec = pod(render(engine=engine), "Deployment")
    vllm = containers(spec)["vllm"]
    model, _, transfer, *rest = vllm["args"]
    expected = connector_config(Path("/run/kvcache/kvcache.sock"), lookup_timeout_ms=200)
    assert json.loads(transfer.removeprefix("--kv-transfer-config=")) == expected
    assert [model, *rest] == ["a/model", *map(str, engine["args"])]
    assert (spec["runtimeClassName"], vllm["securityContext"]["runAsUser"]) == ("nvidia", 1234)
    assert spec["securityContext"]["supplementalGroups"] == [109]
    assert spec["securityContext"]["fsGroup"] == 65532


@pytest.mark.parametrize("mode", ["sidecar", "node"])
def test_numa_gives_one_capability_to_the_daemon_alone(mode):
    for template in pods(render(mode=mode, numa=True)).values():
        for name, container in containers(template["spec"]).items():
            added = container["securityContext"]["capabilities"].get("add")
            assert added == {"kvcache": ["SYS_NICE"], "own-folders": ["CHOWN"]}.get(name)


def test_replicas_share_a_claim_that_only_their_daemons_mount():
    objects = render(remote=CLAIM, engine={"model": "m", "replicas": 4})
    for spec in (pod(objects, "Deployment"), pod(render(mode="node", remote=CLAIM), "DaemonSet")):
        assert named(spec["volumes"])["kvcache-remote"].items() > CLAIM["volume"].items()
        for name, container in containers(spec).items():
            assert ("kvcache-remote" in named(container["volumeMounts"])) == (name == "kvcache")
        assert f"--remote-size={TIB}B" in containers(spec)["kvcache"]["args"]


@pytest.mark.parametrize(
    ("value", "modes"), [("auto", []), ("on", ["on"]), (True, ["on"]), (False, ["off"])]
)
def test_compression_is_set_even_if_yaml_reads_it_as_a_boolean(value, modes):
    flags = [flag for flag in sidecar(compression=value)["args"] if "compression" in flag]
    assert flags == [f"--compression={mode}" for mode in modes]


def test_credentials_come_from_secrets():
    daemon = sidecar(**TIERS)
    assert f"--remote={TIERS['remote']['url']}" in daemon["args"]
    assert daemon["envFrom"] == [{"secretRef": {"name": "store"}}]
    token = named(daemon["env"])["KVCACHE_HTTP_TOKEN"]
    assert token["valueFrom"]["secretKeyRef"] == {"name": "scraper", "key": "token"}


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *[(text, 64 * GIB) for text in ["64GiB", "64 GiB", "64G", "64g", " 64Gi ", "65536M"]],
        ("64GB", 64 * 10**9),
        ("1.5Ti", 3 * TIB // 2),
        (".5T", TIB // 2),
        ("010GiB", 10 * GIB),
        ("1.1GiB", int(1.1 * GIB)),
        ("65536B", 65536),
    ],
)
def test_the_memory_limit_follows_the_pool(text, size):
    daemon = sidecar(dram=text)
    assert f"--dram={size}B" in daemon["args"]
    assert 0 <= memory(daemon) - (size + size // 64 + 256 * MIB) < MIB


@pytest.mark.parametrize(
    ("values", "added"),
    [
        ({"disk": {"size": "1TiB"}}, 2 * GIB),
        ({"disk": {"size": "1TiB", "blockSize": "32KiB"}}, 16 * GIB),
        ({"remote": {"url": "valkey://user@valkey:6379"}}, GIB),
        ({"remote": CLAIM}, GIB),
        (
            {"disk": {"size": "1GiB", "blockSize": "1MiB", "volume": TMPFS}, "extraMemory": "512K"},
            GIB + MIB,
        ),
        ({"remote": {"size": "1GiB", "volume": TMPFS}}, 2 * GIB),
        ({"hbm": "20GiB"}, 2 * GIB),
        ({"extraMemory": "3G"}, 3 * GIB),
    ],
)
def test_the_memory_limit_allows_for_the_other_tiers(values, added):
    assert memory(sidecar(**values)) - memory(sidecar()) == added


@pytest.mark.parametrize(
    "text", [64, "64", "", "GiB", "-1GiB", "1,5GiB", "1e3G", "64 gigs", "1EiB"]
)
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(Refused, match=re.escape(f'dram: "{text}" is not a size')):
        render(dram=text)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"dram": "0GiB"}, "out of range"),
        ({"dram": "99999PiB"}, "out of range"),
        ({"dram": "1KiB"}, "less than 64KiB"),
        ({"disk": {"size": "big"}}, "disk.size"),
        ({"disk": {"volume": {"emptyDir": {}}}}, "needs disk.size"),
        ({"disk": CLAIM, "engine": {"model": "m", "replicas": 2}}, "cannot share a disk"),
        ({"disk": CLAIM, "engine": {"model": "m", "hosts": 2}}, "cannot share a disk"),
        ({"engine": {"model": "m", "hosts": 0}}, "hosts"),
        ({"engine": {"model": "m", "hosts": 2, "args": ["--node_rank=1"]}}, "sets --node-rank"),
        ({"engine": {"model": "m", "hosts": 2, "kind": "sglang", "image": "s"}}, "only vLLM"),
        ({"numa": [0, 1]}, "numa"),
        ({"dramm": "1GiB"}, "dramm"),
        ({"mode": "cluster"}, "sidecar"),
        ({"image": {}}, "image.repository is required"),
        ({"engine": {}}, "engine.model is required"),
        ({"daemon": {"args": ["--dram=1TiB"]}}, "the chart sets --dram"),
        ({"daemon": {"resources": {"limits": {"memory": "1Gi"}}}}, "extraMemory"),
        ({"remote": {"url": "valkey://:hunter2@valkey"}}, "remote.secret"),
        ({"remote": {"url": "file:///mnt/kv"}}, "give remote.volume"),
        ({"remote": CLAIM | {"url": "valkey://valkey"}}, "not both"),
        ({"remote": {"size": "1TiB"}}, "go together"),
        ({"remote": {"volume": CLAIM["volume"]}}, "go together"),
        ({"remote": CLAIM | {"size": "big"}}, "remote.size"),
        ({"compression": "zstd"}, "compression"),
    ],
)
def test_a_mistake_is_named(values, reason):
    with pytest.raises(Refused, match=reason) as refusal:
        render(**values)
    assert "hunter2" not in str(refusal.value)


def test_a_name_that_no_statefulset_can_have_is_refused():
    with pytest.raises(Refused, match="shorten the release's name"):
        helm("template", "a" * 42, engine={"model": "m", "hosts": 2})


def test_a_claimed_disk_is_let_go_before_the_next_pod_starts():
    (deployment,) = [each for each in render(disk=CLAIM) if each["kind"] == "Deployment"]
    assert deployment["spec"]["strategy"] == {"type": "Recreate"}


def test_the_chart_has_the_products_version():
    version = re.search('^version = "(.*)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE)[1]
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
