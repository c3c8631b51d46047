"""From examples to a model: fit the backbone, fit the selector, then certify on what neither saw."""

from dataclasses import asdict, replace

import numpy as np
import torch

from nextcell.events import times
from nextcell.events.batch import EventBatch
from nextcell.events.neighbours import Neighbours
from nextcell.events.settings import SECOND, require
from nextcell.models import fingerprint, precedents
from nextcell.models.baselines import baseline_accuracies
from nextcell.models.certify import certify
from nextcell.models.examples import Examples, Progress, TrainingData, no_progress, split
from nextcell.models.fitting import fit_backbone, fit_selectors, ranked, ready_selector, seeded
from nextcell.models.live_threshold import seed_counts
from nextcell.models.manifest import Manifest
from nextcell.models.metrics import aurc, share
from nextcell.models.model import Model, Network
from nextcell.models.precedents import Precedents
from nextcell.models.recipe import Recipe
from nextcell.models.stays import Stays

FEWEST_EXAMPLES = 100
_LOOSER_TARGETS = (0.1, 0.2, 0.3, 0.4, 0.5)


def train(events: EventBatch, recipe: Recipe, progress: Progress = no_progress) -> Model:
    examples = Examples.of(events, recipe.retention.retention_span)
    return spend_calibration(train_on(examples, events, recipe, progress), examples)


def spend_calibration(model: Model, examples: Examples) -> Model:
    """If no threshold rests on the calibration examples, as on most small logs, count them too."""
    if any(certificate.threshold is not None for certificate in model.manifest.certificates):
        return model
    timezone, data = model.network.backbone.timezone, model.manifest.data
    everything = TrainingData(examples, len(examples), timezone, Neighbours(model.neighbours))
    model.network.absorb(everything)
    model.stays.absorb(everything)
    return replace(model, manifest=replace(model.manifest, data=data | {"fitted_until": data["until"]}))


def train_on(examples: Examples, events: EventBatch, recipe: Recipe, progress: Progress) -> Model:
    require(
        len(examples) >= FEWEST_EXAMPLES,
        f"the log has {len(examples)} handovers with a known next cell, and training needs "
        f"{FEWEST_EXAMPLES}; give it a longer log",
    )
    recipe.check()
    data, calibration = split(examples, recipe.timezone, recipe.neighbours)
    backbone_config, selector_config = recipe.configs()
    device, seed = recipe.device, recipe.settings.seed
    backbone = fit_backbone(recipe.backbone, backbone_config, data, seed, device, progress)
    progress("Fitting the selector", 0, 1)
    blank = ready_selector(recipe.selector, selector_config, data, backbone, seed, device, progress)
    (selector,) = fit_selectors([blank], ranked(backbone, data.tuning, device), seed)
    network = Network(backbone, selector, recipe.device)
    network.absorb(data)
    progress("Learning how long devices stay", 0, 1)
    with seeded(seed, torch.device("cpu")):
        stays = Stays.fit(data)
    stays.absorb(data)
    progress("Certifying", 0, 1)
    sample = calibration.thinned(precedents.MOST)
    cell_names = events.cell_names()
    sizes = {"events": len(events), "cells": len(cell_names)}
    return Model(
        network,
        stays,
        Precedents.of(sample, network.predict(sample.windows, stays)),
        _calibrate(network, recipe, data, calibration, sizes),
        recipe.neighbours.names | cell_names,
        fingerprint.of(examples),
        recipe.neighbours.pairs,
    )


def _calibrate(
    network: Network, recipe: Recipe, data: TrainingData, calibration: Examples, sizes: dict[str, int]
) -> Manifest:
    prediction = network.predict(calibration.windows)
    confidence, right = prediction.confidence, prediction.guess == calibration.next_cell
    ping_pong = calibration.windows.previous_cell == calibration.next_cell
    target = recipe.settings.target_error
    targets = [target, *(looser for looser in _LOOSER_TARGETS if looser > target)]
    return Manifest(
        created=times.iso(times.now()),
        settings={
            **asdict(recipe.settings),
            "timezone": recipe.timezone,
            "retention": recipe.retention.retention,
            "columns": dict(recipe.columns),
            "backbone_config": asdict(network.backbone.config),
            "selector_config": asdict(network.selector.config),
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
            "parameters": {"backbone": network.backbone.size, "selector": network.selector.size},
            "baselines": baseline_accuracies(data, calibration),
        },
        certificates=[certify(confidence, right, calibration.windows.device, target) for target in targets],
        seed_counts=seed_counts(confidence, right).round(4).tolist(),
    )
