"""Running containers, and the vLLM or the daemon in one."""

import json
import subprocess
from pathlib import Path

from harness import engine
from harness.server import Server
from tests.images.podman import CommandError, inspect, podman
from tests.support import eventually, fresh_prompt, same
from tests.test_real_vllm import BLOCK, BLOCK_BYTES, LENGTH, ask, ask_afresh, pool_args

MIB = 1 << 20
BLOCKS = LENGTH // BLOCK
ENGINE_ARGS = ["--enforce-eager", "--enable-prompt-tokens-details", *pool_args(24)]
# The image has no C++ compiler, with which torch would compile the sampler in each container.
ENGINE_ENV = {**engine._ENVIRONMENT, "HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": "1"}
UNPRIVILEGED = ["--cap-drop=ALL", "--security-opt=no-new-privileges"]


class Container:
    def __init__(self, name):
        self.name = name

    def exec(self, *command):
        return podman("exec", self.name, *command)

    def state(self):
        return inspect(self.name)["State"]

    def log(self):
        command = ["podman", "logs", self.name]
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)

    def stop(self):
        """Returns the exit status, which is 137 if SIGTERM was not enough."""
        podman("stop", "--time=60", self.name)
        return self.state()["ExitCode"]

    def remove(self):
        # pytest shows this if the test has failed.
        print(self.log()[-6000:])
        podman("rm", "--force", "--time=0", self.name)

    def is_healthy(self):
        """Runs the health check now. Only under systemd would podman run it on a timer."""
        try:
            podman("healthcheck", "run", self.name)
        except CommandError:
            return False
        return True

    def status(self):
        return json.loads(self.exec("kvcache", "status", "--json"))

    def wait_for_daemon(self):
        def is_ready():
            assert self.state()["Running"], self.log()
            try:
                dram = self.status()["tiers"]["dram"]
            except CommandError:
                return False
            return dram["ready_bytes"] == dram["capacity_bytes"]

        eventually(is_ready, 120)

    def namespace(self, kind):
        return Path(f"/proc/{self.state()['Pid']}/ns/{kind}").readlink()

    def assert_confined(self, user, memory=None):
        """Asks the kernel, and not podman, what holds for the container's first process."""
        lines = Path(f"/proc/{self.state()['Pid']}/status").read_text().splitlines()
        status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
        assert set(status["Uid"]) == {str(user)}
        assert int(status["CapBnd"][0], 16) == int(status["CapEff"][0], 16) == 0
        assert status["NoNewPrivs"] == ["1"]
        assert status["Seccomp"] == ["2"]
        if memory:
            either = "cd /sys/fs/cgroup; cat memory.max || cat memory/memory.limit_in_bytes"
            assert int(self.exec("sh", "-c", either)) == memory


class ContainerEngine(engine.Engine):
    """A client of the vLLM in a container. Its process follows the container's log."""

    def __init__(self, container, port, folder):
        follow = ["podman", "logs", "--follow", container.name]
        Server.__init__(self, follow, folder / "vllm.log", port, {})
        self.wait_until_serving()


def wait_for_clients(daemon):
    """vLLM's scheduler and its worker are a client each."""
    eventually(lambda: len(daemon.status()["clients"]) == 2, 60)


def store(vllm, daemon):
    """Returns a new prompt that the daemon now holds, and the answer from vLLM's own cache."""
    wait_for_clients(daemon)
    prompt = fresh_prompt(LENGTH)
    assert ask(vllm, prompt).cached_tokens == 0
    local = ask(vllm, prompt)
    eventually(lambda: daemon.status()["stored_bytes"] == BLOCKS * BLOCK_BYTES, 60)
    assert daemon.status()["loaded_bytes"] == 0
    return prompt, local


def assert_reloads(vllm, daemon, prompt, local, tier):
    def counts():
        status = daemon.status()
        return status["loaded_bytes"], status["total"]["tiers"].get(tier, 0)

    wait_for_clients(daemon)
    loaded_bytes, tokens = counts()
    reloaded = ask_afresh(vllm, prompt)
    assert reloaded.cached_tokens == BLOCKS * BLOCK
    assert same(reloaded, local)
    expected = loaded_bytes + BLOCKS * BLOCK_BYTES, tokens + BLOCKS * BLOCK
    eventually(lambda: counts() == expected, 60)
