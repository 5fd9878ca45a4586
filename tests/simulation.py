"""vLLM's real scheduler and the real connector, around a model that checks every KV it reads.

It runs on each supported release of vLLM, and calls the workers' hooks as that release would.
"""

import collections
import inspect
import itertools
import math
import os
import pickle
import time
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from harness.daemon import connector_config
from kvcache_connector import KVCacheConnector, _native
from kvcache_connector.client.jobs import KEY_BYTES
from kvcache_connector.client.lookups import NoAnswer
from kvcache_connector.vllm import engine_config
from kvcache_connector.vllm.compat import versions
from kvcache_connector.vllm.identity import facts
from tests.simulated_caches import BLOCK, LAYER_BYTES, LAYERS, Cache, describe, layer_name
from tests.simulated_model import UNKNOWN_DRAFT, SimulatedModel
from tests.simulated_workers import Executor
from tests.support import eventually

PAGE_BYTES = LAYER_BYTES * len(LAYERS)
"""The size of one rank's page."""
LOADING = RequestStatus.WAITING_FOR_REMOTE_KVS
OLDEST = versions.OLD_INTERFACE

both_schedulers = pytest.mark.parametrize("run_ahead", [False, True], ids=["sync", "async"])
refused_on_oldest = pytest.mark.skipif(OLDEST, reason="the connector refuses this on vLLM 0.19")

_ids = itertools.count()
init_none_hash(sha256)


def make_config(model, socket, *, transfer=None, **engine_args):
    # The long timeout keeps a busy host from turning a hit into a miss.
    patient = connector_config(socket, lookup_timeout_ms=1500)
    settings = KVTransferConfig(**patient | (transfer or {}))
    defaults = {"max_model_len": 1024, "max_num_batched_tokens": 200, "max_num_seqs": 16}
    defaults |= {"block_size": BLOCK, "enforce_eager": True, "skip_tokenizer_init": True}
    defaults |= {"dtype": "float32"}
    args = EngineArgs(model=str(model), kv_transfer_config=settings, **defaults | engine_args)
    if not hasattr(VllmConfig, "_validate_model_runner"):
        return args.create_engine_config()
    # Its CPU platform insists on a compiler and a model runner, which a scheduler never uses.
    with (
        mock.patch.object(current_platform.__class__, "get_cpu_architecture"),
        mock.patch.object(VllmConfig, "_validate_model_runner"),
    ):
        return args.create_engine_config()


def make_request(tokens, max_tokens=1, sampling=None, hasher=None, **fields):
    sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **(sampling or {}))
    hasher = hasher or get_request_block_hasher(BLOCK, sha256)
    return Request(f"r{next(_ids)}", tokens, sampling, None, block_hasher=hasher, **fields)


class LateWorker:
    """The native worker, with each job starting some steps late, as on a busy host."""

    def __init__(self, worker, steps):
        self._worker, self.steps, self._waiting = worker, steps, collections.deque()
        self.is_awaited = False
        """Whether the engine takes no step until the jobs have ended."""
        self.faults = {}
        """For "load" or "store": how many jobs to leave alone, and the next one's bad blocks."""

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def submit(self, jobs, after):
        spoiled = [
            job._replace(keys=self._spoiled("store" if job.parent else "load", job.keys))
            for job in jobs
        ]
        self._waiting.append([self.steps, spoiled, after])

    def _spoiled(self, direction, keys):
        if direction not in self.faults:
            return keys
        jobs, spoiled = self.faults.pop(direction)
        if jobs > 0:
            self.faults[direction] = jobs - 1, spoiled
            return keys
        blocks = [keys[at : at + KEY_BYTES] for at in range(0, len(keys), KEY_BYTES)]
        for place in range(len(blocks))[spoiled]:
            blocks[place] = os.urandom(KEY_BYTES)
        return b"".join(blocks)

    def tick(self, at_once):
        for entry in self._waiting:
            entry[0] -= 1
        while self._waiting and (at_once or self._waiting[0][0] < 0):
            self._worker.submit(*self._waiting.popleft()[1:])

    def take_outcomes(self, timeout):
        if self.is_awaited:
            self.tick(at_once=True)
        return self._worker.take_outcomes(0 if self._waiting else timeout)


