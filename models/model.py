"""A backbone, a selector and a model of stays, joined."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextcell.events.arrays import Codes, Flags, Floats, Ints, Texts, compiled
from nextcell.events.errors import NextcellError
from nextcell.events.keys import NO_CELL, directory, find_all
from nextcell.events.settings import SECOND
from nextcell.events.windows import Windows
from nextcell.models import fingerprint
from nextcell.models.accelerator import Accelerator, Answer
from nextcell.models.backbones.counts import Counts
from nextcell.models.examples import TrainingData
from nextcell.models.layers import freeze
from nextcell.models.manifest import Manifest, version_name
from nextcell.models.parts import Arrays, Backbone, Ranking, Selector
from nextcell.models.precedents import Precedents
from nextcell.models.prediction import DECIMALS, LISTED, Prediction
from nextcell.models.settings import ComputeSettings
from nextcell.models.stays import Stays
from nextcell.models.transfer import on_device

_GPU_CHUNKS = 64  # of a processor's, in the largest batch


class Network:
    """A backbone and its selector. On a GPU it holds buffers, so only one thread at a time may use it."""

    def __init__(
        self, backbone: Backbone, selector: Selector, device: torch.device, try_half: bool = False
    ) -> None:
        self.backbone, self.selector, self.device = backbone, selector, device
        self.accelerator: Accelerator | None = None
        self._chunk, self._backbone_inputs = backbone.chunk, 0
        freeze(backbone, selector)
        if device.type == "cuda":
            self.accelerate(try_half)

    def absorb(self, data: TrainingData) -> None:
        self.backbone.absorb(data)
        self.selector.absorb(data)

    @property
    def counts(self) -> Counts | None:
        """The shared transition counts, if any of its parts keeps them."""
        held = (getattr(part, "counts", None) for part in (self.backbone, *self.selector.modules()))
        return next((counts for counts in held if isinstance(counts, Counts)), None)

    def accelerate(self, try_half: bool) -> None:
        self.accelerator = Accelerator(self.compute, self.device, _GPU_CHUNKS * self.backbone.chunk, try_half)
        self._chunk = self.accelerator.sizes[-1]

    @torch.inference_mode()
    def warm_up(self, windows: Windows) -> None:
        if self.accelerator:
            self.accelerator.warm_up(self.prepare(windows))

    @torch.inference_mode()
    def predict(self, windows: Windows, stays: Stays | None = None) -> Prediction:
        """Without `stays`, it leaves the times blank."""
        prediction, done = Prediction.blank(len(windows)), 0
        if stays is not None:
            prediction.eta[:] = stays.predict(windows)
        for chunk in windows.split(self._chunk):
            cells, probabilities = (self.accelerator or self._compute_here)(self.prepare(chunk))
            rows, done = slice(done, done + len(chunk)), done + len(chunk)
            if not np.isfinite(probabilities[:, LISTED]).all():
                raise NextcellError("the model gave a confidence that is not a number; train it again")
            prediction.cells[rows] = cells
            _rescale(prediction.cells[rows], probabilities, prediction.probabilities[rows])
        return prediction

    def prepare(self, windows: Windows) -> Arrays:
        for_backbone = self.backbone.prepare(windows)
        self._backbone_inputs = len(for_backbone)
        return *for_backbone, *self.selector.prepare(windows)

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        ranking = Ranking.of(self.backbone(*inputs[: self._backbone_inputs]))
        # The selector is small, and its output is the number that decides, so it keeps full precision.
        with torch.autocast(self.device.type, enabled=False) if self.accelerator else nullcontext():
            confidence = self.selector(
                *self.selector.features(ranking, *inputs[self._backbone_inputs :])
            ).sigmoid()
        return ranking.listed_cells, torch.cat([ranking.listed_probabilities, confidence[:, None]], 1)

    def _compute_here(self, arrays: Sequence[NDArray[Any]]) -> Answer:
        cells, probabilities = self.compute(on_device(arrays, self.device))
        return cells.numpy(), probabilities.numpy()


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    network: Network
    stays: Stays
    precedents: Precedents
    manifest: Manifest
    cell_names: dict[int, str]
    fingerprint: Codes
    neighbours: Ints  # the operator's pairs, kept for retraining
    version: int = 0  # given by the registry

    def __post_init__(self) -> None:
        freeze(self.stays)

    def __repr__(self) -> str:
        settings = self.manifest.settings
        return f"<Model {self.name}: {settings['backbone']} and {settings['selector']}>"

    @property
    def name(self) -> str:
        return version_name(self.version)

    def predict(self, windows: Windows) -> Prediction:
        return self.network.predict(windows, self.stays)

    def count_unknown(self, cells: Ints) -> int:
        keys, key_directory, _ = self._known_cells
        return int(np.count_nonzero(find_all(keys, key_directory, cells) < 0))

    def names_of(self, cells: Ints) -> Texts:
        """None for those that it does not know."""
        keys, key_directory, names = self._known_cells
        return names[find_all(keys, key_directory, cells)]

    @cached_property
    def _known_cells(self) -> tuple[Ints, Ints, Texts]:
        keys = np.sort(np.array(list(self.cell_names), np.int64))
        return keys, directory(keys), np.array([*map(self.cell_names.get, keys.tolist()), None], object)

    def was_trained_on(self, windows: Windows) -> Flags:
        """Whether each window's newest arrival was a label in this model's training."""
        seconds = windows.arrived_at / SECOND
        within: Flags = seconds <= self.manifest.data["until"]
        if np.count_nonzero(within):
            within &= seconds >= self.manifest.data["from"]
            within &= fingerprint.holds(self.fingerprint, windows)
        return within


def choose_device(compute: ComputeSettings) -> torch.device:
    if compute.device != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False  # or RNNs would lose precision without any trial
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs this to be repeatable
        return torch.device("cuda")
    if compute.device == "cuda":
        raise NextcellError(
            "--device cuda needs a GPU that torch can use, and there is none; pass --device cpu"
        )
    return torch.device("cpu")


@compiled
def _rescale(cells: Ints, answer: Floats, shown: Floats) -> None:
    """The selector's confidence replaces the top softmax value, and the others share what it leaves."""
    unit = 10**DECIMALS
    for row in range(len(cells)):
        confidence = max(float(answer[row, LISTED]), 1 / unit) * (cells[row, 0] != NO_CELL)
        others = 1e-12
        for column in range(1, LISTED):
            others += answer[row, column]
        scale = (1 - confidence) / max(1 - answer[row, 0], others)
        shown[row, 0] = np.rint(confidence * unit) / unit
        for column in range(1, LISTED):
            shown[row, column] = np.rint(min(answer[row, column] * scale, confidence) * unit) / unit
