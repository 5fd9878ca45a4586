"""Changes weights from inside vLLM's worker, as a training framework does."""

from typing import Any


class WeightUpdates:
    model_runner: Any

    def scale_weights(self, factor: str) -> None:
        """`factor` should be a power of two, so that the change can be undone exactly."""
        name = "model.layers.0.input_layernorm.weight"
        self.model_runner.get_model().get_parameter(name).data.mul_(float(factor))
