"""All that the benchmark asks of a vLLM server besides completions."""

import json
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benches.blowup.records import Tokens
from benches.common.errors import BenchError

_TIMEOUT_S = 120
_RESET_TIMEOUT_S = 60
_BY_SOURCE = "vllm:prompt_tokens_by_source_total"
_BY_TIER = "vllm:prompt_tokens_cached_by_source_total"
# The timed client ignores proxy settings, and both must reach the same server.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        try:
            self.model: str = json.loads(self._call("/v1/models"))["data"][0]["id"]
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{self.url} does not list a model as vLLM does") from error

    def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return list(json.loads(self._call("/tokenize", body))["tokens"])

    def detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.model, "tokens": tokens}
        return str(json.loads(self._call("/detokenize", body))["prompt"])

    def empty_hbm(self) -> None:
        """Empties vLLM's own prefix cache, and leaves the connector's."""
        deadline = time.monotonic() + _RESET_TIMEOUT_S
        hint = "; start vLLM with VLLM_SERVER_DEV_MODE=1"
        # vLLM declines while a store holds pages. Older versions answer with no body.
        while not json.loads(self._call("/reset_prefix_cache", {}, hint) or "{}").get("success", 1):
            if time.monotonic() > deadline:
                raise BenchError(f"{self.url} did not reset its cache in {_RESET_TIMEOUT_S} s")
            time.sleep(0.05)

    def pool_tokens(self) -> int:
        for _, labels, _ in self._samples("vllm:cache_config_info"):
            return int(labels["num_gpu_blocks"]) * int(labels["block_size"])
        raise BenchError(f"{self.url}/metrics does not give the size of vLLM's cache")

    def token_counts(self) -> Tokens | None:
        """Totals since the engine started, or None if it does not count them."""
        totals: dict[str, Counter[str]] = {_BY_SOURCE: Counter(), _BY_TIER: Counter()}
        for name, labels, value in self._samples(*totals):
            totals[name][labels["source"]] += int(value)
        sources, tiers = totals[_BY_SOURCE], totals[_BY_TIER]
        if not sources:
            return None
        del tiers["device"]
        loaded = dict(tiers) or {"external_unspecified": sources["external_kv_transfer"]}
        return Tokens(sources["local_compute"], sources["local_cache_hit"], loaded)

    def _samples(self, *names: str) -> Iterator[tuple[str, dict[str, str], float]]:
        lines = [line for line in self._call("/metrics").splitlines() if line.startswith(names)]
        for family in text_string_to_metric_families("\n".join(lines)):
            yield from ((sample.name, sample.labels, sample.value) for sample in family.samples)

    def _call(self, path: str, body: dict[str, Any] | None = None, hint: str = "") -> str:
        data = None if body is None else json.dumps(body).encode()
        try:
            request = urllib.request.Request(self.url + path, data)
            request.add_header("Content-Type", "application/json")
            with _direct.open(request, timeout=_TIMEOUT_S) as response:
                return str(response.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            raise BenchError(f"{self.url}{path} gave status {error.code}{hint}") from error
        except (OSError, ValueError, HTTPException) as error:
            raise BenchError(f"cannot reach {self.url}{path}: {error}") from error
