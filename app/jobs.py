"""Training and retraining against a registry."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from nextcell.events.batch import EventBatch
from nextcell.events.errors import NextcellError
from nextcell.models import training
from nextcell.models.examples import Progress, no_progress
from nextcell.models.manifest import DamagedError
from nextcell.models.model import Model
from nextcell.models.recipe import Recipe
from nextcell.models.registry import Registry, first_usable
from nextcell.models.retraining import Verdict, challenge
from nextcell.models.settings import RegistrySettings, RetrainSettings


def train(
    events: EventBatch,
    registry: Registry,
    recipe: Recipe,
    storage: RegistrySettings,
    promote: bool = True,
    progress: Progress = no_progress,
) -> Model:
    registry.check_writable()
    reason = "trained on request" if promote else "trained on request, with --no-promote"
    model = training.train(events, recipe, progress)
    return _record(model, Verdict(model, promote, reason), registry, storage)


def required(model: Model | None, registry: Registry) -> Model:
    if model is None:
        raise NextcellError(f"{registry.location} has no current model; run nextcell train first")
    return model


@dataclass(frozen=True)
class Retrainer:
    registry: Registry
    recipe: Recipe
    chosen: Collection[str]  # the recipe's settings that override those of the current model
    settings: RetrainSettings
    storage: RegistrySettings

    def run(self, events: EventBatch, progress: Progress = no_progress) -> Verdict:
        history = self.registry.history()
        lineage, load = self.registry.lineage(), partial(self.registry.load, device=self.recipe.device)
        # Workers that refuse the current version serve an earlier one, which is then the one to beat.
        current = None
        with suppress(DamagedError):  # with none to beat, any new model is a gain
            current = first_usable(lineage, load)[0] if lineage else None
        recipe = self.recipe.resuming(current, self.chosen) if current else self.recipe
        recipe.check()
        verdict = challenge(events, current, recipe, self.settings, progress)
        if (challenger := verdict.challenger) is None:
            return verdict
        if verdict.promote and self.registry.history() != history:
            verdict = replace(verdict, promote=False, reason="the current version changed during training")
        return replace(verdict, challenger=_record(challenger, verdict, self.registry, self.storage))


def _record(model: Model, verdict: Verdict, registry: Registry, storage: RegistrySettings) -> Model:
    model = registry.publish(model, verdict.reason)
    if verdict.promote:
        registry.promote(model.version)
    registry.prune(storage.keep)
    return model
