"""vLLM's real scheduler and the real connector, around a model that checks every KV it reads.

The "KV" of a token is a hash of all that should decide it. Before each step the model verifies the
whole prefix, so a wrong, stale or missing page fails the test that caused it.
"""

import collections
import itertools
import pickle
import time
import zlib
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from benches.daemon import connector_config
from kvcache_connector import KVCacheConnector, _native, vllm_facts

BLOCK = 32
LAYERS = ("first", "second")
PAGE_BYTES = BLOCK * len(LAYERS) * 8
"""Of one rank."""

_ids = itertools.count()


def make_config(model, socket, *, transfer=None, **engine_args):
    settings = KVTransferConfig(**{**connector_config(socket), **(transfer or {})})
    defaults = {"max_model_len": 1024, "max_num_batched_tokens": 200, "max_num_seqs": 16}
    defaults |= {"block_size": BLOCK, "enforce_eager": True, "skip_tokenizer_init": True}
    defaults |= {"dtype": "float32"}
    args = EngineArgs(model=str(model), kv_transfer_config=settings, **defaults | engine_args)
    return args.create_engine_config()


def make_request(tokens, max_tokens=1, sampling=None, **fields):
    init_none_hash(sha256)
    sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **(sampling or {}))
    hasher = get_request_block_hasher(BLOCK, sha256)
    return Request(f"r{next(_ids)}", tokens, sampling, None, block_hasher=hasher, **fields)


class LateWorker:
    """The native worker, with each job starting some steps late, as on a busy host."""

    def __init__(self, worker, steps):
        self._worker, self._steps, self._waiting = worker, steps, collections.deque()

    def __getattr__(self, name):
        return getattr(self._worker, name)

    def load(self, *job):
        self._waiting.append([self._steps, self._worker.load, job])

    def store(self, *job):
        self._waiting.append([self._steps, self._worker.store, job])

    def tick(self):
        for entry in self._waiting:
            entry[0] -= 1
        while self._waiting and self._waiting[0][0] < 0:
            _, start, job = self._waiting.popleft()
            start(*job)

    def take_outcomes(self, timeout):
        return self._worker.take_outcomes(0 if self._waiting else timeout)


