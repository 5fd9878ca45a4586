"""Runs one rank's loads and stores. It starts no Python thread: SGLang's own polls collect them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvcache_connector import _native
from kvcache_connector.client.jobs import KEY_BYTES, Job, Load, Store
from kvcache_connector.client.log import warn_once
from kvcache_connector.client.parts import Part, anchor_of
from kvcache_connector.client.transfers import Outcome, Route, TransferQueue
from kvcache_connector.sglang.identity.keys import PromptKeys
from kvcache_connector.sglang.pools import Group

_DRAIN_POLL_S = 0.1


class Batch:
    """The jobs of one load or store: one for each part. SGLang keeps their pages until all end."""

    def __init__(self) -> None:
        self.jobs_left = 0
        self.is_complete = True
        self.retry: Callable[[], list[Job]] | None = None
        """Gives the jobs to run instead, if the daemon takes none of the first part's blocks."""
        self.needs_retry = False

    @property
    def has_ended(self) -> bool:
        return self.jobs_left == 0


class Copies:
    def __init__(
        self,
        queue: TransferQueue,
        parts: Sequence[Part],
        groups: Sequence[Group],
        rank: int,
        forward_stream: Any,
    ) -> None:
        self._queue, self._parts, self._groups, self._rank = queue, parts, groups, rank
        self._forward_stream, self._has_failed = forward_stream, False
        self._routes = {
            index: Route(part.namespace.to_native(), shard, [group.layout], part.kind.is_sparse)
            for index, (part, group) in enumerate(zip(parts, groups, strict=True))
            if (shard := part.shards[rank]) is not None
        }
        self._batches: dict[int, Batch] = {}
        """By the `id` of each running job, which the queue keeps alive."""

    @property
    def is_daemon_gone(self) -> bool:
        """Until a job has failed this is false, so that the log names the cause once."""
        if self._has_failed:
            try:
                self._queue.wait_for_daemon(0)
            except _native.DaemonError:
                return True
        return False

    def load(self, keys: PromptKeys, end: int, slots: dict[str, torch.Tensor]) -> Batch:
        """Fills each pool's `slots` with its last blocks before block `end`."""

        def jobs() -> list[Job]:
            spans = self._spans(keys, end, slots)
            if len(spans) < len(self._parts):
                raise ValueError("SGLang has no slots for one kind of its cache")
            return [Load("", own, pages, index) for index, _, own, pages in spans]

        return self._submit(Batch(), jobs)

    def store(
        self,
        keys: PromptKeys,
        end: int,
        slots: dict[str, torch.Tensor],
        whole_prefix: Callable[[], torch.Tensor],
    ) -> Batch:
        """Stores each pool's `slots` as its last blocks before block `end`.

        SGLang offers a block only once, but the daemon may have lost it since, and takes no block
        without its parent. In that case this stores `whole_prefix`, which SGLang has locked too.
        """
        batch, first = Batch(), self._groups[0]
        is_whole = len(slots.get(first.name, ())) == end * first.slots_per_page
        if not (is_whole or first.kind.is_sparse):
            batch.retry = lambda: self._stores(keys, end, {**slots, first.name: whole_prefix()})
        return self._submit(batch, lambda: self._stores(keys, end, slots))

    def poll(self, timeout: float = 0) -> None:
        """Records the jobs that have ended. It waits up to `timeout` seconds for the first."""
        if self._batches:
            for outcome in self._queue.take_outcomes(timeout):
                self._record(outcome)

    def cut_short(self) -> None:
        """The running jobs stop waiting for lower tiers."""
        self._queue.cut_jobs_short()

    def drain(self) -> None:
        """Returns once no copy touches a page. The queue gives up any job whose daemon stalls."""
        while self._batches:
            self.poll(_DRAIN_POLL_S)

    def _spans(
        self, keys: PromptKeys, end: int, slots: dict[str, torch.Tensor]
    ) -> list[tuple[int, int, bytes, list[int]]]:
        """For each part that has slots: its index, its first block, its keys and its pages."""
        spans = []
        for index, (group, chain) in enumerate(zip(self._groups, keys.chains, strict=True)):
            if group.name in slots:
                pages = group.pages_of(slots[group.name])
                spans.append((index, end - len(pages), chain.keys(end - len(pages), end), pages))
        return spans

    def _stores(self, keys: PromptKeys, end: int, slots: dict[str, torch.Tensor]) -> list[Job]:
        jobs: list[Job] = []
        for index, start, own, pages in self._spans(keys, end, slots):
            part = self._parts[index]
            if not part.is_stored_by(self._rank):
                continue
            anchor, parent = anchor_of(self._parts, part), part.namespace.digest
            if not part.kind.is_sparse:
                parent = keys.chains[index].parent(start)
            # A sparse block cannot name a parent that another rank may not have stored yet.
            elif anchor is not None and self._parts[anchor].is_stored_by(self._rank):
                parent = keys.chains[anchor].parent(end)
            jobs.append(Store(0, parent, own, pages, index))
        return jobs

    def _submit(self, batch: Batch, make_jobs: Callable[[], list[Job]]) -> Batch:
        try:
            # Reading the slots waits for the scheduler's own stream. The copies must also wait for
            # the forward pass in flight, which may still use these pages, even if they were freed.
            if jobs := make_jobs():
                with self._on_forward_stream():
                    self._queue.submit(jobs, self._routes)
        except (ValueError, IndexError, OverflowError, RuntimeError) as error:
            warn_once(f"a copy could not start: {error}")
            batch.is_complete = False
        else:
            batch.jobs_left = len(jobs)
            self._batches |= {id(job): batch for job in jobs}
        return batch

    def _on_forward_stream(self) -> Any:
        if (stream := self._forward_stream) is None or not hasattr(stream, "cuda_stream"):
            return contextlib.nullcontext()
        return torch.cuda.stream(stream)

    def _record(self, outcome: Outcome) -> None:
        job, blocks, error = outcome
        if error is not None:
            self._has_failed = True
            warn_once(f"a {type(job).__name__.lower()} failed: {error}")
        batch = self._batches.pop(id(job))
        batch.jobs_left -= 1
        batch.is_complete &= blocks * KEY_BYTES == len(job.keys)
        batch.needs_retry |= job.part == 0 and blocks == 0 and error is None
        if batch.has_ended and batch.needs_retry and (retry := batch.retry) is not None:
            batch.retry, batch.is_complete = None, True
            self._submit(batch, retry)
