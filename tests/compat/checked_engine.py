"""vLLM's real engine core and the real connector, over workers that check every byte of KV.

A worker has vLLM's real layers and KV tensors. Only the forward pass is a stand-in.
"""

import collections
import inspect
import itertools
import math
import os
import pickle
import time
from concurrent.futures import Future

from vllm import SamplingParams
from vllm.distributed import get_dcp_group
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request

from kvcache_connector import KVCacheConnector
from kvcache_connector.client.jobs import KEY_BYTES
from kvcache_connector.vllm.dry_run.engine import DryEngine, DryExecutor
from kvcache_connector.vllm.dry_run.worker import DryWorker
from tests.compat import kv_tensors
from tests.compat.checked_layers import Attention, Recurrent, Ring, Step, caches_of
from tests.simulated_workers import Model

Reply = collections.namedtuple("Reply", ["skipped_tokens", "wrong_layers"])
_ids = itertools.count()


class CheckedWorker(DryWorker):
    def initialize_from_config(self, kv_caches):
        super().initialize_from_config(kv_caches)
        self.model = Model()  # The connector reads the weights, and the real layers have none.
        self.connector = KVCacheConnector(self.vllm_config, KVConnectorRole.WORKER, self.kv_cache)
        self._tensors = kv_tensors.allocate(self.vllm_config, self.kv_cache)
        self.connector.register_kv_caches(self._tensors)
        self._caches = [caches_of(group) for group in self.kv_cache.kv_cache_groups]

    def make_layers(self, managers):
        self.groups = [
            [self._layer(name, cache, manager) for name, cache in caches.items()]
            for caches, manager in zip(self._caches, managers, strict=True)
        ]
        self.layers = list(itertools.chain(*self.groups))

    def _layer(self, name, cache, manager):
        context = get_dcp_group()
        is_latent = "MLA" in type(cache.spec).__name__
        owner = context.rank_in_group if is_latent else self.rank
        layer = name, self._tensors[name], self.kv_cache.num_blocks, cache, owner
        if isinstance(manager, MambaManager):
            return Recurrent(*layer)
        caches = dict(collections.ChainMap(*self._caches))
        if isinstance(manager, CircularBufferManager):
            return Ring(*layer, compression=max(c.spec.tokens_per_state for c in caches.values()))
        row = self.parallel_config.cp_kv_cache_interleave_size
        shard = context.rank_in_group, context.world_size, row
        # Each MTP module sees one token further than the one before it.
        modules = self.compilation_config.static_forward_context
        drafts = sorted(own for own in caches if getattr(modules[own], "is_draft_layer", False))
        lookahead = drafts.index(name) + 1 if name in drafts else 0
        return Attention(*layer, shard=shard, lookahead=lookahead)

    def get_model(self):
        return self.model

    def execute_model(self, plan, steps, checkpoints):
        """Returns the connector's report, and the layers that read wrong bytes."""
        for layer in self.layers:
            if isinstance(layer, Attention) and plan.new_block_ids_to_zero:
                layer.bytes[plan.new_block_ids_to_zero] = 0
        for copy in plan.kv_cache_block_copies or ():
            for layer in self.layers:
                layer.bytes[copy.dst_block_id] = layer.bytes[copy.src_block_id]
        self.connector.bind_connector_metadata(
            pickle.loads(pickle.dumps(plan.kv_connector_metadata))
        )
        wrong = {
            layer.name
            for step, tables in steps.values()
            for layers, table in zip(self.groups, tables, strict=True)
            for layer in layers
            if not layer.forward(step, table)
        }
        for group, page, prefix_hash in checkpoints:
            for layer in self.groups[group]:
                layer.write(page, prefix_hash)
        self.connector.finish_forward()
        self.connector.wait_for_save()
        results = self.connector.get_transfer_results(plan.finished_req_ids)
        report = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            invalid_block_ids=self.connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=self.connector.build_connector_worker_meta(),
        )
        return report, wrong


class CheckedExecutor(DryExecutor):
    worker_class = CheckedWorker

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        def as_own_process(worker, *args):
            kv_transfer_state._KV_CONNECTOR_AGENT = worker.connector
            return method(worker, *args)

        return super().collective_rpc(as_own_process if callable(method) else method, args=args)

    def get_kv_connector_handshake_metadata(self):
        return [None] * len(self.workers)

    def execute_model(self, plan, non_block=False):
        self._output = self.run_step(plan)
        return self._done(None if plan.num_scheduled_tokens else self._output)

    def sample_tokens(self, grammar, non_block=False):
        return self._done(self._output) if non_block else self._output

    def take_draft_token_ids(self):
        return None

    def _done(self, result):
        future = Future()
        future.set_result(result)
        return future


