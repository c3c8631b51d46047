"""The default selector: the max-softmax logit, plus a correction where held-out data shows that it helps."""

from dataclasses import dataclass
from itertools import count
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

from nextcell.events.arrays import Floats, Ints, compiled
from nextcell.events.settings import SECOND, require, setting
from nextcell.events.windows import Windows
from nextcell.models.descent import Schedule, descend
from nextcell.models.layers import StandardisedLinear
from nextcell.models.metrics import aurc
from nextcell.models.parts import TOP, Arrays, Ranking, Selector, Tables
from nextcell.models.selectors.msp import Platt, top_logit

_RECENT = 16  # cells
_FOLLOWERS = 8  # cells that came after the current one
_FACTS = 5
_INPUTS = 2 + TOP + _FACTS + 8
_EMBED_FROM_GUESSES = 20
_CHECKING_SHARE = 0.3
_BATCH = 256
_STANDARD_ERRORS = 1.5  # by which the correction must lower the log loss


@dataclass(frozen=True)
class HistoryConfig:
    selector_hidden: int = setting(32, "Width of the network that corrects the confidence.")
    selector_embedding: int = setting(4, "Width of its embedding of the predicted cell.")

    def __post_init__(self) -> None:
        require(1 <= self.selector_hidden <= 4096, "selector_hidden must be 1 to 4096")
        require(1 <= self.selector_embedding <= 1024, "selector_embedding must be 1 to 1024")


class Correction(nn.Module):
    cells: Tensor

    def __init__(self, config: HistoryConfig, cells: Ints) -> None:
        super().__init__()
        # The sentinel gives every search a place to land.
        self.register_buffer(
            "cells", torch.from_numpy(np.r_[cells, np.iinfo(np.int64).max]), persistent=False
        )
        self.embedding = nn.Embedding(len(cells) + 1, config.selector_embedding)
        self.from_cell = nn.Linear(config.selector_embedding, config.selector_hidden, bias=False)
        self.from_numbers = StandardisedLinear(_INPUTS, config.selector_hidden)
        self.out = nn.Linear(config.selector_hidden, 1)
        for zeroed in (self.embedding.weight, self.out.weight, self.out.bias):
            nn.init.zeros_(zeroed)

    def forward(self, numbers: Tensor, guess: Tensor) -> Tensor:
        place = torch.searchsorted(self.cells, guess)
        cell = self.embedding((place + 1) * (self.cells[place] == guess))  # row 0: unknown
        correction: Tensor = self.out((self.from_numbers(numbers) + self.from_cell(cell)).relu())
        return correction.squeeze(1)


class History(Selector):
    Config = HistoryConfig

    def __init__(self, config: HistoryConfig, tables: Tables, timezone: str) -> None:
        super().__init__(config, tables, timezone)
        self.platt = Platt()
        self.correction = Correction(config, tables["cells"]) if "cells" in tables else None

    @staticmethod
    def prepare(windows: Windows) -> Arrays:
        return _summarise(windows.cells, windows.times, windows.start, windows.end)

    @staticmethod
    def features(ranking: Ranking, past: Tensor, facts: Tensor) -> tuple[Tensor, ...]:
        guess = ranking.top_cells[:, 0].contiguous()
        matches = (past == guess[:, None]).float() @ _MATCH_WEIGHTS.to(past.device)  # [batch, 8]
        concentration = ranking.probabilities.square().sum(1)
        softmax = torch.stack([top_logit(ranking), concentration], 1)
        return torch.cat([softmax, ranking.top_probabilities, matches, facts.log1p()], 1), guess

    def forward(self, numbers: Tensor, guess: Tensor) -> Tensor:
        logit = self.platt.forward(numbers[:, 0])
        return logit if self.correction is None else logit + self.correction.forward(numbers, guess)

    @classmethod
    def fit(cls, config: HistoryConfig, features: tuple[Tensor, ...], right: Tensor, timezone: str) -> Self:
        numbers, guess = features
        plain = cls(config, {}, timezone).to(right.device)
        plain.platt.fit(numbers[:, 0], right)
        learning = round(len(right) * (1 - _CHECKING_SHARE))
        if learning < _BATCH:
            return plain
        cells, guesses = np.unique(guess[:learning].cpu().numpy(), return_counts=True)
        corrected = cls(config, {"cells": cells[guesses >= _EMBED_FROM_GUESSES]}, timezone).to(right.device)
        corrected.platt = plain.platt
        assert corrected.correction is not None
        corrected.correction.from_numbers.measure(numbers[:learning])

        def losses(selector: History, rows: Tensor | slice) -> Tensor:
            return log_loss(selector(numbers[rows], guess[rows]), right[rows].float(), reduction="none")

        checking = slice(learning, None)
        descend(
            corrected,
            (losses(corrected, torch.randint(learning, (_BATCH,))).mean() for _ in count()),
            lambda: losses(corrected, checking).mean(),
            Schedule(int(np.clip(6 * learning // _BATCH, 100, 1200)), learning_rate=0.005, weight_decay=0.1),
        )
        with torch.no_grad():
            gain = losses(plain, checking) - losses(corrected, checking)
            before, after = (
                aurc(
                    selector(numbers[checking], guess[checking]).cpu().numpy(), right[checking].cpu().numpy()
                )
                for selector in (plain, corrected)
            )
        helps = gain.mean() > _STANDARD_ERRORS * gain.std() / len(gain) ** 0.5 and after < before
        return corrected if helps else plain


def _match_weights() -> Tensor:
    """From "this past cell is the guess" to eight sums over the recent cells and the followers."""
    weights = torch.zeros(_RECENT + _FOLLOWERS, 8)
    weights[0, 0] = weights[1, 1] = weights[2, 2] = 1
    weights[:_RECENT, 3] = 1 / 4
    weights[:_RECENT, 4] = 1 / torch.arange(1, _RECENT + 1)
    weights[_RECENT, 5] = 1
    weights[_RECENT:, 6] = 1 / 4
    weights[_RECENT:, 7] = 1 / torch.arange(1, _FOLLOWERS + 1)
    return weights


_MATCH_WEIGHTS = _match_weights()


@compiled
def _summarise(cells: Ints, times: Ints, start: Ints, end: Ints) -> tuple[Ints, Floats]:
    """Past cells, newest first; and history length, visits here, two stays and the window's span."""
    past = np.zeros((len(start), _RECENT + _FOLLOWERS), np.int64)
    facts = np.zeros((len(start), _FACTS), np.float32)
    for row in range(len(start)):
        now = end[row] - 1
        length = now - start[row]
        for back in range(min(_RECENT, length)):
            past[row, back] = cells[now - 1 - back]
        visits = 0
        for earlier in range(now - 1, start[row] - 1, -1):
            if cells[earlier] == cells[now]:
                if visits < _FOLLOWERS:
                    past[row, _RECENT + visits] = cells[earlier + 1]
                visits += 1
        facts[row, 0], facts[row, 1] = length, visits
        for back in range(min(2, length)):
            facts[row, 2 + back] = (times[now - back] - times[now - back - 1]) / SECOND
        facts[row, 4] = (times[now] - times[start[row]]) / SECOND
    return past, facts
