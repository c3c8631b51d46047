"""A backbone and a selector, joined. The engine knows a model only by `predict` and its manifest."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from nextcell.events.arrays import Codes, Flags, Floats, Ints
from nextcell.events.errors import NextcellError
from nextcell.events.keys import NO_CELL
from nextcell.events.settings import SECOND
from nextcell.events.windows import Windows
from nextcell.models import fingerprint
from nextcell.models.manifest import Manifest, version_name
from nextcell.models.parts import Backbone, Ranking, Selector, on_device
from nextcell.models.settings import ComputeSettings

SHOWN = 3  # the guess and its alternatives
# Confidences are rounded before they meet a threshold, so a message shows the number that decided it.
DECIMALS = 6
_CPU_CHUNK = 1024  # rows whose activations still fit the processor's cache
_GPU_CHUNK = 16384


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


@dataclass(frozen=True)
class Predictor:
    backbone: Backbone
    selector: Selector
    device: torch.device

    @torch.inference_mode()
    def predict(self, windows: Windows) -> Prediction:
        prediction, done = Prediction.blank(len(windows)), 0
        for chunk in windows.split(chunk_size(self.device)):
            ranking, features = judge(self.backbone, type(self.selector), chunk, self.device)
            rows, done = slice(done, done + len(chunk)), done + len(chunk)
            prediction.cells[rows] = ranking.top_cells[:, :SHOWN].cpu().numpy()
            prediction.probabilities[rows] = ranking.top_probabilities[:, :SHOWN].cpu().numpy()
            _rescale(prediction[rows], self.selector(*features).sigmoid().cpu().numpy())
        return prediction


@dataclass(frozen=True)
class Model:
    predictor: Predictor
    manifest: Manifest
    cell_names: dict[int, str]
    fingerprint: Codes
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


def judge(
    backbone: Backbone, selector: type[Selector], windows: Windows, device: torch.device
) -> tuple[Ranking, tuple[torch.Tensor, ...]]:
    """The backbone's ranking and the selector's features, for training and serving alike."""
    ranking = Ranking.of(backbone(*on_device(backbone.prepare(windows), device)))
    return ranking, selector.features(ranking, *on_device(selector.prepare(windows), device))


def chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK


def choose_device(compute: ComputeSettings) -> torch.device:
    if compute.device != "cpu" and torch.cuda.is_available():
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
