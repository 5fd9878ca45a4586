"""What a router learns from vLLM's KV events, as they go over the wire."""

from collections import defaultdict

import msgspec

# vLLM 0.19 sends each event as a list.
_FIELDS = {
    "BlockStored": "block_hashes parent_block_hash token_ids block_size lora_id medium lora_name "
    "extra_keys",
    "BlockRemoved": "block_hashes medium",
    "AllBlocksCleared": "",
}


class Router:
    def __init__(self):
        self.blocks = defaultdict(dict)
        """By medium and hash: all tokens up to the block's end."""
        self.described = defaultdict(dict)
        """The same keys, with everything that was ever announced about each block."""
        self.clears = self.orphans = 0
        self._prefixes = {None: ()}

    def apply(self, payload):
        for event in msgspec.msgpack.decode(payload)[1]:
            if isinstance(event, list):
                names = ["type", *_FIELDS[event[0]].split()]
                event = dict(zip(names, event, strict=False))
            if event["type"] == "BlockStored":
                self._store(event)
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    known = self.blocks[event["medium"]].pop(block, None)
                    assert known or event["medium"] == "GPU"
            else:
                self.blocks.clear()
                self.clears += 1

    def tokens(self, prompt, medium):
        """How many leading tokens the medium has."""
        held = sorted(
            len(own) for own in self.blocks[medium].values() if own == tuple(prompt[: len(own)])
        )
        whole = [length for turn, length in enumerate(held, 1) if length == turn * held[0]]
        return whole[-1] if whole and held[0] == self._block_size else 0

    def _store(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        self._block_size = size
        group = event.get("group_idx"), event.get("kv_cache_spec_kind")
        is_known = parent is None or any(parent in held for held in self.blocks.values())
        self.orphans += not is_known
        for turn, block in enumerate(event["block_hashes"]):
            own = tuple(event["token_ids"][turn * size : (turn + 1) * size])
            prefix = self._prefixes[block] = self._prefixes[parent] + own
            self.blocks[event["medium"]][block] = prefix
            self.described[event["medium"]][block] = parent, own, event["extra_keys"][turn], group
            parent = block
