"""The largest softmax value, rescaled so that it is a probability. The rescaling keeps its ranking."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor, nn

from nextcell.events.arrays import Floats
from nextcell.models.parts import Ranking, Selector, Tables

# How firmly a few examples are told that the softmax is already calibrated.
_PRIOR_WEIGHT = 10.0


@dataclass(frozen=True)
class MaxSoftmaxConfig:
    pass


class Platt(nn.Module):
    """A rising straight line on the logit scale."""

    line: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("line", torch.tensor([1.0, 0.0]))

    def fit(self, score: Tensor, right: Tensor) -> None:
        design = np.stack([score.cpu().double().numpy(), np.ones(len(score))], 1)
        truth, identity = right.cpu().double().numpy(), np.array([1.0, 0.0])

        def loss_and_gradient(line: Floats) -> tuple[float, Floats]:
            logit, pull = design @ line, line - identity
            loss = (np.logaddexp(0, logit) - truth * logit).sum() + _PRIOR_WEIGHT / 2 * pull @ pull
            return loss, design.T @ (expit(logit) - truth) + _PRIOR_WEIGHT * pull

        best = minimize(loss_and_gradient, identity, jac=True, bounds=[(0.01, None), (None, None)])
        self.line = torch.tensor(best.x, dtype=torch.float32, device=score.device)

    def forward(self, score: Tensor) -> Tensor:
        return score * self.line[0] + self.line[1]


def top_logit(ranking: Ranking) -> Tensor:
    return ranking.top_probabilities[:, 0].logit(1e-6)


class MaxSoftmax(Selector):
    Config = MaxSoftmaxConfig

    def __init__(self, config: MaxSoftmaxConfig, tables: Tables, timezone: str) -> None:
        super().__init__(config, tables, timezone)
        self.platt = Platt()

    @staticmethod
    def features(ranking: Ranking) -> tuple[Tensor, ...]:
        return (top_logit(ranking),)

    @classmethod
    def fit(
        cls, config: MaxSoftmaxConfig, features: tuple[Tensor, ...], right: Tensor, timezone: str
    ) -> Self:
        selector = cls(config, {}, timezone)
        selector.platt.fit(features[0], right)
        return selector

    def forward(self, score: Tensor) -> Tensor:
        return self.platt.forward(score)
