"""Compares kvcache with vLLM's own cache and its own offloader, in a real vLLM on a GPU."""
