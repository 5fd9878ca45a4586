"""Reads and reorders vLLM's queue of free pages, which is the order in which it evicts them."""

from collections.abc import Container, Sequence
from typing import Any

from kvcache_connector.vllm.compat import requirements

_NEEDED = {
    "vllm.v1.core.block_pool:BlockPool": "free_block_queue get_num_free_blocks",
    "vllm.v1.core.kv_cache_utils:KVCacheBlock": "block_hash next_free_block",
    "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue": """
        fake_free_list_head popleft_n prepend_n remove
    """,
}


def is_supported() -> bool:
    pairs = ((owner, name) for owner, names in _NEEDED.items() for name in names.split())
    return all(requirements.has(*pair) for pair in pairs)


def find_in_front(pool: Any, page_ids: Container[int], count: int) -> list[int]:
    """Those of `page_ids` that are among the next `count` pages to be evicted, in that order."""
    page, found = pool.free_block_queue.fake_free_list_head, []
    for _ in range(min(count, pool.get_num_free_blocks())):
        page = page.next_free_block
        if page.block_id in page_ids:
            found.append(page.block_id)
    return found


def move_forward(pool: Any, pages: Sequence[Any], before: Container[int], count: int) -> None:
    """Moves free `pages` to just before the first page of `before`, or behind `count` pages."""
    queue = pool.free_block_queue
    for page in pages:
        queue.remove(page)
    page, ahead = queue.fake_free_list_head, 0
    limit = min(count, pool.get_num_free_blocks())
    while ahead < limit and (page := page.next_free_block).block_id not in before:
        ahead += 1
    queue.prepend_n([*queue.popleft_n(ahead), *pages])
