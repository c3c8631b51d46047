"""Layers that backbones and selectors share."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class StandardisedLinear(nn.Linear):
    """Scaling the weights, not the inputs, saves two passes over the batch."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("deviation", torch.ones(inputs))

    def measure(self, sample: Tensor) -> None:
        self.mean, self.deviation = sample.mean(0), sample.std(0).nan_to_num().clamp_min(0.2)

    def forward(self, values: Tensor) -> Tensor:
        weight = self.weight / self.deviation
        return functional.linear(values, weight, self.bias - weight @ self.mean)
