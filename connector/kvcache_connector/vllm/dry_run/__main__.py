"""`python -m kvcache_connector.vllm.dry_run MODEL FLAGS...` prints a verdict as JSON.

The arguments are those of `vllm serve`, with the connector in `--kv-transfer-config`.
"""

import json
import os
import sys

from kvcache_connector.vllm.dry_run import no_gpu


def main() -> None:
    # vLLM and its libraries log to standard output, where only the verdict belongs.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        no_gpu.hide_gpus()
        from kvcache_connector.vllm.dry_run import verdict

        print(json.dumps(verdict.of(sys.argv[1:])._asdict()), file=output)


if __name__ == "__main__":
    main()
