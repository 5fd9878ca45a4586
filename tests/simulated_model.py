"""A model that checks every KV it reads.

The "KV" of a token is a hash of all that should decide it. Before each step the model verifies all
that its layers would read, so a wrong, stale or missing page fails the test that caused it.
"""

import collections
import functools
import itertools
import random
import zlib

import torch

from tests.simulated_caches import BLOCK, LAYERS

UNKNOWN_DRAFT = -1
"""A scheduler that runs ahead leaves the drafts to the model."""


class SimulatedModel:
    def __init__(self, caches, pages, ranks, stages, pages_outermost, split=1):
        """`split` is the number of ranks over which decode context parallelism deals tokens."""
        self._split = split
        self.weights = 0
        self.computed = collections.Counter()
        self.tensors = torch.zeros(ranks, len(LAYERS), pages, BLOCK, dtype=torch.int64)
        if pages_outermost:
            self.tensors = self.tensors.transpose(1, 2).contiguous().transpose(1, 2)
        self._caches = caches
        self._stage_of = [rank * stages // ranks for rank in range(ranks)]
        self._marks = [self._mark(group, cache) for group, cache in enumerate(caches)]
        self._sequences = {}
        self._state_places = {}
        self._own_from = {}
        """For each run and group, the first token whose KV the run has yet to write for good."""
        self._acceptance = random.Random(0)

    def _mark(self, group, cache):
        """What tells one rank's and layer's KV from another's, and which layers exist."""
        owners = self._stage_of if cache.is_mla else range(len(self._stage_of))
        layers = range(len(LAYERS))
        marks = [[[1000 * group + 10 * owner + layer] for layer in layers] for owner in owners]
        exist = [[layer < cache.layers_on(stage) for layer in layers] for stage in self._stage_of]
        return torch.tensor(marks), torch.tensor(exist)

    def _begin(self, request_id, tokens, variant):
        seed = zlib.crc32(f"{self.weights} {variant}".encode())
        self._sequences[request_id] = list(itertools.accumulate(tokens, _mix, initial=seed))

    def _write(self, pages, slots, values):
        self.tensors[:, :, pages, slots] = values

    def _forward(self, request, count, drafts, manager):
        """Returns the sampled tokens. `hashes[n]` stands for the first n tokens."""
        request_id, hashes = request.request_id, self._sequences[request.request_id]
        # A scheduler that runs ahead still counts the drafts that were just rejected.
        start = min(request.num_computed_tokens - count, len(hashes) - 2)
        known = start + count - len(drafts)
        if UNKNOWN_DRAFT in drafts:
            good = self._acceptance.randint(0, len(drafts))
            drafts = _drafts(hashes[known], good, len(drafts) - good)
        # A draft leaves its KV in the page whether or not it is accepted.
        seen = hashes[:known] + list(itertools.accumulate(drafts, _mix, initial=hashes[known]))
        sampled = [] if request.is_prefill_chunk else _sample(hashes, known, drafts)
        accepted = known + max(0, len(sampled) - 1)
        run = request_id, request.num_preemptions
        replayed = getattr(request, "replay_start", 0)
        hit = replayed and replayed + max(c.window for c in self._caches if c.is_replayed)
        for group, table in enumerate(manager.get_block_ids(request_id)):
            if self._caches[group].is_recurrent:
                recurrent = manager.coordinator.single_type_managers[group]
                self._recur(group, table, request, range(start, accepted), known, recurrent)
            elif self._caches[group].is_ring:
                self._use_ring(group, table[0], hashes, range(start, accepted))
            elif self._caches[group].is_replayed:
                first = self._own_from.setdefault((*run, group), start)
                self._attend(group, table, start, seen[1:], first)
            elif self._caches[group].lookahead > 1:
                self._attend_ahead(group, table, run, hashes, range(start, accepted))
            elif self._caches[group].lookahead:
                self._attend(group, table, start, hashes[2 : accepted + 2] + seen[accepted + 1 :])
            else:
                # A replay reads the hit's last tokens, and must not write them again.
                self._attend(group, table, max(start, hit), seen[1:])
        self.computed[request_id] += count
        return sampled

    def _attend(self, group, table, start, values, first=0):
        cache = self._caches[group]
        first = max(first, start - cache.window + 1) if cache.window else first
        first = start - start % cache.chunk if cache.chunk else first
        # A slot is written with the last of its tokens. Split over ranks, it has one on each.
        stride = cache.compression * self._split
        slots = torch.arange(first // stride, len(values) // stride)
        read, per_page = start // stride - first // stride, cache.block // cache.compression
        earlier = torch.arange(len(self._stage_of))[:, None, None] % self._split
        expected = torch.tensor(values)[(slots + 1) * stride - 1 - earlier] + self._marks[group][0]
        pages, slots = torch.tensor(table)[slots // per_page], slots % per_page
        self._check(group, self.tensors[:, :, pages[:read], slots[:read]], expected[..., :read])
        self._write(pages[read:], slots[read:], expected[..., read:])

    def _attend_ahead(self, group, table, run, hashes, step):
        """Where a later token is unknown the KV is a guess, which a later step corrects."""
        final = hashes[1 + self._caches[group].lookahead :][: step.stop]
        start = self._own_from.get((*run, group), step.start)
        self._attend(group, table, start, final + [0] * (step.stop - len(final)))
        self._own_from[(*run, group)] = max(start, len(final))

    def _use_ring(self, group, page, hashes, step):
        """Only a step that starts within a state reads the ring."""
        if step.start % max(cache.compression for cache in self._caches):
            self._check(
                group, self.tensors[:, :, page, :1], hashes[step.start] + self._marks[group][0]
            )
        self.tensors[:, :, page, :1] = hashes[step.stop] + self._marks[group][0]

    def _recur(self, group, table, request, step, known, manager):
        """The running state is in the page of the step's last token, and moves on with it."""
        size = self._caches[group].block
        run = request.request_id, request.num_preemptions, group
        state = functools.partial(self._state, request.request_id, group)
        if step.start > 0:
            place = self._state_places.get(run, (step.start - 1) // size)
            self._check(group, self.tensors[:, :, table[place]], state(step.start))
        place = self._state_places[run] = (request.num_computed_tokens - 1) // size
        self.tensors[:, :, table[place]] = state(step.stop)
        # Accepted drafts that pass the end of a block leave the state there behind.
        if (passed := step.stop // size * size) >= known and passed // size - 1 != place:
            self.tensors[:, :, table[passed // size - 1]] = state(passed)
        if checkpoint := getattr(manager, "_checkpoints", {}).get(request.request_id):
            self.tensors[:, :, table[checkpoint[1]]] = state(checkpoint[0])

    def _state(self, request_id, group, tokens):
        seen = self._sequences[request_id][tokens]
        return seen + self._marks[group][0] + 10_000 * torch.arange(BLOCK)

    def _check(self, group, found, expected):
        exist = self._marks[group][1]
        assert torch.equal(found[exist], expected[exist]), "the model read wrong KV"

    def draft(self, request, good, bad):
        """Proposes `good` tokens that the model will accept, then `bad` that it will not."""
        request.spec_token_ids = _drafts(self._sequences[request.request_id][-1], good, bad)


def _sample(hashes, known, drafts):
    del hashes[known + 1 :]
    sampled = []
    for draft in [*drafts, None]:
        sampled.append(_next_token(hashes[-1]))
        hashes.append(_mix(hashes[-1], sampled[-1]))
        if sampled[-1] != draft:
            break
    return sampled


def _drafts(state, good, bad):
    tokens = []
    for _ in range(good):
        tokens.append(_next_token(state))
        state = _mix(state, tokens[-1])
    return tokens + [_next_token(state) + 1] * bad


def _next_token(state):
    return state % 1000


def _mix(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)
