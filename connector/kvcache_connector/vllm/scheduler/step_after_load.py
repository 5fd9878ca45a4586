"""Has an idle engine run a request as soon as its load has ended.

vLLM sleeps for a millisecond after each step that ran no model, even if that step brought the end
of a load. So such a step is followed by the next one at once.
"""

from collections.abc import Callable
from typing import Any

from kvcache_connector.client.wrappers import MethodWrappers

_StepResult = tuple[dict[int, Any] | None, bool]
"""The outputs for each client, and whether the model ran."""


def install(core: Any, wrappers: MethodWrappers) -> None:
    """Data-parallel ranks must take their steps together, so do not call this for them."""
    scheduler = core.scheduler
    if not (hasattr(core, "output_queue") and hasattr(scheduler, "finished_recving_kv_req_ids")):
        return

    def step_twice(step: Callable[[], _StepResult]) -> _StepResult:
        outputs, has_run = step()
        if has_run or not scheduler.finished_recving_kv_req_ids:
            return outputs, has_run
        for output in (outputs or {}).items():
            core.output_queue.put_nowait(output)
        return step()

    for name in ("step", "step_with_batch_queue"):
        if hasattr(core, name):
            wrappers.around(core, name, step_twice)
