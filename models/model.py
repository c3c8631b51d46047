"""A backbone and a selector, joined. The engine knows a model only by `predict` and its manifest."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nextcell.events.arrays import Codes, Flags, Floats, Ints
from nextcell.events.errors import NextcellError
from nextcell.events.keys import NO_CELL
from nextcell.events.settings import SECOND
from nextcell.events.windows import Windows
from nextcell.models import fingerprint
from nextcell.models.accelerator import Accelerator, Answer
from nextcell.models.examples import TrainingData
from nextcell.models.manifest import Manifest, version_name
from nextcell.models.parts import Arrays, Backbone, Ranking, Selector
from nextcell.models.settings import ComputeSettings
from nextcell.models.transfer import on_device

SHOWN = 3  # the guess and its alternatives
# Confidences are rounded before they meet a threshold, so a message shows the number that decided it.
DECIMALS = 6
_GPU_CHUNKS = 64  # of a processor's, in the largest batch


@dataclass(frozen=True)
class Prediction:
    cells: Ints  # [batch, SHOWN], best first; NO_CELL where there are fewer
    probabilities: Floats  # [batch, SHOWN]; the first is the confidence, and 0 only without a guess

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(self.cells[rows], self.probabilities[rows])

    @classmethod
    def blank(cls, rows: int) -> Self:
        return cls(np.zeros((rows, SHOWN), np.int64), np.zeros((rows, SHOWN)))

    @property
    def guess(self) -> Ints:
        return self.cells[:, 0]

    @property
    def confidence(self) -> Floats:
        return self.probabilities[:, 0]


class Predictor:
    """On a GPU it holds buffers, so only one thread at a time may use it."""

    def __init__(
        self, backbone: Backbone, selector: Selector, device: torch.device, try_half: bool = False
    ) -> None:
        self.backbone, self.selector, self.device = backbone, selector, device
        self.accelerator: Accelerator | None = None
        self._chunk, self._backbone_inputs = backbone.chunk, 0
        if device.type == "cuda":
            self.accelerate(try_half)

    def absorb(self, data: TrainingData) -> None:
        self.backbone.absorb(data)
        self.selector.absorb(data)

    def accelerate(self, try_half: bool) -> None:
        self.accelerator = Accelerator(self.compute, self.device, _GPU_CHUNKS * self.backbone.chunk, try_half)
        self._chunk = self.accelerator.sizes[-1]

    @torch.inference_mode()
    def warm_up(self, windows: Windows) -> None:
        if self.accelerator:
            self.accelerator.warm_up(self.prepare(windows))

    @torch.inference_mode()
    def predict(self, windows: Windows) -> Prediction:
        prediction, done = Prediction.blank(len(windows)), 0
        for chunk in windows.split(self._chunk):
            cells, probabilities = (self.accelerator or self._compute_here)(self.prepare(chunk))
            rows, done = slice(done, done + len(chunk)), done + len(chunk)
            prediction.cells[rows], prediction.probabilities[rows] = cells, probabilities[:, :SHOWN]
            _rescale(prediction[rows], probabilities[:, SHOWN])
        return prediction

    def prepare(self, windows: Windows) -> Arrays:
        for_backbone = self.backbone.prepare(windows)
        self._backbone_inputs = len(for_backbone)
        return *for_backbone, *self.selector.prepare(windows)

    def compute(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        ranking = Ranking.of(self.backbone(*inputs[: self._backbone_inputs]))
        # The selector is small, and its output is the number that decides, so it keeps full precision.
        with torch.autocast(self.device.type, enabled=False):
            confidence = self.selector(
                *self.selector.features(ranking, *inputs[self._backbone_inputs :])
            ).sigmoid()
        return ranking.top_cells[:, :SHOWN], torch.cat(
            [ranking.top_probabilities[:, :SHOWN], confidence[:, None]], 1
        )

    def _compute_here(self, arrays: Sequence[NDArray[Any]]) -> Answer:
        cells, probabilities = self.compute(on_device(arrays, self.device))
        return cells.numpy(), probabilities.numpy()


@dataclass(frozen=True)
class Model:
    predictor: Predictor
    manifest: Manifest
    cell_names: dict[int, str]
    fingerprint: Codes
    neighbours: Ints  # the operator's pairs, kept for retraining
    version: int = 0  # given by the registry

    @property
    def name(self) -> str:
        return version_name(self.version)

    def predict(self, windows: Windows) -> Prediction:
        return self.predictor.predict(windows)

    def was_trained_on(self, windows: Windows) -> Flags:
        """Whether each window's newest arrival was a label in this model's training."""
        seconds = windows.arrived_at / SECOND
        within: Flags = (seconds >= self.manifest.data["from"]) & (seconds <= self.manifest.data["until"])
        if within.any():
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


def _rescale(prediction: Prediction, confidence: Floats) -> None:
    """The selector's confidence replaces the top softmax value, and the others share what it leaves."""
    shown = prediction.probabilities
    if not np.isfinite(confidence).all():
        raise NextcellError("the model gave a confidence that is not a number; train it again")
    confidence = np.maximum(confidence, 10.0**-DECIMALS).astype(np.float64) * (prediction.guess != NO_CELL)
    others = np.maximum(1 - shown[:, 0], shown[:, 1:].sum(1) + 1e-12)
    shown[:, 1:] = np.minimum(shown[:, 1:] * ((1 - confidence) / others)[:, None], confidence[:, None])
    shown[:, 0] = confidence
    shown.round(DECIMALS, out=shown)
