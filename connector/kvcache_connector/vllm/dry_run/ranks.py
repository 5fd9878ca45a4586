"""Lets one process play any rank of an engine, with process groups that never communicate."""

from typing import Any
from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state


class _NoCommunicator:
    """Has none of the fast collectives that a model may look for."""

    def __getattr__(self, _: str) -> None:
        return None

    def destroy(self) -> None:
        """vLLM calls this when it drops the group."""


def join(config: VllmConfig) -> None:
    """Makes vLLM's groups as its first rank has them, in place of any earlier ones."""
    parallel = config.parallel_config
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()
    size = parallel.world_size * parallel.data_parallel_size
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    new_group, start = torch.distributed.new_group, parallel_state.GroupCoordinator.__init__

    def silent_group(ranks: list[int], **_: Any) -> Any:
        return new_group(ranks, backend="fake")

    def without_communicators(group: Any, **settings: Any) -> None:
        off = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
        start(group, **settings | off)
        group.device_communicator = _NoCommunicator() if group.world_size > 1 else None

    with (
        mock.patch.object(torch.distributed, "new_group", silent_group),
        mock.patch.object(parallel_state.GroupCoordinator, "__init__", without_communicators),
        mock.patch.object(parallel_state, "_node_count", return_value=1),
    ):
        # Given a config, this would open ports for data parallelism.
        parallel_state.init_distributed_environment(size, 0, "", 0, "fake")
        with set_current_vllm_config(config):
            parallel_state.ensure_model_parallel_initialized(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
            )


def play(config: VllmConfig, rank: int) -> None:
    """From now on, the groups give this rank's place in them."""
    parallel = config.parallel_config
    per_stage = parallel.world_size // parallel.pipeline_parallel_size
    for group, place in (
        (parallel_state.get_pp_group(), rank // per_stage),
        (parallel_state.get_tp_group(), rank),
        (parallel_state.get_dcp_group(), rank),
    ):
        group.rank_in_group = place % group.world_size
        group.rank = group.ranks[group.rank_in_group]
