"""`make demo`, with a real model: two engine starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import psutil


def test_the_demo_reloads_twice_and_leaves_no_process():
    marker = f"demo-{os.getpid()}"
    result = subprocess.run(
        [sys.executable, "-m", "benches.demo"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "KVCACHE_TEST_MARKER": marker},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert result.returncode == 0, result.stderr
    for situation in ("pushed out of vLLM", "after a restart"):
        assert re.search(rf"{situation} +[\d,]+ ms +[\d,]{{3,}} +[\d,]{{10,}} ", result.stdout)
    saved = r"from computing [1-9][\d,]+ of its .*\n.* took [\d.]+ s instead of [\d.]+ s.*\n$"
    assert re.search(saved, result.stdout)
    left = [
        process
        for process in psutil.process_iter(["environ"], ad_value={})
        if (process.info["environ"] or {}).get("KVCACHE_TEST_MARKER") == marker
    ]
    assert left == []
