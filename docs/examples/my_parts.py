"""A backbone and a selector from outside nextcell."""

from dataclasses import dataclass

import numpy as np
import torch

from nextcell.models.parts import IMPOSSIBLE, Backbone, Scores, Selector


@dataclass(frozen=True)
class GoingBackConfig:
    depth: int = 4


class GoingBack(Backbone):
    """Guesses the cell that the device was in one, two or more moves ago."""

    Config = GoingBackConfig
    can_stay = False

    def __init__(self, config, tables, timezone):
        super().__init__(config, tables, timezone)
        self.weights = torch.nn.Parameter(torch.zeros(config.depth + 1))  # the last is for "none of these"

    @classmethod
    def fit(cls, config, data, device, progress):
        backbone = cls(config, {}, data.timezone)
        (cells,) = backbone.prepare(data.fitting.windows)
        hits = (cells == data.fitting.next_cell[:, None]).sum(0)
        hits[-1] = len(cells) - hits.sum()
        backbone.weights.data = torch.from_numpy(np.log1p(hits)).float()
        return backbone

    def prepare(self, windows):
        cells = np.zeros((len(windows), self.config.depth + 1), np.int64)
        for back in range(self.config.depth):
            place = windows.end - 2 - back
            cell = windows.cells[np.maximum(place, windows.start)]
            new = (cell != windows.current_cell) & (cell[:, None] != cells).all(1)  # a cell gets one column
            cells[:, back] = cell * (new & (place >= windows.start))
        return (cells,)

    def forward(self, cells):
        padding = cells == 0
        padding[:, -1] = False
        return Scores(self.weights.expand(len(cells), -1).masked_fill(padding, IMPOSSIBLE), cells)


class BaseRate(Selector):
    """Gives every guess the same confidence."""

    def __init__(self, config, tables, timezone):
        super().__init__(config, tables, timezone)
        self.register_buffer("logit", torch.zeros(()))

    def features(self, ranking):
        return (ranking.guess,)

    def fit(self, features, right):
        self.logit = ((right.sum() + 1) / (len(right) + 2)).logit()
        return self

    def forward(self, guess):
        return self.logit.expand(len(guess))
