"""Makes the scheduler's lookups in the daemon of a host on which the scheduler does not run."""

from collections.abc import Sequence

from kvcache_connector.client.lookups import DaemonLookup, DaemonLookups, Hit, NoAnswer, Retention
from kvcache_connector.client.parts import Part
from kvcache_connector.client.settings import FIRST_ATTACH_TIMEOUT_S
from kvcache_connector.vllm.messages import RelayedQuery
from kvcache_connector.vllm.settings import Settings


class LookupRelay:
    def __init__(self, settings: Settings, engine_name: str, rank: int, pages: int) -> None:
        self._settings, self._engine_name, self._rank = settings, engine_name, rank
        self._pages = pages
        self._summary: dict[str, str] = {}
        self._daemon: DaemonLookups | None = None
        self._in_flight: dict[int, DaemonLookup] = {}

    def prepare(self, parts: Sequence[Part], summary: dict[str, str]) -> None:
        """Attaches ahead of the first lookup, if this rank is the first on a host of `parts`."""
        self._summary = summary
        if any(part.host == self._rank for part in parts):
            self._connect(parts).wait_for_daemon(FIRST_ATTACH_TIMEOUT_S)

    def send(self, queries: Sequence[RelayedQuery], parts: Sequence[Part]) -> None:
        for number, host, query in queries:
            if host != self._rank:
                continue
            if isinstance(query, Retention):
                self._connect(parts).retain(query)
            else:
                self._in_flight[number] = self._connect(parts).send(query)

    def take_answers(self) -> dict[int, Hit | None]:
        """The lookups that have ended, by their ids. None marks one that failed or timed out."""
        answers = {}
        for number, lookup in list(self._in_flight.items()):
            answer = lookup.poll()
            if answer is not NoAnswer.PENDING or lookup.is_overdue():
                answers[number] = answer if isinstance(answer, Hit) else lookup.so_far()
                del self._in_flight[number]
        return answers

    def _connect(self, parts: Sequence[Part]) -> DaemonLookups:
        if self._daemon is None:
            own = [part for part in parts if part.host == self._rank]
            client = own[0].new_client(
                self._settings.socket, self._engine_name, self._pages, self._summary
            )
            self._daemon = DaemonLookups(client, own, self._settings.lookup_timeout_ms)
        return self._daemon