class Simulation:
    def __init__(
        self,
        config,
        *,
        pages=64,
        ranks=1,
        delays=None,
        spec=None,
        run_ahead=False,
        pages_outermost=False,
    ):
        spec = spec or FullAttentionSpec(
            block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        kv_cache = KVCacheConfig(pages, [], [KVCacheGroupSpec(list(LAYERS), spec)])
        config.cache_config.num_gpu_blocks = pages
        config.scheduler_config.async_scheduling = run_ahead
        kind = AsyncScheduler if run_ahead else Scheduler
        self.scheduler = kind(config, kv_cache, StructuredOutputManager(config), BLOCK)
        self.weights = 0
        self.computed = collections.Counter()
        self._depth = 2 if run_ahead else 1
        self._in_flight = collections.deque()
        self._aggregator = KVOutputAggregator(ranks)
        self._sequences = {}
        self._natives, self._late = [], []
        self.tensors = torch.zeros(ranks, len(LAYERS), pages, BLOCK, dtype=torch.int64)
        if pages_outermost:
            self.tensors = self.tensors.transpose(1, 2).contiguous().transpose(1, 2)
        self.workers = [
            self._start_worker(config, kv_cache, rank, delays[rank] if delays else None)
            for rank in range(ranks)
        ]
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {(0, rank): w.get_handshake_metadata() for rank, w in enumerate(self.workers)}
        )

    def _start_worker(self, config, kv_cache, rank, delay):
        def native(*args, real=_native.Worker):
            self._natives.append(worker := real(*args))
            if delay is not None:
                self._late.append(worker := LateWorker(worker, delay))
            return worker

        connector = KVCacheConnector(config, KVConnectorRole.WORKER, kv_cache)
        with (
            mock.patch.object(vllm_facts, "rank", return_value=rank),
            mock.patch.object(_native, "Worker", native),
        ):
            tensors = map(self._registered, self.tensors[rank])
            connector.register_kv_caches(dict(zip(LAYERS, tensors, strict=True)))
        return connector

    def _registered(self, tensor):
        return tensor

    def _write(self, pages, slots, values):
        self.tensors[:, :, pages, slots] = values

    def attached(self):
        for worker in self._natives:
            worker.check_attached(5)
        return self

    def close(self):
        for connector in [self.scheduler.connector, *self.workers]:
            connector.shutdown()
        self._natives.clear()
        self._late.clear()

    def add(self, tokens, max_tokens=1, variant="", **fields):
        """`variant` stands for whatever in `fields` changes the KV."""
        request = make_request(tokens, max_tokens, **fields)
        seed = zlib.crc32(f"{self.weights} {variant}".encode())
        self._sequences[request.request_id] = list(itertools.accumulate(tokens, _mix, initial=seed))
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def serve(self, tokens, max_tokens=1, **fields):
        """Runs one request with an empty engine cache. Returns the prompt tokens not computed."""
        self.forget()
        request = self.add(tokens, max_tokens, **fields)
        self.drain()
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.skipped(request)

    def skipped(self, request):
        return request.num_tokens - 1 - self.computed[request.request_id]

    def forget(self):
        """Also proves that no page is still held."""
        assert self.scheduler.reset_prefix_cache()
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
            self.scheduler.update_from_output(*self._in_flight.popleft())

    def _execute(self, plan):
        for worker in self.workers:
            worker.bind_connector_metadata(pickle.loads(pickle.dumps(plan.kv_connector_metadata)))
        ids = list(plan.num_scheduled_tokens)
        counts, drafts = plan.num_scheduled_tokens, plan.scheduled_spec_decode_tokens
        sampled = [self._forward(id_, counts[id_], drafts.get(id_, [])) for id_ in ids]
        for late in self._late:
            late.tick()
        outputs = []
        for worker in self.workers:
            worker.wait_for_save()
            report = KVConnectorOutput(
                finished_recving=worker.get_transfer_results(set()).finished_recving,
                invalid_block_ids=worker.get_block_ids_with_load_errors(),
                kv_connector_worker_meta=worker.build_connector_worker_meta(),
            )
            index = {id_: position for position, id_ in enumerate(ids)}
            outputs.append(ModelRunnerOutput(ids, index, sampled, kv_connector_output=report))
        return self._aggregator.aggregate(outputs)

    def _forward(self, request_id, count, drafts):
        request = self.scheduler.requests[request_id]
        stop, hashes = request.num_computed_tokens, self._sequences[request_id]
        start, known = stop - count, stop - len(drafts)
        # A draft leaves its KV in the page whether or not it is accepted.
        states = hashes[1:known] + list(itertools.accumulate(drafts, _mix, initial=hashes[known]))
        ranks, layers = self.tensors.shape[:2]
        expected = torch.tensor(states) + torch.arange(ranks * layers).view(ranks, layers, 1)
        positions = torch.arange(stop)
        table = torch.tensor(self.scheduler.kv_cache_manager.get_block_ids(request_id)[0])
        pages, slots = table[positions // BLOCK], positions % BLOCK
        found = self.tensors[:, :, pages[:start], slots[:start]]
        assert torch.equal(found, expected[..., :start]), "the model read wrong KV"
        self._write(pages[start:], slots[start:], expected[..., start:])
        self.computed[request_id] += count
        if request.is_prefill_chunk:
            return []
        del hashes[known + 1 :]
        sampled = []
        for draft in [*drafts, None]:
            sampled.append(_next_token(hashes[-1]))
            hashes.append(_mix(hashes[-1], sampled[-1]))
            if sampled[-1] != draft:
                break
        return sampled

    def draft(self, request, good, bad):
        """Proposes `good` tokens that the model will accept, then `bad` that it will not."""
        state, tokens = self._sequences[request.request_id][-1], []
        for _ in range(good):
            tokens.append(_next_token(state))
            state = _mix(state, tokens[-1])
        request.spec_token_ids = tokens + [_next_token(state) + 1] * bad


def _next_token(state):
    return state % 1000


def _mix(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)
