"""A log through the engine, into files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

import numpy as np

from nextcell.events.batch import EventBatch
from nextcell.events.logs import Log
from nextcell.events.settings import SECOND
from nextcell.events.state import State
from nextcell.models.examples import Progress, no_progress
from nextcell.models.recipe import Recipe
from nextcell.models.retraining import challenge, recent_events
from nextcell.models.settings import RetrainSettings
from nextcell.stream import messages
from nextcell.stream.decisions import ACCEPTED, Labels
from nextcell.stream.engine import Engine


@dataclass(frozen=True)
class Retraining:
    every: int  # event time
    recipe: Recipe
    settings: RetrainSettings
    first_version: int  # past those in the registry, which a replay never changes


@dataclass(frozen=True)
class Attempt:
    timestamp: float
    model: str | None  # the challenger, if it took over
    reason: str


@dataclass
class Replayed:
    outcomes: Counter[str] = field(default_factory=Counter)
    repeats: int = 0
    labels: list[Labels] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)


def replay(
    log: Log,
    engine: Engine,
    out: Path,
    retraining: Retraining | None = None,
    progress: Progress = no_progress,
) -> Replayed:
    with (out / "dead-letters.jsonl").open("wb") as file:
        _write(file, [messages.dead_letter(letter) for letter in log.dead_letters])
    state, result, done = State(), Replayed(), 0
    with (out / "predictions.jsonl").open("wb") as sent, (out / "abstentions.jsonl").open("wb") as withheld:
        for period in _periods(log.events, retraining):
            if retraining and done:
                result.attempts.append(_retrain(log.events[:done], engine, retraining))
            for events in period.split(engine.settings.batch_size):
                step = engine.step(events, state)
                accepted = step.decisions.outcome == ACCEPTED
                _write(sent, messages.predictions(step.decisions[accepted]))
                _write(withheld, messages.abstentions(step.decisions[~accepted]))
                state.merge(step.change)
                result.outcomes.update(step.decisions.count_outcomes())
                result.repeats += step.repeats
                result.labels.append(step.labels)
                done += len(events)
                progress("Replaying", done, len(log.events))
    return result


def _periods(events: EventBatch, retraining: Retraining | None) -> Iterator[EventBatch]:
    if retraining is None:
        yield events
        return
    period = (events.time - events.time[0]) // retraining.every
    starts = np.flatnonzero(np.diff(period, prepend=-1)).tolist()
    for start, end in zip(starts, [*starts[1:], len(events)], strict=True):
        yield events[start:end]


def _retrain(past: EventBatch, engine: Engine, retraining: Retraining) -> Attempt:
    events = recent_events([past[-retraining.settings.max_events :]], retraining.settings)
    verdict = challenge(events, engine.model, retraining.recipe, retraining.settings)
    now = int(past.time[-1]) / SECOND
    if verdict.challenger is None or not verdict.promote:
        return Attempt(now, None, verdict.reason)
    version = max(retraining.first_version, engine.model.version + 1 if engine.model else 0)
    model = replace(verdict.challenger, version=version)
    engine.use(model)
    return Attempt(now, model.name, verdict.reason)


def _write(file: IO[bytes], lines: list[bytes]) -> None:
    if lines:
        file.write(b"\n".join([*lines, b""]))
