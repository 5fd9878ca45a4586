"""`kvcache doctor --model` with an official build of vLLM, with and without a GPU."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness.process import installed_program
from tests.compat import idle_gpu
from tests.compat.gpu_models import KINDS


@pytest.fixture
def finding(socket, tmp_path):
    def run(environment):
        program, model = installed_program("kvcache"), KINDS["context_parallel"]
        command = [program, "doctor", "--json", "--socket", socket, "--model"]
        command += [model.write(tmp_path), "--", *model.flags, "--block-size=64"]
        # The doctor's other checks would load the fake driver, which only the dry run may find.
        own = {"PATH": f"{program.parent}:{os.environ['PATH']}", "KVCACHE_GPU_DRIVER": "absent"}
        output = subprocess.run(command, env=environment | own, capture_output=True, check=False)
        return next(f for f in json.loads(output.stdout)["findings"] if f["check"] == "model")

    return run


def test_a_model_is_judged_for_the_hosts_gpus_while_their_driver_sees_none(finding, tmp_path):
    found = finding(os.environ | idle_gpu.build(tmp_path) | {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert found["detail"].endswith("(full attention), and hits are rounded down to 128 tokens")
    assert found["level"] == "ok"


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="this host has a GPU")
def test_without_a_gpu_nothing_is_guessed(finding):
    found = finding(
        {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"}
    )
    assert found["level"] == "warning"
    assert "vLLM finds no device" in found["detail"]
