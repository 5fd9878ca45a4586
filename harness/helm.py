"""Runs Helm on the chart."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from harness.tools import tool

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "deploy/helm/kvcache"
_REQUIRED = {"image": {"repository": "registry.example/kvcache"}, "engine": {"model": "a/model"}}


class Refused(Exception):
    """Helm failed, with this output."""


def run_helm(*args: str | Path, stdin: str = "") -> str:
    command = [tool("helm", "kubernetes-helm"), *args]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def helm(*args: str | Path, **values: object) -> str:
    """Runs a command on the chart, with an image and a model unless `values` has its own."""
    return run_helm(*args, CHART, "--values", "-", stdin=json.dumps(_REQUIRED | values))


def render(**values: object) -> list[Mapping[str, Any]]:
    return list(yaml.safe_load_all(helm("template", "kvcache", **values)))