class CheckedEngine(DryEngine):
    """Serves one request at a time."""

    def __init__(self, config):
        super().__init__(config, CheckedExecutor)
        self.workers = self.model_executor.workers
        self.model_executor.run_step = self._run_step
        self.managers = self.scheduler.kv_cache_manager.coordinator.single_type_managers
        self.model_executor.collective_rpc("make_layers", args=(self.managers,))
        groups = zip(self.managers, self.workers[0].groups, strict=True)
        self.unit = math.lcm(*(own.block_size for own, layers in groups if layers[0].is_kept))
        """The tokens after which a page of every group ends."""
        self.replay_tokens = getattr(self.scheduler, "prefix_replay_tokens", 0)
        self.loaded_keys = []
        """The keys that the last request loaded."""
        self.lost_key = None
        """This block never reaches the daemon."""

    def serve(self, prompt, max_tokens=1):
        self._hashes = list(itertools.accumulate(prompt, _mix, initial=1))
        self._first_token, self._wrong, self.loaded_keys = None, set(), []
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        hasher = self.request_block_hasher
        request = Request(f"r{next(_ids)}", prompt, sampling, None, block_hasher=hasher)
        self.add_request(request)
        deadline = time.monotonic() + 120
        while self.scheduler.has_requests() or self.batch_queue:
            assert time.monotonic() < deadline, "the engine is stuck"
            self.post_step(self.step_fn()[1])
        assert request.num_output_tokens == max_tokens
        self.tokens = list(request.all_token_ids)
        return Reply(self._first_token, self._wrong)

    def forget(self):
        """Empties vLLM's own cache, and leaves no right byte in its pages."""
        assert self.scheduler.reset_prefix_cache()
        for worker in self.workers:
            worker.layers[0].bytes.untyped_storage().fill_(0x5A)

    def close(self):
        for connector in (self.scheduler.connector, *(w.connector for w in self.workers)):
            connector.shutdown()

    def _run_step(self, plan):
        jobs = plan.kv_connector_metadata
        self.loaded_keys += [key for load in jobs.loads for key in _keys(load)]
        jobs.stores = [self._without_lost_key(job, jobs.parts[job.part]) for job in jobs.stores]
        steps, sampled = {}, []
        for request_id, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            stop, replay = request.num_computed_tokens, getattr(request, "replay_start", 0)
            if self._first_token is None:
                self._first_token = stop - count
            sampled.append([self._hashes[-1] % 1000] if stop == len(self._hashes) - 1 else [])
            self._hashes += [_mix(self._hashes[-1], token) for token in sampled[-1]]
            replayed = range(replay, replay and replay + self.replay_tokens)
            step = Step(self._hashes, stop - count, stop, request.num_prompt_tokens, replayed)
            steps[request_id] = step, self.scheduler.kv_cache_manager.get_block_ids(request_id)
        batch, outputs = {"req_ids": list(steps), "sampled_token_ids": sampled}, []
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            batch["req_id_to_index"] = dict.fromkeys(steps, 0)
        work = plan, steps, list(self._checkpoints(plan, steps))
        for report, wrong in self.model_executor.collective_rpc("execute_model", args=work):
            self._wrong |= wrong
            outputs.append(ModelRunnerOutput(**batch, kv_connector_output=report))
        return self.model_executor.kv_output_aggregator.aggregate(outputs)

    def _checkpoints(self, plan, steps):
        """The group, page and prefix of each state that a prefill writes on its way."""
        named = getattr(plan, "mamba_prefill_checkpoints", None) or {}
        for request_id, (step, tables) in steps.items():
            for group, manager in enumerate(self.managers):
                if found := named.get(group, {}).get(request_id):
                    yield group, found[1], step.hashes[step.start + found[0]]
                elif found := getattr(manager, "_checkpoints", {}).get(request_id):
                    yield group, tables[group][found[1]], step.hashes[found[0]]

    def _without_lost_key(self, store, part):
        if self.lost_key not in (keys := _keys(store)):
            return store
        # The daemon never keeps a block of full attention without those before it.
        start = keys.index(self.lost_key)
        for place in range(start, start + 1 if part.kind.is_sparse else len(keys)):
            keys[place] = os.urandom(KEY_BYTES)
        return store._replace(keys=b"".join(keys))


def _keys(job):
    return [job.keys[at : at + KEY_BYTES] for at in range(0, len(job.keys), KEY_BYTES)]


def _mix(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)
