"""A real vLLM on a GPU, beside its own cache and its own offloader."""