class Simulation(SimulatedModel):
    def __init__(
        self,
        config,
        *,
        pages=64,
        ranks=1,
        stages=1,
        delays=None,
        spec=None,
        caches=None,
        run_ahead=False,
        pages_outermost=False,
        match_unit=None,
        adjust=None,
        extra_tensors=None,
        sockets=None,
        split=1,
    ):
        """`ranks` counts those of all pipeline `stages`. `adjust` may change the config.

        `sockets` gives each rank's daemon. `split` is the size of decode context parallelism.
        """
        if adjust is not None:
            adjust(config)
        caches = caches or [Cache(spec=spec)]
        super().__init__(caches, pages, ranks, stages, pages_outermost, split)
        config.parallel_config.decode_context_parallel_size = split
        config.parallel_config.tensor_parallel_size = ranks // stages
        config.parallel_config.pipeline_parallel_size = stages
        config.scheduler_config.async_scheduling = run_ahead
        self.scheduler = self._start_scheduler(config, pages, run_ahead, match_unit)
        self.speculates = False
        """Whether drafts are proposed unasked. A scheduler that runs ahead always expects some."""
        self.outputs = collections.defaultdict(list)
        self._draft_tokens = engine_config.draft_tokens(config)
        self._depth = max(stages, 2 if run_ahead else 1)
        self._in_flight = collections.deque()
        self._aggregator = KVOutputAggregator(ranks)
        self._natives, self._late = [], []
        self._extra_tensors, self._sockets = extra_tensors or {}, sockets
        self.workers = [
            self._start_worker(config, pages, rank, delays[rank] if delays else None)
            for rank in range(ranks)
        ]
        self.model_executor = Executor(self.workers, self._note_call)
        if OLDEST:
            self.scheduler.connector.set_xfer_handshake_metadata({})
        else:
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({})

    def _start_scheduler(self, config, pages, run_ahead, match_unit):
        sizes = [cache.block for cache in self._caches if not (cache.is_ring or cache.is_replayed)]
        config.cache_config.num_gpu_blocks, config.cache_config.block_size = pages, min(sizes)
        sizes = [size * self._split for size in sizes]
        match_unit = match_unit or math.gcd(*sizes)
        ahead = [getattr(config, "num_hash_lookahead_tokens", 0)]
        ahead = ahead if any(ahead) else []
        self._hasher = get_request_block_hasher(match_unit, sha256, *ahead)
        kv_cache = describe(self._caches, pages, config)
        blocks = [math.lcm(*sizes)] if OLDEST else [math.lcm(*sizes), match_unit]
        kind = AsyncScheduler if run_ahead else Scheduler
        return kind(config, kv_cache, StructuredOutputManager(config), *blocks)

    def _start_worker(self, config, pages, rank, delay):
        def native(*args, real=_native.Worker):
            self._natives.append(worker := real(*args))
            if delay is not None:
                self._late.append(worker := LateWorker(worker, delay))
            return worker

        stage = self._stage_of[rank]
        kv_cache = describe(self._caches, pages, config, stage)
        is_shared = config.kv_transfer_config.kv_connector == "MultiConnector"
        kind = MultiConnector if is_shared else KVCacheConnector
        own_socket = {"socket": str(self._sockets[rank])} if self._sockets else {}
        with mock.patch.dict(config.kv_transfer_config.kv_connector_extra_config, own_socket):
            connector = kind(config, KVConnectorRole.WORKER, kv_cache)
        tensors = {
            layer_name(group, layer): self._registered(self.tensors[rank, layer])
            for group, cache in enumerate(self._caches)
            for layer in range(cache.layers_on(stage))
        }
        with (
            mock.patch.object(engine_config, "rank", return_value=rank),
            mock.patch.object(facts, "get_current_attn_backends", return_value=[]),
            mock.patch.object(_native, "Worker", native),
        ):
            connector.register_kv_caches(tensors | self._extra_tensors)
        return connector

    def _registered(self, tensor):
        return tensor

    def _note_call(self, name):
        for late in self._late:
            late.is_awaited = name == "finish_copies"

    # These three are those of vLLM's engine core, which the connector takes this class for.

    def collective_rpc(self, method):
        return self.model_executor.collective_rpc(method)

    def is_sleeping(self):
        return self.scheduler.pause_state != PauseState.UNPAUSED

    def resume_scheduler(self):
        self.scheduler.set_pause_state(PauseState.UNPAUSED)

    def pause(self):
        """As `/pause?mode=keep` does, up to its reset."""
        self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        self.drain()

    def attached(self):
        for worker in self._natives:
            worker.check_attached(5)
        return self

    def close(self):
        for connector in [self.scheduler.connector, *self.workers]:
            connector.shutdown()
        self._natives.clear()
        self._late.clear()

    def add(self, tokens, max_tokens=1, variant="", params=None, **fields):
        """`variant` stands for whatever in `fields` changes the KV."""
        request = make_request(tokens, max_tokens, hasher=self._hasher, **fields)
        request.kv_transfer_params = params or request.kv_transfer_params
        self._begin(request.request_id, tokens, variant)
        self.scheduler.add_request(request)
        return request

    def announce(self, tokens, max_tokens=1, **fields):
        """Adds a request and waits for its lookup, so that no later request can overtake it."""
        connector = self._own_connector()
        connector.on_new_request(
            request := self.add(tokens, max_tokens, **fields)
        )  # 0.19 would not.
        if lookup := connector._scheduler._requests[request.request_id].lookup:
            eventually(lambda: lookup.poll() is not NoAnswer.PENDING)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def serve(self, tokens, max_tokens=1, **fields):
        """Runs one request with an empty engine cache. Returns the prompt tokens not computed."""
        return self.skipped(self.complete(tokens, max_tokens, **fields))

    def complete(self, tokens, max_tokens=1, **fields):
        """Like `serve`, but returns the request."""
        self.forget()
        self._report_reset()
        request = self.add(tokens, max_tokens, **fields)
        self.drain()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return request

    def delay_copies(self, steps, rank=0):
        """The rank needs a delay to begin with."""
        self._late[rank].steps = steps

    def fail_load(self, block, rank=0, job=0):
        """The daemon will lack a coming job's blocks from this one on. The rank needs a delay."""
        self._late[rank].faults["load"] = job, slice(block, None)

    def lose_store(self, start, stop=None, rank=0, job=0):
        """These blocks of a coming job will go under other keys. The rank needs a delay."""
        self._late[rank].faults["store"] = job, slice(start, stop)

    def cached_tokens(self, request):
        """The request's cached tokens, as vLLM reports them to its caller."""
        first = self.outputs[request.request_id][0]
        return (first if OLDEST else first.prefill_stats).num_cached_tokens

    def skipped(self, request):
        return request.num_tokens - 1 - self.computed[request.request_id]

    def forget(self):
        """Also proves that no page is still held."""
        pool = self.scheduler.kv_cache_manager.block_pool
        assert pool.get_num_free_blocks() == len(pool.blocks) - 1
        assert self.scheduler.reset_prefix_cache()
        self.wipe()

    def wipe(self):
        self.tensors.zero_()

    def step_until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        self.step_until(lambda: not self.scheduler.has_requests() and not self._in_flight)

    def step(self):
        busy = self.scheduler.has_requests()
        if busy:
            plan = self.scheduler.schedule()
            self._in_flight.append((plan, self._execute(plan)))
        if self._in_flight and (not busy or len(self._in_flight) >= self._depth):
            self._complete(*self._in_flight.popleft())
            for request in self.scheduler.running if self.speculates else ():
                if not request.is_prefill_chunk:
                    request.spec_token_ids = [UNKNOWN_DRAFT] * self._draft_tokens

    def _own_connector(self):
        connectors = getattr(self.scheduler.connector, "_connectors", [self.scheduler.connector])
        (connector,) = [own for own in connectors if hasattr(own, "worker_side")] or [None]
        return connector

    def _report_reset(self):
        """Until the daemon hears of a reset, a full pool first evicts what the engine had."""
        scheduler = getattr(self._own_connector(), "_scheduler", None)
        write_back = scheduler and scheduler._write_back
        deadline = time.monotonic() + 1  # A frozen daemon never answers.
        while write_back and (write_back._must_reset or write_back._call):
            if time.monotonic() > deadline:
                return
            write_back._exchange()
            time.sleep(0.001)

    def _complete(self, plan, output):
        for batch in self.scheduler.update_from_output(plan, output).values():
            for reply in batch.outputs:
                self.outputs[reply.request_id].append(reply)

    def _execute(self, plan):
        if plan.new_block_ids_to_zero:
            self.tensors[:, :, plan.new_block_ids_to_zero] = 0
        for copy in getattr(plan, "kv_cache_block_copies", None) or ():
            self.tensors[:, :, copy.dst_block_id] = self.tensors[:, :, copy.src_block_id]
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(plan.kv_connector_metadata)))
        counts, drafts = plan.num_scheduled_tokens, plan.scheduled_spec_decode_tokens
        requests, pages = self.scheduler.requests, self.scheduler.kv_cache_manager
        ids = list(counts)
        sampled = [self._forward(requests[i], counts[i], drafts.get(i, []), pages) for i in ids]
        for group, exports in (getattr(plan, "mamba_prefill_checkpoints", None) or {}).items():
            for id_, (offset, page) in exports.items():
                tokens = requests[id_].num_computed_tokens - counts[id_] + offset
                self.tensors[:, :, page] = self._state(id_, group, tokens)
        # vLLM 0.19 would not step again for a job that has not even started.
        metadata = getattr(plan.kv_connector_metadata, "metadata", [plan.kv_connector_metadata])
        for late in self._late:
            late.is_awaited = False
            late.tick(at_once=any(getattr(own, "is_last", False) for own in metadata))
        batch = {"req_ids": ids, "sampled_token_ids": sampled}
        if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters:
            batch["req_id_to_index"] = {id_: position for position, id_ in enumerate(ids)}
        reports = [self._report(worker, bool(ids)) for worker in self.workers]
        outputs = [ModelRunnerOutput(**batch, kv_connector_output=r) for r in reports]
        return self._aggregator.aggregate(outputs)

    def _report(self, worker, has_run):
        if has_run or not OLDEST:
            worker.wait_for_save()
        if OLDEST:
            report = KVConnectorOutput(finished_recving=worker.get_finished(set())[1])
        else:
            results = worker.get_transfer_results(set())
            report = KVConnectorOutput(finished_recving=results.finished_recving)
            report.failed_recving = results.failed_recving
        report.invalid_block_ids = worker.get_block_ids_with_load_errors()
        report.kv_connector_worker_meta = worker.build_connector_worker_meta()
        return report
