"""The chart against a real API server, whose namespaces enforce Pod Security."""

import json

import pytest

from harness.helm import run_helm
from harness.kubernetes import ApiError, control_plane
from tests.deploy.chart import CHART, containers, helm, pods, render
from tests.deploy.pod import variables
from tests.support import eventually

LEVELS = ["restricted", "baseline", "privileged"]
CLAIM = {"size": "1TiB", "volume": {"persistentVolumeClaim": {"claimName": "kv"}}}
TIERS = {
    "hbm": "8GiB",
    "compression": "on",
    "disk": {"size": "1TiB"},
    "remote": {"url": "valkeys://valkey:6379", "secret": "store"},
    "http": {"tokenSecret": "scraper"},
}
GPU = {"model": "a/model", "resources": {"limits": {"nvidia.com/gpu": 8}}}
HOSTS = GPU | {"hosts": 3, "replicas": 2, "args": ["--tensor-parallel-size", 24]}
_OWN_CLAIM = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Ti"}}}
OWN_DISK = {"size": "1TiB", "volume": {"ephemeral": {"volumeClaimTemplate": {"spec": _OWN_CLAIM}}}}
AMD = {
    "model": "a/model",
    "resources": {"limits": {"amd.com/gpu": 1}},
    "env": [{"name": "GPU_MAX_HW_QUEUES", "value": "8"}],
    "pod": {"securityContext": {"supplementalGroups": [109]}},
}
# Each variant has the reason for which the levels below privileged refuse its pods, if they do.
VARIANTS = {
    "sidecar": ({}, None),
    "all-tiers": (TIERS | {"engine": GPU}, None),
    "claimed-disk": ({"disk": CLAIM}, None),
    "shared-folder": ({"remote": CLAIM, "disk": OWN_DISK}, None),
    "amd": ({"engine": AMD}, None),
    "sglang": ({"engine": GPU | {"kind": "sglang", "image": "registry.example/sglang"}}, None),
    "hosts": ({"engine": HOSTS, "disk": OWN_DISK}, None),
    "numa": ({"numa": True}, "SYS_NICE"),
    "numa-hosts": ({"numa": True, "engine": HOSTS}, "SYS_NICE"),
    "node": ({"mode": "node"}, "hostPath"),
    "node-alone": ({"mode": "node", "engine": {}, "remote": CLAIM}, "hostPath"),
    "node-all-tiers": (TIERS | {"mode": "node", "numa": True}, "hostPath"),
    "node-hosts": ({"mode": "node", "engine": HOSTS}, "hostPath"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as server:
        yield server


def create(server, namespace, kind, body):
    group = "api/v1" if kind in ("Pod", "Service") else "apis/apps/v1"
    return server.call(f"/{group}/namespaces/{namespace}/{kind.lower()}s", body)


def create_pod(server, namespace, name, template):
    """Pod Security only warns of a workload, so each template is tried as a pod."""
    metadata = template["metadata"] | {"name": name}
    return create(server, namespace, "Pod", {"metadata": metadata, "spec": template["spec"]})


def listed(server, namespace, kind):
    items = server.call(f"/api/v1/namespaces/{namespace}/{kind}")["items"]
    return {item["metadata"]["name"]: item for item in items}


def flags(server, namespace):
    return ["--kubeconfig", server.kubeconfig, "--namespace", namespace]


@pytest.mark.parametrize(("values", "reason"), VARIANTS.values(), ids=VARIANTS)
def test_each_variant_is_valid_and_admitted_at_its_level_and_no_stricter(server, values, reason):
    objects = render(**values)
    assert pods(objects)
    for level in LEVELS:
        namespace = server.create_namespace(level)
        for name, template in pods(objects).items():
            if reason and level != "privileged":
                with pytest.raises(ApiError, match=f"violates PodSecurity.*{level}.*{reason}"):
                    create_pod(server, namespace, name, template)
            else:
                create_pod(server, namespace, name, template)
    for each in objects:
        create(server, namespace, each["kind"], each)


def test_a_misspelt_field_would_be_refused(server):
    ((name, template),) = pods(render(engine=GPU | {"pod": {"nodeSelecter": {"a": "b"}}})).items()
    with pytest.raises(ApiError, match=r"unknown field.*nodeSelecter"):
        create_pod(server, server.create_namespace("restricted"), name, template)


def test_the_packaged_chart_installs_and_uninstalls_where_pods_are_restricted(server, tmp_path):
    run_helm("package", CHART, "--destination", tmp_path)
    (package,) = tmp_path.glob("kvcache-*.tgz")
    namespace = server.create_namespace("restricted")
    values = json.dumps({"image": {"repository": "registry.example/kvcache"}, "engine": GPU})
    run_helm("install", "qwen", package, "--values", "-", *flags(server, namespace), stdin=values)
    eventually(lambda: listed(server, namespace, "pods"), timeout=120)
    (pod,) = listed(server, namespace, "pods").values()
    assert list(containers(pod["spec"])) == ["connector", "kvcache", "vllm"]
    assert listed(server, namespace, "services").keys() == {"qwen-metrics", "qwen-vllm"}
    run_helm("uninstall", "qwen", *flags(server, namespace))
    assert not listed(server, namespace, "services")


def test_node_mode_installs_where_pods_may_be_privileged(server):
    namespace = server.create_namespace("privileged")
    helm("install", "qwen", *flags(server, namespace), mode="node", **TIERS)
    assert server.call(f"/apis/apps/v1/namespaces/{namespace}/daemonsets/qwen")
    eventually(lambda: listed(server, namespace, "pods"), timeout=120)


def test_after_an_upgrade_to_several_hosts_each_pod_names_its_own_replicas_first(server):
    namespace = server.create_namespace("restricted")
    helm("install", "qwen", *flags(server, namespace), engine=GPU)
    helm("upgrade", "qwen", *flags(server, namespace), engine=HOSTS)

    def hosts():
        # No garbage collector runs here, so the Deployment's pod stays.
        every = listed(server, namespace, "pods").items()
        return {name: pod for name, pod in every if "hostname" in pod["spec"]}

    def selected_by(service):
        selector = listed(server, namespace, "services")[service]["spec"]["selector"].items()
        return {
            name for name, pod in hosts().items() if selector <= pod["metadata"]["labels"].items()
        }

    eventually(lambda: len(hosts()) == 6, timeout=120)
    assert selected_by("qwen-vllm") == {"qwen-vllm-0", "qwen-vllm-1"}
    assert selected_by("qwen-hosts") == selected_by("qwen-metrics") == hosts().keys()
    ranks = {}
    for pod in hosts().values():
        vllm = containers(pod["spec"])["vllm"]
        env = variables(vllm, pod["metadata"]["labels"], "192.0.2.1")
        (rank,) = [arg for arg in vllm["args"] if arg.startswith("--node-rank=")]
        assert ("--headless" in vllm["args"]) == (rank != "--node-rank=0")
        ranks.setdefault(env["MASTER_HOST"], {})[rank[-1]] = "{hostname}.{subdomain}".format(
            **pod["spec"]
        )
    assert len(ranks) == 2
    for master, names in ranks.items():
        assert names.keys() == {"0", "1", "2"}
        assert names["0"] == master
