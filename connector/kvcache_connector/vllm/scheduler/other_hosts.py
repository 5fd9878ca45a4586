"""Looks a prompt up on every host of an engine that spans several, and finds what all can serve.

Only a host's own processes can reach its daemon. So a query travels with a step to the host's first
rank, and the answer comes back with that step's output or a later one. That rank also keeps the
deadline, so it always answers.
"""

import itertools
from collections.abc import Mapping, Sequence

from kvcache_connector.client.log import logger
from kvcache_connector.client.lookups import (
    DaemonLookup,
    DaemonLookups,
    Explanation,
    Hit,
    NoAnswer,
    Query,
    Retention,
)
from kvcache_connector.client.parts import Part, hit_unit, on_host
from kvcache_connector.vllm.messages import RelayedQuery

# Hosts that still disagree on a window after this many rounds have probably lost much of it.
_ROUNDS_MAX = 4


class RelayedLookup:
    def __init__(self, host: int) -> None:
        self.host = host
        self.answer: Hit | NoAnswer = NoAnswer.PENDING

    def poll(self) -> Hit | NoAnswer:
        return self.answer

    def is_overdue(self) -> bool:
        return False


class Hosts:
    def __init__(
        self, parts: Sequence[Part], own_host: int | None, own_daemon: DaemonLookups | None
    ) -> None:
        self.parts = parts
        self.indexes = {part.host: on_host(parts, part.host) for part in parts}
        """The indexes of each host's parts."""
        self.hit_unit = hit_unit(part.kind for part in parts)
        self._own_host, self._own_daemon = own_host, own_daemon
        self._ids = itertools.count()
        self._planned: list[RelayedQuery] = []
        self._in_flight: dict[int, RelayedLookup] = {}
        self._silent: set[int] = set()
        """The hosts whose last lookup failed."""

    @property
    def all_answer(self) -> bool:
        return not self._silent

    def send(self, host: int, query: Query) -> DaemonLookup | RelayedLookup:
        """`query` has the keys of every host's parts."""
        query = query._replace(keys=[query.keys[index] for index in self.indexes[host]])
        if host == self._own_host and self._own_daemon is not None:
            return self._own_daemon.send(query)
        self._planned.append(RelayedQuery(number := next(self._ids), host, query))
        self._in_flight[number] = RelayedLookup(host)
        return self._in_flight[number]

    def retain(self, host: int, hint: Retention) -> None:
        if host == self._own_host and self._own_daemon is not None:
            self._own_daemon.retain(hint)
        else:
            self._planned.append(RelayedQuery(next(self._ids), host, hint))

    def has_planned(self) -> bool:
        return bool(self._planned)

    def take_planned(self) -> list[RelayedQuery]:
        planned, self._planned = self._planned, []
        return planned

    def any_in_flight(self) -> bool:
        return bool(self._in_flight)

    def apply(self, answers: Mapping[int, Hit | None]) -> None:
        for number, hit in answers.items():
            lookup = self._in_flight.pop(number)
            lookup.answer = hit or NoAnswer.FAILED
            self._note_answer(lookup.host, hit is not None)

    def _note_answer(self, host: int, has_answered: bool) -> None:
        if has_answered and host in self._silent:
            logger.info("kvcache: the daemon beside rank %d answers again", host)
            self._silent.remove(host)
        elif not has_answered and host not in self._silent:
            logger.warning("kvcache: no hits until the daemon beside rank %d answers", host)
            self._silent.add(host)


class JointLookup:
    """One prompt's lookup on all hosts. Its methods are those of `DaemonLookup`."""

    def __init__(self, hosts: Hosts, query: Query) -> None:
        self._hosts, self._query = hosts, query
        self._pending = {host: hosts.send(host, query) for host in hosts.indexes}
        self._hits: dict[int, Hit] = {}
        self._rounds = 1

    def poll(self) -> Hit | NoAnswer:
        for host, lookup in list(self._pending.items()):
            if (answer := lookup.poll()) is NoAnswer.FAILED:
                return answer
            if isinstance(answer, Hit):
                if earlier := self._hits.get(host):
                    answer = answer._replace(explanation=earlier.explanation)
                self._hits[host] = answer
                del self._pending[host]
        if self._pending:
            return NoAnswer.PENDING
        tokens = self._least_hit()
        # A host has every shorter prefix of its hit, but not always the window or state there.
        unsure = [
            host
            for host, indexes in self._hosts.indexes.items()
            if self._hits[host].tokens > tokens > 0
            and any(self._hosts.parts[index].kind.is_sparse for index in indexes)
        ]
        if not unsure or self._rounds == _ROUNDS_MAX:
            tokens = 0 if unsure else tokens
            return Hit(tokens, self._stored_blocks(tokens), False, self._explanation())
        self._rounds += 1
        shorter = self._query._replace(max_tokens=tokens, is_repeat=True, publish=False)
        self._pending = {host: self._hosts.send(host, shorter) for host in unsure}
        return self.poll()

    def so_far(self) -> Hit | None:
        """Lets stores start before a window's pages are freed. It promises no hit."""
        if not self._hits:
            return None
        return Hit(0, self._stored_blocks(self._least_hit()), False, self._explanation())

    def may_exceed(self, tokens: int) -> bool:
        return not self._hits or self._least_hit() > tokens

    def is_overdue(self) -> bool:
        return any(lookup.is_overdue() for lookup in self._pending.values())

    def _explanation(self) -> Explanation:
        """The host that has the least explains why the hit ends."""
        return min(self._hits.values(), key=lambda hit: hit.tokens).explanation

    def _least_hit(self) -> int:
        unit = self._hosts.hit_unit
        return min(hit.tokens for hit in self._hits.values()) // unit * unit

    def _stored_blocks(self, tokens: int) -> list[int]:
        """All hosts store their windows and states from the same place, so that they agree."""
        blocks = [tokens // part.kind.block_tokens for part in self._hosts.parts]
        for host, hit in self._hits.items():
            for index, stored in zip(self._hosts.indexes[host], hit.stored_blocks, strict=True):
                if not self._hosts.parts[index].kind.is_sparse:
                    blocks[index] = stored
        return blocks
