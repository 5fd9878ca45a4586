"""The connector's counts, in vLLM's metrics and in its log line."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "lookups": "Lookups sent to the kvcache daemon.",
    "failed_lookups": "Lookups that got no answer in time, and counted as misses.",
    "loads": "Requests that waited for a load.",
    "short_loads": "Loads that brought less than their lookup had found.",
    "loaded_tokens": "Tokens that arrived from kvcache.",
    "load_seconds": "Time from the start of each load to its request's admission.",
    "stored_tokens": "Tokens that kvcache took, or had already.",
    "short_stores": "Stores of which kvcache did not take every block.",
    "saved_seconds": "Estimated time of computing the loaded tokens, less that of loading them.",
}


@dataclass
class ConnectorStats(KVConnectorStats):
    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> "ConnectorStats":
        names = self.data.keys() | other.data.keys()
        return ConnectorStats(
            {name: self.data.get(name, 0) + other.data.get(name, 0) for name in names}
        )

    def reduce(self) -> dict[str, int | float]:
        present = (name for name in _COUNTERS if name in self.data)
        return {f"kvcache_{name}": round(self.data[name], 3) for name in present}


class PromMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {}
        for name, text in _COUNTERS.items():
            family = self._counter_cls(
                name=f"vllm:kvcache_{name}", documentation=text, labelnames=self._labelnames
            )
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = family.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, amount in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(amount)
