"""SGLang's real radix cache, pools and requests with the real linker and daemon, but no model.

In the model's place, each page gets bytes that follow from its prefix, and every byte of a hit is
checked. Ranks are threads, which meet wherever SGLang's ranks would.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt import runtime_context as context
from sglang.srt.managers import io_struct
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache import registry
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_cache.components import LinkerTransferPhase
from sglang.srt.sampling.sampling_params import SamplingParams

from kvcache_connector.sglang import startup
from tests.sglang import pools

_TIMEOUT_S = 20
_POISON = 0xEE
_request_ids = itertools.count()


class _Meeting:
    def __init__(self, ranks):
        self._barrier, self._values = threading.Barrier(ranks, timeout=_TIMEOUT_S), [None] * ranks

    def gather(self, rank, value):
        self._values[rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values


class Scheduler:
    """One rank. It makes the calls that SGLang's scheduler makes of its radix cache."""

    def __init__(self, kind, model, rank, meeting, pool_class, forward_stream, layers):
        self.kind, self.rank, self._meeting = kind, rank, meeting
        self.weights = "original"
        self.running_batch = self.last_batch = self.chunked_req = None
        self.waiting_queue = []
        config = SimpleNamespace(to_dict=lambda: {"model_type": "simulated"})
        self.model_config = SimpleNamespace(
            hf_config=config, model_path=str(model), dtype=kind.dtype, context_len=4096
        )
        runner = SimpleNamespace(forward_stream=forward_stream, model=torch.nn.ModuleList(layers))
        self.tp_worker = mock.Mock(model_runner=runner)
        self.pools = pools.build(kind, pool_class)

    def start(self):
        kind = self.kind
        params = CacheInitParams(
            disable=False,
            req_to_token_pool=self.pools.requests,
            token_to_kv_pool_allocator=self.pools.allocator,
            page_size=kind.page,
            sliding_window_size=pools.WINDOW if kind.has_window else None,
            enable_mamba_extra_buffer=kind.has_state and kind.page > 1,
        )
        params.ranks = SimpleNamespace(own=self.rank, gather=self._gather)
        flags = (kind.has_window, kind.has_state, False, False)
        worker = (self.tp_worker, self.model_config, 1, self.rank, None)
        build = registry.TreeCacheBuildContext(context.get_server_args(), params, *flags, *worker)
        self.cache = registry.create_unified_radix_cache(build)
        self.cache._all_reduce_attn_groups = self._reduce
        self.init_request_dispatcher()
        self._poison()

    def init_request_dispatcher(self):
        self._request_dispatcher = lambda request: None

    def _process_input_request(self, request):
        self._request_dispatcher(request)

    @property
    def has_copies(self):
        """While this holds, SGLang does not count as idle, and refuses to flush its cache."""
        return bool(self.cache.linker.prefetches or self.cache.linker.pending_offloads)

    def update_linker(self, is_wanted):
        return self.cache.linker_attachment.update(is_wanted)

    def _prefetch_kvcache(self, request):
        self.cache.linker.prefetch(request)

    def add(self, tokens, **fields):
        sampling = SamplingParams(max_new_tokens=1)
        request = Req(f"request-{fields.pop('number')}", "", array("q", tokens), sampling, **fields)
        self._prefetch_kvcache(request)
        self.waiting_queue.append(request)
        return request

    def step_until(self, condition):
        deadline = time.monotonic() + _TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            self.cache.check_hicache_events()

    def settle(self):
        self.step_until(lambda: not self.has_copies)

    def run(self, request):
        """Checks the request's hit, computes its other pages, and returns the hit's length."""
        cache, page = self.cache, self.kind.page
        self.step_until(lambda: cache.check_prefetch_progress(request.cache_request_handle))
        self.waiting_queue.remove(request)
        request.init_next_round_input(cache, cow_mamba=False)
        node, start = request.last_node, request.prefix_len
        key = RadixKey.from_req(request, request.origin_input_ids[:-1]).page_aligned(page)
        prefix = cache.path_device_indices(node)
        for page_bytes, expected in self._contents(key, start, self._slots_of_hit(node, prefix)):
            assert torch.equal(page_bytes, expected), "a hit has wrong bytes"
        if len(key) > start:
            lock = cache.inc_lock_ref(node).to_dec_params()
            self._compute(key, prefix)
            cache.dec_lock_ref(node, lock)
        return start

    def abort(self, request):
        self.waiting_queue.remove(request)
        self.cache._abandon_attempt(request.cache_request_handle)

    def flush(self):
        self.waiting_queue.clear()
        self.cache.reset()
        self.pools.requests.clear()
        self.pools.allocator.clear()
        self._poison()

    def write(self, page_bytes, values):
        page_bytes.copy_(values)

    def _compute(self, key, prefix):
        cache, new_pages = self.cache, ["page"] * ((len(key) - len(prefix)) // self.kind.page)
        # A load's way to take slots suits a prefill too: it evicts, and takes only the last window.
        taken = (
            own.build_external_linker_transfer(LinkerTransferPhase.LOAD, None, new_pages)
            for own in cache.components.values()
        )
        slots = {str(transfer.name): transfer.device_indices for transfer in taken}
        for page_bytes, values in self._contents(key, len(key), slots):
            self.write(page_bytes, values)
        params = InsertParams(key=key, value=torch.cat([prefix, slots["kv"]]))
        params.prev_prefix_len = params.inserted_len = len(prefix)
        params.mamba_value = slots.get("mamba")
        if (window := slots.get("swa")) is not None:
            pool = cache.components[ComponentType.SWA].window_sub_pool
            cache.kv_storage().bind_window(pool, slots["kv"][-len(window) :], window)
            params.set_evicted_seqlen(ComponentType.SWA, max(0, len(key) - self._window_slots))
        cache.insert(params)

    @property
    def _window_slots(self):
        return -(-pools.WINDOW // self.kind.page) * self.kind.page

    def _slots_of_hit(self, node, prefix):
        slots = {"kv": prefix}
        if self.kind.has_window and len(prefix):
            slots["swa"] = self.pools.allocator.translate_loc_from_full_to_swa(
                prefix[-self._window_slots :]
            )
        if self.kind.has_state and len(prefix):
            core = self.cache.tree_core
            slots["mamba"] = core.get_component_device_value(node, ComponentType.MAMBA)
        return slots

    def _contents(self, key, end, slots):
        """Each page of those slots, which end at token `end`, and the bytes that it should have."""
        page = self.kind.page
        for name, own in slots.items():
            rows = own.tolist() if name == "mamba" else (own[::page] // page).tolist()
            is_shared = name == "kv" and self.kind.attention != "heads"
            facts = (name, is_shared or self.rank, self.weights, key.extra_key, key.cache_salt)
            for back, row in enumerate(reversed(rows)):
                seed = repr(facts).encode() + key.token_ids[: end - back * page].tobytes()
                for index, tensor in enumerate(self.pools.pages[name]):
                    values = hashlib.shake_128(seed + bytes([index])).digest(tensor.shape[1])
                    yield tensor[row], torch.frombuffer(bytearray(values), dtype=torch.uint8)

    def _poison(self):
        for tensor in itertools.chain(*self.pools.pages.values()):
            tensor.fill_(_POISON)

    def _gather(self, value):
        return self._meeting.gather(self.rank, value)

    def _reduce(self, tensor, operation):
        assert operation == torch.distributed.ReduceOp.MIN
        tensor.copy_(torch.stack(self._gather(tensor.clone())).amin(0))


class Simulation:
    """An engine of one or more ranks. SGLang's settings must have been published."""

    def __init__(
        self, kind, model, ranks=1, pool_class=None, forward_stream=None, sockets=(), layers=()
    ):
        """`sockets` has one for each rank, if they are to be on different hosts.

        `layers` are the model's modules, which are never run.
        """
        meeting = _Meeting(ranks)
        self.ranks = [
            Scheduler(kind, model, rank, meeting, pool_class, forward_stream, layers)
            for rank in range(ranks)
        ]
        self._threads = ThreadPoolExecutor(ranks)
        self._sockets = sockets
        chunk = "sglang.srt.runtime_context.mamba_cache_chunk_size"
        with self._patches(), mock.patch(chunk, return_value=kind.page):
            self.on_each(Scheduler.start)

    @contextlib.contextmanager
    def _patches(self):
        def start(params, settings, stream):
            if self._sockets:
                settings = dataclasses.replace(settings, socket=self._sockets[params.ranks.own])
            return startup.start(params, settings, stream)

        with (
            mock.patch("kvcache_connector.sglang.startup.Ranks", lambda params: params.ranks),
            mock.patch("kvcache_connector.sglang.linker.start", start),
        ):
            yield

    def on_each(self, action):
        return list(self._threads.map(action, self.ranks))

    def add(self, tokens, **fields):
        """Returns each rank's copy of the request."""
        number = next(_request_ids)
        return self.on_each(lambda rank: rank.add(tokens, number=number, **fields))

    def run(self, request):
        (hit,) = set(self.on_each(lambda rank: rank.run(request[rank.rank])))
        return hit

    def serve(self, tokens, **fields):
        """Returns the length of the hit, once the prompt has been stored."""
        hit = self.run(self.add(tokens, **fields))
        self.on_each(Scheduler.settle)
        return hit

    def reload(self, tokens, **fields):
        self.flush()
        return self.serve(tokens, **fields)

    def abort(self, request):
        self.on_each(lambda rank: rank.abort(request[rank.rank]))

    def send(self, kind, **fields):
        """Gives each rank's scheduler a request that has the name of one of SGLang's types."""
        request = type(getattr(io_struct, kind).__name__, (SimpleNamespace,), {})(**fields)
        self.on_each(lambda rank: rank._process_input_request(request))

    def attach(self, is_wanted):
        """Attaches a new linker or detaches the present one, as SGLang's HTTP routes do."""
        with self._patches():
            return self.on_each(lambda rank: rank.update_linker(is_wanted))

    def flush(self):
        self.on_each(Scheduler.flush)

    def close(self):
        self.on_each(lambda rank: rank.cache.release_host_resources())
        self._threads.shutdown()
