"""`python -m kvcache_connector.vllm` fails, and says why, if this vLLM would serve uncached."""

import sys

from kvcache_connector.vllm import entry

# It differs from Python's status for an uncaught error, so that `kvcache doctor` can tell.
_REFUSED_STATUS = 3

if __name__ == "__main__" and (reason := entry.refusal()) is not None:
    print(reason)
    sys.exit(_REFUSED_STATUS)
