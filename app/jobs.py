"""Whole jobs, joined from the other parts. They print nothing; the command line does."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from nextcell.events import times
from nextcell.events.batch import EventBatch
from nextcell.events.logs import Log
from nextcell.events.settings import require
from nextcell.models import training
from nextcell.models.examples import Progress, no_progress
from nextcell.models.manifest import DamagedError
from nextcell.models.model import Model
from nextcell.models.recipe import Recipe
from nextcell.models.registry import Registry, first_usable
from nextcell.models.retraining import Verdict, challenge
from nextcell.models.settings import RegistrySettings, RetrainSettings
from nextcell.reports.summary import summarise
from nextcell.stream import replay as replaying
from nextcell.stream.engine import Engine
from nextcell.stream.replay import Retraining


def before(events: EventBatch, until: int | None) -> EventBatch:
    if until is None:
        return events
    first = times.iso(int(events.time[0]))
    require(events.time[0] < until, f"the log starts at {first}, so it has nothing before --until")
    return events[: int(events.time.searchsorted(until))]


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


def replay(
    log: Log,
    engine: Engine,
    out: Path,
    score_from: int | None = None,
    retraining: Retraining | None = None,
    progress: Progress = no_progress,
) -> dict[str, Any]:
    out.mkdir(parents=True, exist_ok=True)
    # A summary stands only beside the outputs that it describes.
    (out / "summary.json").unlink(missing_ok=True)
    summary = summarise(log, replaying.replay(log, engine, out, retraining, progress), engine, score_from)
    (out / "summary.json").write_bytes(orjson.dumps(summary, option=orjson.OPT_INDENT_2))
    return summary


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
