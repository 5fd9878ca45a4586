import contextlib
import os

import pytest

from harness.sglang.engine import ENVIRONMENT

os.environ.update(ENVIRONMENT)  # SGLang reads some of these when it is first imported.


@pytest.fixture
def simulate(model, socket):
    """Starts simulated engines on `socket`. The settings of the latest are in effect for all."""
    from sglang.srt import runtime_context as context

    from tests.sglang.pools import KINDS
    from tests.sglang.simulation import Simulation

    def start(kind="full attention", *, model=model, linker=None, flags=None, **options):
        config = {
            "linker": "KVCacheLinker",
            "linker_module_path": "kvcache_connector",
            "prefetch_policy": "wait_complete",
            "linker_extra_config": {
                "socket": str(socket),
                "lookup_timeout_ms": 2000,
                "weights_id": "simulated",
                **(linker or {}),
            },
        }
        settings = context.get_context().override_server_args(
            served_model_name="simulated",
            enable_unified_cache_external_linker=True,
            unified_cache_external_linker_backend="dynamic",
            unified_cache_external_linker_config=config,
            **(flags or {}),
        )
        stack.enter_context(settings)
        return stack.enter_context(contextlib.closing(Simulation(KINDS[kind], model, **options)))

    with contextlib.ExitStack() as stack:
        yield start
