"""What differs between releases of vLLM, and what its connector interface leaves out."""
