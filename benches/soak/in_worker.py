"""Changes weights from inside vLLM's worker, as a training framework does."""

from typing import Any


class Retraining:
    model_runner: Any

    def scale_weights(self, factor: str) -> None:
        """A power of two can be undone exactly."""
        name = "model.layers.0.input_layernorm.weight"
        self.model_runner.get_model().get_parameter(name).data.mul_(float(factor))
