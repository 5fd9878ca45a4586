"""The Helm chart, rendered."""

import json
import subprocess
from pathlib import Path

import yaml

from harness.tools import tool

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / "deploy/helm/kvcache"
_REQUIRED = {"image": {"repository": "registry.example/kvcache"}, "engine": {"model": "a/model"}}


class Refused(Exception):
    pass


def helm(*args, **values):
    values = json.dumps(_REQUIRED | values)
    command = [tool("helm", "kubernetes-helm"), *args, CHART, "--values", "-"]
    result = subprocess.run(command, input=values, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def render(**values):
    return list(yaml.safe_load_all(helm("template", "kvcache", **values)))


def pod(objects, kind):
    (found,) = [each for each in objects if each["kind"] == kind]
    return found["spec"]["template"]["spec"]


def containers(spec):
    return named(spec["initContainers"] + spec["containers"])


def named(items):
    return {item["name"]: item for item in items}
