"""The licences, and the steps of the release workflow that need neither GitHub nor a registry."""

import os
import shutil
import subprocess

import pytest
import yaml

from harness.tools import tool
from tests.deploy.chart import ROOT

CHART = yaml.safe_load((ROOT / "deploy/helm/kvcache/Chart.yaml").read_text())


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run_step(job, name, folder, **variables):
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())
    (script,) = [step["run"] for step in workflow["jobs"][job]["steps"] if step.get("name") == name]
    env = {**os.environ, "PATH": f"{tool('helm', 'kubernetes-helm').parent}:{os.environ['PATH']}"}
    return run("bash", "-eo", "pipefail", "-c", script, cwd=folder, env=env | variables)


def test_the_crates_have_only_the_allowed_licences(tmp_path):
    check = [tool("cargo-deny"), "--locked", "check", "licenses", "sources"]
    result = run(*check, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    (tmp_path / "deny.toml").write_text((ROOT / "deny.toml").read_text().replace('"ISC",', ""))
    result = run(*check, "--config", tmp_path / "deny.toml", cwd=ROOT)
    assert result.returncode != 0
    assert "rustls-webpki" in result.stderr


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({}, None),
        ({"GITHUB_REF_TYPE": "branch", "GITHUB_REF_NAME": "main"}, None),
        ({"GITHUB_REF_NAME": "v99.0.0"}, "the tag is v99.0.0"),
        ({"TO_REGISTRY": "true"}, "set the variables REGISTRY"),
        ({"REGISTRY": "registry.example/Owner"}, "lower case"),
    ],
)
def test_the_tag_the_crates_and_the_chart_have_one_version(changes, error, tmp_path):
    variables = {"GITHUB_REF_TYPE": "tag", "GITHUB_REF_NAME": f"v{CHART['version']}"}
    variables |= {"GITHUB_OUTPUT": str(tmp_path / "output"), "REGISTRY": "", **changes}
    result = run_step("check", "Check the tag and the settings", ROOT, **variables)
    assert result.returncode == (1 if error else 0), result.stdout + result.stderr
    if error:
        assert error in result.stdout
    else:
        assert (tmp_path / "output").read_text() == f"version={CHART['appVersion']}\n"


def test_the_published_chart_names_the_published_image(tmp_path):
    shutil.copytree(ROOT / "deploy/helm", tmp_path / "deploy/helm")
    variables = {"TO_REGISTRY": "true", "REGISTRY": "registry.example/owner", "VERSION": "1.2.3"}
    result = run_step("publish", "Package the chart", tmp_path, **variables)
    assert result.returncode == 0, result.stderr
    assert "kvcache-1.2.3.tgz" in (tmp_path / "dist/SHA256SUMS").read_text()
    helm, chart = tool("helm", "kubernetes-helm"), tmp_path / "dist/kvcache-1.2.3.tgz"
    result = run(helm, "template", chart, "--set=engine.model=a/model")
    assert "registry.example/owner/kvcache:1.2.3" in result.stdout, result.stderr
