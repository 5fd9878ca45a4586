"""The rendered chart, under `podman kube play`."""

import os

import yaml

from harness.process import free_port
from tests.deploy.chart import named, pod, render
from tests.images import bases
from tests.images.containers import (
    ENGINE_ARGS,
    ENGINE_ENV,
    Container,
    ContainerEngine,
    assert_reloads,
    store,
)
from tests.images.podman import podman


def for_podman(spec, folder):
    """Does to a pod's spec what the kubelet would, and podman does not."""
    # podman would wait for a sidecar to exit, as for any init container.
    sidecars = [each for each in spec["initContainers"] if each.get("restartPolicy") == "Always"]
    spec["initContainers"] = [each for each in spec["initContainers"] if each not in sidecars]
    spec["containers"] = sidecars + spec["containers"]
    # podman would also restart an init container that has succeeded.
    spec["restartPolicy"] = "Never"
    # podman ignores fsGroup, which opens each emptyDir to all of the pod's users.
    group = spec["securityContext"]["fsGroup"]
    spec["securityContext"]["supplementalGroups"] = [group]
    for volume in spec["volumes"]:
        if volume.pop("emptyDir", None) is not None:
            (path := folder / volume["name"]).mkdir()
            os.chown(path, 0, group)
            path.chmod(0o2777)
            volume["hostPath"] = {"path": str(path)}
    return spec


def test_the_stock_engine_reloads_from_its_sidecar(
    daemon_image, public_model, name, stack, tmp_path
):
    port = free_port()
    repository, _, tag = daemon_image.rpartition(":")
    values = {
        "image": bases.engine(),
        "model": "/model",
        "args": ENGINE_ARGS,
        "env": [{"name": key, "value": value} for key, value in ENGINE_ENV.items()],
        "connector": {"lookup_timeout_ms": 2000},
        "resources": {"limits": {"memory": "4Gi"}},
        "volumes": [{"name": "model", "hostPath": {"path": str(public_model)}}],
        "volumeMounts": [{"name": "model", "mountPath": "/model", "readOnly": True}],
    }
    image = {"repository": repository, "tag": tag, "pullPolicy": "Never"}
    objects = render(image=image, dram="256MiB", disk={"size": "256MiB"}, engine=values)
    spec = for_podman(pod(objects, "Deployment"), tmp_path)
    containers = named(spec["containers"])
    containers["vllm"]["ports"][0] |= {"hostIP": "127.0.0.1", "hostPort": port}
    manifest = tmp_path / "pod.yaml"
    document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    manifest.write_text(yaml.safe_dump(document))

    stack.callback(podman, "pod", "rm", "--force", "--ignore", "--time=0", name)
    podman("kube", "play", manifest)
    daemon, engine = Container(f"{name}-kvcache"), Container(f"{name}-vllm")
    daemon.wait_for_daemon()
    with ContainerEngine(engine, port, tmp_path) as vllm:
        limit = containers["kvcache"]["resources"]["limits"]["memory"]
        daemon.assert_confined(65532, int(limit.removesuffix("Mi")) << 20)
        engine.assert_confined(2000, 4 << 30)
        prompt, local = store(vllm, daemon)
        assert_reloads(vllm, daemon, prompt, local, "dram")
