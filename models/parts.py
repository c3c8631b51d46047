"""What a backbone and a selector must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nextcell.events.keys import NO_CELL
from nextcell.events.windows import Windows
from nextcell.models.examples import Progress, TrainingData

Arrays = tuple[NDArray[Any], ...]
Tables = dict[str, NDArray[Any]]

IMPOSSIBLE = -1e4  # the logit of a padding column
TOP = 4


@dataclass(frozen=True)
class Scores:
    """A column whose cell is NO_CELL is padding, or stands for "none of these"."""

    logits: Tensor  # [batch, columns]
    cells: Tensor  # [batch, columns], keys; a backbone over all K cells expands one row


@dataclass(frozen=True)
class Ranking:
    scores: Scores
    probabilities: Tensor  # [batch, columns], 0 where the column is no cell
    top_probabilities: Tensor  # [batch, TOP]
    top_cells: Tensor  # [batch, TOP], NO_CELL where there are fewer

    @classmethod
    def of(cls, scores: Scores) -> Self:
        probabilities = scores.logits.softmax(1) * (scores.cells != NO_CELL)
        top, column = probabilities.topk(TOP, 1)
        return cls(scores, probabilities, top, scores.cells.gather(1, column) * (top > 0))


class Part(nn.Module, ABC):
    """Saved as its config, its tables and its torch state, and rebuilt from those.

    Tables are arrays learned by counting. They stay on the CPU, and may decide the sizes of layers.
    """

    Config: ClassVar[type[Any]]  # a frozen dataclass of numbers, with defaults

    def __init__(self, config: Any, tables: Tables, timezone: str) -> None:
        super().__init__()
        self.config = config
        self.tables = tables
        self.timezone = timezone


class Backbone(Part):
    @classmethod
    @abstractmethod
    def fit(cls, config: Any, data: TrainingData, device: torch.device, progress: Progress) -> Self:
        """Learn from the fitting examples. The tuning examples may only say when to stop."""

    def absorb(self, data: TrainingData) -> None:
        """Take in all these examples, if that is cheap. None of them needs to be held out any longer."""

    @abstractmethod
    def prepare(self, windows: Windows) -> Arrays:
        """The arguments of `forward`, with one row per window."""

    @abstractmethod
    def forward(self, *inputs: Any, **unused: Any) -> Scores: ...


class Selector(Part):
    @staticmethod
    def prepare(windows: Windows) -> Arrays:
        """What `features` needs to know of the windows."""
        return ()

    @staticmethod
    @abstractmethod
    def features(ranking: Ranking, *inputs: Any, **unused: Any) -> tuple[Tensor, ...]:
        """The arguments of `forward`. Nothing here is learned, so training computes them once."""

    @classmethod
    @abstractmethod
    def fit(cls, config: Any, features: tuple[Tensor, ...], right: Tensor, timezone: str) -> Self:
        """Learn from held-out examples, oldest first, whether the top cell is right."""

    @abstractmethod
    def forward(self, *features: Any, **unused: Any) -> Tensor:
        """The probability that the top cell is right, as a logit.  # [batch]"""


def on_device(arrays: Iterable[NDArray[Any]], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array).to(device) for array in arrays]
