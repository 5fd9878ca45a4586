"""An official build of vLLM, told that it has a GPU, takes the settings that we would give it.

It needs a process of its own, since vLLM picks its platform once.
"""

import ctypes
import os
import subprocess
import sys
from unittest import mock

import pytest
import vllm.platforms
from vllm.platforms.interface import DeviceCapability


@pytest.fixture(scope="module")
def platform(tmp_path_factory):
    # vLLM's kernels link to NVIDIA's driver. An empty one will do, since none of them is run.
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["cc", "-shared", "-x", "c", os.devnull, f"-Wl,-soname,{driver.name}", "-o", driver]
    subprocess.run(command, check=True)
    ctypes.CDLL(driver)
    sys.setdlopenflags(os.RTLD_LAZY)
    from vllm.platforms.cuda import CudaPlatform

    vllm.platforms._current_platform = vllm.platforms.current_platform = CudaPlatform()
    return CudaPlatform


@pytest.fixture(params=[(9, 0), (10, 0)], ids=["H100", "B200"])
def gpu(request, monkeypatch, platform):
    facts = {
        "get_device_capability": DeviceCapability(*request.param),
        "get_device_name": "NVIDIA GPU",
        "get_device_total_memory": 80 << 30,
        "device_count": 1,
    }
    for name, fact in facts.items():
        monkeypatch.setattr(platform, name, classmethod(lambda *_, fact=fact, **__: fact))


def configure(arguments):
    from vllm.engine.arg_utils import EngineArgs

    from benches.gpu.vllm.engine import vllm_arguments

    # vLLM takes Triton for absent where it finds no GPU.
    with mock.patch("vllm.config.vllm.HAS_TRITON", True, create=True):
        return EngineArgs(**vllm_arguments(arguments)).create_engine_config()


@pytest.fixture
def setup(tmp_path):
    from benches.gpu.vllm.setup import Setup

    return Setup("cuda", tmp_path, tmp_path, rounds=1)


@pytest.mark.parametrize("part", ["exact", "reload", "decode"])
def test_each_part_of_gpu_test_gets_graphs_and_a_layout_that_the_backend_takes(
    gpu, setup, socket, part
):
    from vllm.config import set_current_vllm_config
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts

    from benches.gpu.vllm import decode, exact, reload
    from harness.daemon import connector_config
    from kvcache_connector import KVCacheConnector

    arguments = {"exact": exact, "reload": reload, "decode": decode}[part].arguments(setup)
    config = configure(arguments | {"kv_transfer_config": connector_config(socket)})
    assert config.scheduler_config.async_scheduling
    assert config.compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"
    assert getattr(config.cache_config, "enable_extensible_kv_cache", True)
    with set_current_vllm_config(config):
        taken = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    asked = KVCacheConnector.get_required_kvcache_layout(config)
    assert asked.startswith("BL")
    assert asked in [layout.name for layout in taken]


def test_the_peer_is_vllms_own_offloader_with_a_pool_of_the_same_size(gpu, setup):
    from benches.gpu.vllm import reload

    transfer = configure(reload.offloader_arguments(setup)).kv_transfer_config
    assert transfer.kv_connector == "OffloadingConnector"
    given = transfer.kv_connector_extra_config["cpu_bytes_to_use"]
    assert given == pytest.approx(reload.pool_bytes(setup))
