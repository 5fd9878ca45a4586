"""`kvcache doctor --model`, on the installed vLLM."""

import json
import os
import subprocess

import pytest

from harness.daemon import connector_config
from harness.process import installed_program
from kvcache_connector.vllm.dry_run import flags, verdict


def test_the_doctor_builds_each_rank_of_a_model_that_has_no_weights(model, socket, tmp_path):
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    program = installed_program("kvcache")
    command = [program, "doctor", "--json", "--socket", socket, "--model", tmp_path, "--"]
    command += ["--block-size=96", "-tp", "2", "--port=1"]
    environment = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    output = subprocess.run(command, env=environment, capture_output=True, check=False).stdout
    (found,) = (found for found in json.loads(output)["findings"] if found["check"] == "model")
    assert found["detail"].endswith("(full attention), and hits are rounded down to 96 tokens")
    assert found["level"] == "ok"


@pytest.fixture
def judge(model, socket):
    def run(*arguments, **settings):
        transfer = json.dumps(connector_config(socket, **settings))
        return verdict.of([str(model), *arguments, "--kv-transfer-config", transfer])

    return run


def test_a_setting_that_turns_caching_off_comes_with_the_flag_to_change(judge):
    found = judge("--scheduling-policy=priority", "--long-prefill-token-threshold=64")
    assert found.level == "failure"
    assert found.detail.startswith("would be served uncached")
    assert "--scheduling-policy fcfs" in found.remedy


@pytest.mark.parametrize(
    ("argument", "reason"),
    [("--no-such-flag", "--no-such-flag"), ("--tensor-parallel-size=3", "attention heads")],
)
def test_what_vllm_refuses_gets_its_reason(judge, argument, reason):
    found = judge(argument)
    assert found.level == "failure"
    assert found.detail.startswith("would stop vLLM")
    assert reason in found.detail


def test_a_misspelt_setting_of_the_connector_is_named(judge):
    assert "did you mean 'weights_id'" in judge(weight_id="a").detail


def test_a_model_that_cannot_be_built_gets_a_warning_and_no_guess(judge, monkeypatch):
    def fail(_):
        raise RuntimeError("a kernel needs\nthe device")

    monkeypatch.setattr(verdict, "DryEngine", fail)
    found = judge()
    assert found.level == "warning"
    assert "kinds of cache were not checked" in found.detail
    assert found.detail.endswith("a kernel needs the device")


def test_this_connectors_settings_are_found_beside_another_connector(model, socket):
    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    children = {"connectors": [other, connector_config(socket, weights_id="mine")]}
    both = other | {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    config = flags.make_config([str(model), "--kv-transfer-config", json.dumps(both)])
    assert flags.own_transfer_config(config).kv_connector_extra_config["weights_id"] == "mine"
