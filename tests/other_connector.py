"""A connector to run beside ours. It promises a prefiller's blocks, and never delivers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)

from tests.simulated_caches import BLOCK

LAYOUT = "LBHNC"


@dataclass
class Loads(KVConnectorMetadata):
    pages: dict = field(default_factory=dict)


class OtherConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._loads, self._bad_pages = Loads(), set()

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config):
        return LAYOUT

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        is_remote = (request.kv_transfer_params or {}).get("do_remote_prefill")
        return (2 * BLOCK, True) if is_remote else (0, False)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.kv_transfer_params["do_remote_prefill"] = False
            self._loads.pages[request.request_id] = blocks.get_block_ids()[0]

    def build_connector_meta(self, scheduler_output):
        loads, self._loads = self._loads, Loads()
        return loads

    def bind_connector_metadata(self, connector_metadata):
        super().bind_connector_metadata(connector_metadata)
        self._loads = connector_metadata

    def get_finished(self, finished_req_ids):
        loads, self._loads = self._loads.pages, Loads()
        self._bad_pages.update(*loads.values())
        return None, set(loads)

    def get_block_ids_with_load_errors(self):
        pages, self._bad_pages = self._bad_pages, set()
        return pages

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    def start_load_kv(self, forward_context, **kwargs): ...

    def wait_for_layer_load(self, layer_name): ...

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **kwargs): ...

    def wait_for_save(self): ...
