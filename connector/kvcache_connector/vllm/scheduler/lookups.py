"""Sends each request's lookup to the engine's daemon, or to the daemons of all its hosts."""

import hashlib
from collections.abc import Mapping

from kvcache_connector import _native
from kvcache_connector.client.lookups import DaemonLookups, Hit, Query, Retention
from kvcache_connector.client.settings import FIRST_ATTACH_TIMEOUT_S
from kvcache_connector.vllm.messages import RelayedQuery
from kvcache_connector.vllm.scheduler.other_hosts import Hosts, JointLookup
from kvcache_connector.vllm.scheduler.request import Lookup, RequestState
from kvcache_connector.vllm.scheduler.startup import EngineParts
from kvcache_connector.vllm.scheduler.stats import Stats


class LookupClient:
    def __init__(
        self, client: _native.Client, engine: EngineParts, timeout_ms: int, stats: Stats
    ) -> None:
        parts, own_host = engine.parts, engine.own_host
        self._stats = stats
        self._is_one_chain = len(parts) == 1 and not parts[0].kind.is_sparse
        self._daemon: DaemonLookups | None = None
        if own_parts := [part for part in parts if part.host == own_host]:
            self._daemon = DaemonLookups(client, own_parts, timeout_ms)
            self._daemon.wait_for_daemon(FIRST_ATTACH_TIMEOUT_S)
        self._hosts = Hosts(parts, own_host, self._daemon)
        self._only_daemon = None if engine.spans_hosts else self._daemon

    @property
    def is_reachable(self) -> bool:
        return (self._daemon is None or self._daemon.is_reachable) and self._hosts.all_answer

    def is_stalled(self) -> bool:
        return self._daemon is not None and self._daemon.is_stalled()

    def send(self, state: RequestState, resumes: bool, engine_blocks: int | None) -> Lookup:
        """`resumes` marks a poll for more of the same prompt, which is not counted as a lookup."""
        is_repeat, (may_store, role, *_) = state.looked_up_at > 0, state.options
        self._stats.add(lookups=not resumes)
        rate = self._stats.prefill_rate.tokens_per_second
        query = Query(
            state.keys.chains,
            # vLLM computes the last token, so a window or a state must end before it.
            state.request.num_tokens - (not self._is_one_chain),
            is_repeat,
            # A decode engine should never compute a prompt, however slow the remote tier is.
            prefill_tokens_per_second=0 if role == "decode" else rate,
            publish=role == "prefill" and may_store and not is_repeat,
            resumes=resumes,
            engine_blocks=engine_blocks,
        )
        if self._only_daemon is not None:
            return self._only_daemon.send(query)
        joined = [chain.keys(0, len(chain)) for chain in state.keys.chains]
        return JointLookup(self._hosts, query._replace(keys=joined))

    def retain(self, state: RequestState, seconds: float) -> None:
        """Requests that have the same salt, or none, count as one owner's."""
        salt = (state.request.cache_salt or "").encode(errors="surrogatepass")
        owner = int.from_bytes(hashlib.sha256(salt).digest()[:8], "little")
        for host, (first, *_) in self._hosts.indexes.items():
            chain = state.keys.chains[first]
            self._hosts.retain(host, Retention(chain.keys(0, len(chain)), seconds, owner))

    def has_relayed(self) -> bool:
        return self._hosts.has_planned()

    def take_relayed(self) -> list[RelayedQuery]:
        """The queries that the next step must carry to other hosts."""
        return self._hosts.take_planned()

    def awaits_other_hosts(self) -> bool:
        return self._hosts.any_in_flight()

    def note_relayed_answers(self, answers: Mapping[int, Hit | None]) -> None:
        self._hosts.apply(answers)
