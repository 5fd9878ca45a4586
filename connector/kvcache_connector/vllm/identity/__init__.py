"""Namespaces and keys: everything that decides whether two blocks hold the same KV."""
