"""The connector for vLLM. Start at `connector.py`, which has the hooks that vLLM calls."""
