"""The package's log. Its name places it under vLLM's logger, so it appears in vLLM's output.

SGLang prints every logger's lines.
"""

import functools
import logging

logger = logging.getLogger("vllm.kvcache")


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logger.warning("kvcache: %s", message, stacklevel=2)


def warn_caching_is_off(reason: object) -> None:
    if remedy := getattr(reason, "remedy", None):
        reason = f"{reason}; {remedy}"
    logger.warning("kvcache: CACHING IS OFF for this model: %s", reason, stacklevel=2)
