"""What the tests do inside vLLM's workers."""

import contextlib

import psutil
import torch
import vllm
from vllm.distributed import get_pp_group

from kvcache_connector.client.jobs import KEY_BYTES, Load, Store
from kvcache_connector.client.transfers import TransferQueue
from tests.models import cpu_gaps
from tests.support import eventually

_submit = TransferQueue.submit
_changed_jobs = []


class WorkerExtension:
    def prepare(self):
        if not get_pp_group().is_first_rank:
            cpu_gaps.allocate_stage_inputs(self.model_runner)
        if any(group["kind"] == "MambaSpec" for group in self.describe_groups()):
            cpu_gaps.add_mamba_checkpoints()

    def version(self):
        return vllm.__version__

    def has_prefix_cache(self):
        return self.cache_config.enable_prefix_caching

    def drops_last_block(self):
        return self.speculative_config is not None and self.speculative_config.use_eagle()

    def wipe_pages(self):
        """A cache reset leaves the bytes in place, where they could stand in for a missed copy."""
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                tensor.zero_()

    def retrain(self, by_loader):
        """As a training framework does, with none of vLLM's methods for updates."""
        model, name = self.get_model(), "model.layers.0.input_layernorm.weight"
        weights = model.get_parameter(name).data
        new = weights * torch.linspace(0.5, 1.5, len(weights))
        model.load_weights([(name, new)]) if by_loader else weights.copy_(new)

    def describe_groups(self):
        return [
            {
                "kind": type(spec := group.kv_cache_spec).__name__,
                "block_tokens": spec.block_size,
                "page_bytes": spec.page_size_bytes * len(group.layer_names),
            }
            for group in self.model_runner.kv_cache_config.kv_cache_groups
        ]

    def break_loads(self, at):
        """Each load asks for an absent key, `at` (0 to 1) of the way through."""

        def change(job):
            start = round(at * (len(job.keys) // KEY_BYTES - 1)) * KEY_BYTES
            keys = job.keys[:start] + bytes(KEY_BYTES) + job.keys[start + KEY_BYTES :]
            return job._replace(keys=keys)

        _change_jobs(Load, change)

    def kill_before_loads(self, daemon):
        """Kills the daemon after the scheduler has promised a hit, and before the load starts."""

        def kill(job):
            with contextlib.suppress(psutil.NoSuchProcess):
                (process := psutil.Process(daemon)).kill()
                eventually(lambda: process.status() == psutil.STATUS_ZOMBIE)
            return job

        _change_jobs(Load, kill)

    def misplace_loads(self, part):
        """The first page of each load of that part of the cache goes to the null page instead."""
        _change_jobs(Load, lambda j: j._replace(pages=[0, *j.pages[1:]]) if j.part == part else j)

    def cut_stores(self, rank, blocks):
        """Makes `rank` store only the first `blocks` of each job."""
        if self.rank == rank:
            keys = slice(blocks * KEY_BYTES)
            _change_jobs(Store, lambda j: j._replace(keys=j.keys[keys], pages=j.pages[:blocks]))

    def mend(self):
        """Removes the fault, and returns how many jobs it affected."""
        TransferQueue.submit = _submit
        struck = len(_changed_jobs)
        _changed_jobs.clear()
        return struck


def _change_jobs(kind, change):
    def submit(queue, jobs, routes):
        changed = [change(job) if isinstance(job, kind) else job for job in jobs]
        _changed_jobs.extend(job for job in jobs if isinstance(job, kind))
        _submit(queue, changed, routes)

    TransferQueue.submit = submit
