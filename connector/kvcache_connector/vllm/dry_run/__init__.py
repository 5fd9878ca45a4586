"""Starts vLLM's engine without weights or a GPU, to tell whether kvcache would cache a model."""
