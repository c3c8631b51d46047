"""From the values of options to the objects that jobs take."""

from pathlib import Path

import torch

from nextcell.events import times
from nextcell.events.neighbours import Neighbours, read_neighbours
from nextcell.events.settings import LogSettings, RetentionSettings
from nextcell.models.model import choose_device
from nextcell.models.recipe import Recipe
from nextcell.models.settings import ComputeSettings, TrainSettings


def moment(text: str | None, name: str, reading: LogSettings) -> int | None:
    return None if text is None else times.parse_option(text, name, reading.timezone)


def torch_device(compute: ComputeSettings) -> torch.device:
    torch.set_num_threads(1)  # the layers are too small to share out, and waiting threads burn a core each
    return choose_device(compute)


def recipe_from(
    training: TrainSettings,
    reading: LogSettings,
    retention: RetentionSettings,
    compute: ComputeSettings,
    neighbours: Path | None = None,
) -> Recipe:
    listed = read_neighbours(neighbours, reading.encoding) if neighbours else Neighbours()
    return Recipe(training, reading.timezone, retention, torch_device(compute), listed)
