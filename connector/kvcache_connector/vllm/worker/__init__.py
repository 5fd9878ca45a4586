"""The side of the connector that runs in each vLLM worker, and copies the pages."""
