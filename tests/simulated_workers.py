"""What a connector sees of vLLM's workers and executor, apart from its hooks."""

import copy
import types
from unittest import mock

import torch
from vllm.distributed.kv_transfer import kv_transfer_state


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.arange(100.0).view(10, 10), requires_grad=False)
        # As vLLM's CPU backend leaves a layer whose weights a kernel has repacked.
        self.repacked = torch.nn.Parameter(torch.empty(0))

    def load_weights(self, weights): ...


class Worker:
    def __init__(self, connector):
        self.connector, self.model = connector, Model()
        adapters = types.SimpleNamespace(_load_adapter=lambda _: None)
        self.model_runner = types.SimpleNamespace(lora_manager=adapters)

    def get_model(self):
        return self.model

    def reload_weights(self): ...

    def update_weights(self): ...


class Executor:
    def __init__(self, connectors, before_call):
        self.workers = [Worker(connector) for connector in connectors]
        self.calls = []
        self._before_call = before_call

    def collective_rpc(self, method, args=()):
        self.calls.append(method.__name__)
        self._before_call(method.__name__)
        return [self._call(worker, method, args) for worker in self.workers]

    def _call(self, worker, method, args):
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", worker.connector):
            answer = method(worker, *copy.deepcopy(args))
        assert not isinstance(answer, Exception), "vLLM's executor takes this for a failed call"
        return answer
