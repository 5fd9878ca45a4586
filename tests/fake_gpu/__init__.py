"""A fake HIP runtime under the connector, with CPU tensors standing in for a GPU's."""

import contextlib
import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.simulation import Simulation

CHUNK_BYTES = 2 << 20


class FakeGpu:
    """Builds and loads the fake driver. `device.h` says how to steer it."""

    def __init__(self, folder):
        self.folder, self.library = folder, folder / "libamdhip64.so.7"
        script = Path(__file__).with_name("build.sh")
        subprocess.run(["sh", script, "HIP", self.library], check=True)
        self._runtime = ctypes.CDLL(str(self.library))
        self._sources, self._addresses = [], {}
        self._call("hipSetDevice", 0)
        self._call("hipStreamCreateWithFlags", ctypes.addressof(stream := ctypes.c_size_t()), 1)
        self.stream = SimpleNamespace(cuda_stream=stream.value)

    def _call(self, name, *arguments):
        assert getattr(self._runtime, name)(*map(ctypes.c_size_t, arguments)) == 0

    def adopt(self, tensor, aligned_chunks=False):
        """The tensor, as the connector would see it on a GPU.

        Its chunks count from its start, or else lie at multiples of their size.
        """
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        first, found = CHUNK_BYTES - aligned_chunks * start % CHUNK_BYTES, ctypes.c_size_t()
        self._call("fake_adopt", ctypes.addressof(found), start, size, first)
        address = self._addresses[start] = found.value

        class Storage(torch.UntypedStorage):
            device = torch.device("cuda", 0)

            def data_ptr(self):
                return address

            def nbytes(self):
                return size

        class OnGpu:
            device, untyped_storage = Storage.device, Storage

            def __getattr__(self, name):
                return getattr(tensor, name)

        Storage.memory = tensor
        return OnGpu()

    def pause(self, seconds):
        self._call("fake_pause", self.stream.cuda_stream, int(seconds * 1e6))

    @contextlib.contextmanager
    def stalled(self):
        """Stalls the model's stream for as long as the context lasts."""
        (flag := self.folder / "stall-model").touch()
        self._call("fake_stall", self.stream.cuda_stream)
        try:
            yield
        finally:
            flag.unlink()

    def queue_write(self, target, values):
        self._sources.append(values := values.clone(memory_format=torch.contiguous_format))
        address = self._addresses[target.untyped_storage().data_ptr()]
        address += target.storage_offset() * target.element_size()
        stream = self.stream.cuda_stream
        self._call("hipMemcpyHtoDAsync", address, values.data_ptr(), values.nbytes, stream)

    def drain(self):
        self._call("hipStreamSynchronize", self.stream.cuda_stream)
        self._sources.clear()


class GpuSimulation(Simulation):
    """Its model only queues its writes, which land some time after the step has returned."""

    def __init__(self, config, *, gpu, **options):
        self._gpu = gpu
        super().__init__(config, **options)

    def _registered(self, tensor):
        return self._gpu.adopt(tensor)

    def _forward(self, *step):
        self._gpu.drain()
        return super()._forward(*step)

    def _complete(self, plan, output):
        self._gpu.drain()  # A real step's output waits for its GPU work.
        super()._complete(plan, output)

    def _write(self, pages, slots, values):
        self._gpu.pause(0.01)
        for page in pages.unique().tolist():
            tokens = pages == page
            first = int(slots[tokens][0])
            for targets, rows in zip(self.tensors, values, strict=True):
                for target, row in zip(targets, rows, strict=True):
                    self._gpu.queue_write(target[page, first:], row[tokens])

    def forget(self):
        self._gpu.drain()
        super().forget()
