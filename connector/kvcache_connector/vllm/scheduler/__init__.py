"""The side of the connector that runs in vLLM's scheduler, and decides what to load and store.

To follow a request, read `request.py` for its phases and `scheduler.py` for what moves it on.
"""
