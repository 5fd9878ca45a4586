"""The installed wheel as a user runs it: `kvcache run -- vllm serve`."""

from harness.engine import Engine
from harness.process import installed_program
from tests.conftest import SHAPE
from tests.support import eventually, fresh_prompt, idle_status, same

BLOCK = 128
LENGTH = 8 * BLOCK + 5


def test_a_prompt_that_vllm_has_evicted_is_reloaded(model, daemon, tmp_path):
    run = [str(installed_program("kvcache")), "run", "--socket", str(daemon.socket), "--"]
    args = ["--dtype=float32", "--max-model-len=1200", "--num-gpu-blocks-override=12"]
    options = {"args": args, "prefix": run, "env": {"VLLM_CPU_KVCACHE_SPACE": "1"}}
    with Engine(str(model), tmp_path / "vllm.log", **options) as engine:

        def ask(prompt):
            return engine.complete(prompt, 8, logprobs=0, ignore_eos=True)

        def stores():
            ask(fresh_prompt(LENGTH))
            return idle_status(daemon)["stored_bytes"] > 0

        eventually(stores, timeout=120)
        prompt = fresh_prompt(LENGTH)
        assert ask(prompt).cached_tokens == 0
        local = ask(prompt)
        for _ in range(2):
            ask(fresh_prompt(LENGTH))
        assert idle_status(daemon)["loaded_bytes"] == 0
        reloaded = ask(prompt)
        assert reloaded.cached_tokens == local.cached_tokens == 8 * BLOCK
        assert idle_status(daemon)["loaded_bytes"] == 8 * BLOCK * SHAPE.kv_bytes_per_token
        assert same(reloaded, local)
