"""From examples to a model: fit the backbone, fit the selector, then certify on what neither saw."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np
import torch

from nextcell.events import times
from nextcell.events.batch import EventBatch
from nextcell.events.errors import NextcellError
from nextcell.events.keys import NO_CELL
from nextcell.events.settings import SECOND, RetentionSettings, require
from nextcell.models import fingerprint
from nextcell.models.backbones import BACKBONES
from nextcell.models.baselines import baseline_accuracies
from nextcell.models.certify import certify
from nextcell.models.examples import Examples, Progress, TrainingData, no_progress, split
from nextcell.models.live_threshold import seed_counts
from nextcell.models.manifest import Manifest
from nextcell.models.metrics import aurc, share
from nextcell.models.model import Model, Predictor, chunk_size, judge
from nextcell.models.parts import Backbone, Part, Selector
from nextcell.models.selectors import SELECTORS
from nextcell.models.settings import TrainSettings

FEWEST_EXAMPLES = 100
_LOOSER_TARGETS = (0.1, 0.2, 0.3, 0.4, 0.5)

P = TypeVar("P", bound=Part)


@dataclass(frozen=True)
class Recipe:
    """All that decides how a log becomes a model."""

    settings: TrainSettings
    timezone: str = "UTC"
    retention: RetentionSettings = RetentionSettings()  # noqa: RUF009 (it is frozen)
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __post_init__(self) -> None:
        self.configs()

    def resuming(self, manifest: Manifest, chosen: Collection[str]) -> "Recipe":
        """A saved model's recipe, but for the settings named in `chosen`, which stay as they are here."""
        ours = {**asdict(self.settings), "timezone": self.timezone, "retention": self.retention.retention}
        merged = {name: value if name in chosen else manifest.settings[name] for name, value in ours.items()}
        same_parts = all(merged[part] == manifest.settings[part] for part in ("backbone", "selector"))
        merged["set"] = (*manifest.settings["set"], *self.settings.set) if same_parts else self.settings.set
        merged["set"] = tuple({entry.partition("=")[0]: entry for entry in merged["set"]}.values())
        timezone, retention = merged.pop("timezone"), RetentionSettings(merged.pop("retention"))
        return Recipe(TrainSettings(**merged), timezone, retention, self.device)

    @property
    def backbone(self) -> type[Backbone]:
        return _look_up(BACKBONES, self.settings.backbone, "--backbone")

    @property
    def selector(self) -> type[Selector]:
        return _look_up(SELECTORS, self.settings.selector, "--selector")

    def configs(self) -> tuple[Any, Any]:
        """The backbone's and the selector's, with `--set` applied."""
        classes = self.backbone.Config, self.selector.Config
        defaults = {field.name: field.default for config in classes for field in fields(config)}
        values: dict[str, Any] = {}
        for assignment in self.settings.set:
            name, _, text = (part.strip() for part in assignment.partition("="))
            require(
                name in defaults, f'--set "{name}" is unknown; there are: {", ".join(defaults) or "none"}'
            )
            try:
                values[name] = type(defaults[name])(text)  # type: ignore[misc]
            except ValueError:
                raise NextcellError(
                    f'--set {name} needs a value like {defaults[name]}, not "{text}"'
                ) from None
        backbone, selector = (
            config(**{field.name: values[field.name] for field in fields(config) if field.name in values})
            for config in classes
        )
        return backbone, selector


def train(events: EventBatch, recipe: Recipe, progress: Progress = no_progress) -> Model:
    examples = Examples.of(events, recipe.retention.retention_span)
    return spend_calibration(train_on(examples, events, recipe, progress), examples)


def spend_calibration(model: Model, examples: Examples) -> Model:
    """If no threshold rests on the calibration examples, as on most small logs, count them too."""
    if any(certificate.threshold is not None for certificate in model.manifest.certificates):
        return model
    backbone, data = model.predictor.backbone, model.manifest.data
    backbone.absorb(TrainingData(examples, len(examples), backbone.timezone))
    return replace(model, manifest=replace(model.manifest, data=data | {"fitted_until": data["until"]}))


def train_on(examples: Examples, events: EventBatch, recipe: Recipe, progress: Progress) -> Model:
    require(
        len(examples) >= FEWEST_EXAMPLES,
        f"the log has {len(examples)} handovers with a known next cell, and training needs "
        f"{FEWEST_EXAMPLES}; give it a longer log",
    )
    data, calibration = split(examples, recipe.timezone)
    backbone_config, selector_config = recipe.configs()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.settings.seed)
        backbone = recipe.backbone.fit(backbone_config, data, recipe.device, progress).eval()
        progress("Fitting the selector", 0, 1)
        selector = _fit_selector(recipe, selector_config, backbone, data).eval()
    backbone.absorb(data)
    predictor = Predictor(backbone, selector, recipe.device)
    progress("Certifying", 0, 1)
    cell_names = events.cell_names()
    sizes = {"events": len(events), "cells": len(cell_names)}
    return Model(
        predictor,
        _calibrate(predictor, recipe, data, calibration, sizes),
        cell_names,
        fingerprint.of(examples),
    )


def _fit_selector(recipe: Recipe, config: Any, backbone: Backbone, data: TrainingData) -> Selector:
    chunks = []
    with torch.no_grad():
        for windows in data.tuning.windows.split(chunk_size(recipe.device)):
            ranking, features = judge(backbone, recipe.selector, windows, recipe.device)
            chunks.append((ranking.top_cells[:, 0], *features))
    guess, *columns = (torch.cat(column) for column in zip(*chunks, strict=True))
    right = guess == torch.from_numpy(data.tuning.next_cell).to(recipe.device)
    guessed = guess != NO_CELL
    return recipe.selector.fit(config, tuple(c[guessed] for c in columns), right[guessed], recipe.timezone)


def _calibrate(
    predictor: Predictor, recipe: Recipe, data: TrainingData, calibration: Examples, sizes: dict[str, int]
) -> Manifest:
    prediction = predictor.predict(calibration.windows)
    confidence, right = prediction.confidence, prediction.guess == calibration.next_cell
    ping_pong = calibration.windows.previous_cell == calibration.next_cell
    target = recipe.settings.target_error
    targets = [target, *(looser for looser in _LOOSER_TARGETS if looser > target)]
    return Manifest(
        created=times.iso(int(time.time() * SECOND)),
        settings={
            **asdict(recipe.settings),
            "timezone": recipe.timezone,
            "retention": recipe.retention.retention,
            "backbone_config": asdict(predictor.backbone.config),
            "selector_config": asdict(predictor.selector.config),
        },
        data={
            **sizes,
            "devices": len(np.union1d(data.examples.windows.device, calibration.windows.device)),
            "fitting_examples": data.fitting_count,
            "tuning_examples": len(data.tuning),
            "calibration_examples": len(calibration),
            "from": int(data.examples.windows.arrived_at.min()) / SECOND,
            "fitted_until": int(data.examples.next_time.max()) / SECOND,
            "until": int(calibration.next_time.max()) / SECOND,
        },
        figures={
            "accuracy": share(right),
            "aurc": aurc(confidence, right),
            "ping_pong_accuracy": share(right[ping_pong]),
            "onward_accuracy": share(right[~ping_pong]),
            "baselines": baseline_accuracies(data, calibration),
        },
        certificates=[certify(confidence, right, calibration.windows.device, target) for target in targets],
        seed_counts=seed_counts(confidence, right).round(4).tolist(),
    )


def _look_up(table: dict[str, type[P]], name: str, option: str) -> type[P]:
    require(name in table, f'{option} "{name}" is unknown; there are: {", ".join(table)}')
    return table[name]
