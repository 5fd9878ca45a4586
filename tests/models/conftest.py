import contextlib
import itertools

import pytest

from tests.models.rig import DRAM, attached, running_daemon


@pytest.fixture
def start(model, tmp_path):
    """Starts engines on one daemon, whose size the first may set. They last until the test ends."""
    numbers, daemons = itertools.count(), []
    with contextlib.ExitStack() as running:

        def start_engine(model=model, dram=DRAM, **args):
            if not daemons:
                daemons.append(running.enter_context(running_daemon(tmp_path, dram)))
            log = tmp_path / f"vllm-{next(numbers)}.log"
            return running.enter_context(attached(model, daemons[0], log, **args))

        yield start_engine
