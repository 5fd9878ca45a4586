"""The public Python client, and the code that any engine's connector can share.

Nothing in this folder imports an inference engine.
"""

from kvcache_connector._native import DaemonError
from kvcache_connector.client.api import Client

__all__ = ["Client", "DaemonError"]
