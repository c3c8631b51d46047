"""Backbones by selectors on one task, over several seeds. A backbone is trained once per seed."""

import multiprocessing
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from nextcell.events.arrays import Floats, Ints
from nextcell.events.errors import NextcellError
from nextcell.events.keys import NO_CELL
from nextcell.events.settings import require
from nextcell.models.backbones.uetann import Uetann
from nextcell.models.catalogue import backbone_named, configure, mismatch, selector_named
from nextcell.models.examples import Progress, no_progress
from nextcell.models.fitting import fit_backbone, fit_selectors, rank_freely, ranked, ready_selector
from nextcell.models.metrics import TruthRanks
from nextcell.models.parts import Backbone, Selector
from nextcell.models.selectors import SELECTORS
from nextcell.reports.settings import USUAL_BACKBONES, USUAL_SELECTORS, CompareSettings
from nextcell.reports.tasks import Task
from nextcell.reports.uetann_views import UetannViews, look_into

_MOST_IN_SAMPLE = 100_000

Refusal = tuple[str, str]  # what, and why


@dataclass(frozen=True)
class Entrant:
    label: str
    kind: Any  # a class of backbone or of selector
    config: Any


@dataclass(frozen=True)
class Plan:
    pairings: list[tuple[Entrant, list[Entrant]]]
    refusals: dict[str, str]
    settings: CompareSettings


@dataclass(frozen=True)
class SelectorRun:
    logit: Floats  # ranks as the selector's own score does; -inf without a guess
    parameters: int
    microseconds: float  # per event
    config: dict[str, Any]


@dataclass(frozen=True)
class Run:
    backbone: str
    seed: int
    guess: Ints
    ranks: TruthRanks
    parameters: int
    microseconds: float
    training_seconds: float
    selectors: dict[str, SelectorRun]
    views: UetannViews | None


def plan(settings: CompareSettings) -> Plan:
    """Settles every name and setting before any work is done."""
    wanted = [
        name
        for label in settings.selector or USUAL_SELECTORS
        for name in (SELECTORS if label == "all" else [label])
    ]
    selectors = [_entrant(label, selector_named, settings.steps) for label in dict.fromkeys(wanted)]
    pairings, refusals = [], {}
    for label in dict.fromkeys(settings.backbone or USUAL_BACKBONES):
        backbone = _entrant(label, backbone_named, settings.steps)
        if settings.step and not backbone.kind.can_stay:
            refusals[label] = "it never guesses the current cell, and with --step a device can stay put"
            continue
        usable = []
        for selector in selectors:
            reason = mismatch(backbone.kind, selector.kind)
            if settings.one_of_six and selector.kind.needs_all_cells:
                reason = "the selector reads one logit for every cell, and this task has six"
            if reason:
                refusals[f"{label} with {selector.label}"] = reason
            else:
                usable.append(selector)
        pairings += [(backbone, usable)] * bool(usable)
    require(bool(pairings), _nothing_left(refusals))
    return Plan(pairings, refusals, settings)


def compare(
    task: Task, planned: Plan, device: torch.device, progress: Progress = no_progress
) -> tuple[list[Run], dict[str, str]]:
    """The runs, and all that was left out with the reason, such as a backbone that could not train."""
    results = _run_all(task, planned, device, progress)
    refusals = planned.refusals | dict(result for result in results if isinstance(result, tuple))
    runs = [result for result in results if isinstance(result, Run) and result.backbone not in refusals]
    require(bool(runs), _nothing_left(refusals))
    return runs, refusals


def _nothing_left(refusals: dict[str, str]) -> str:
    return "nothing is left to compare: " + "; ".join(f"{entry}: {why}" for entry, why in refusals.items())


def _run_all(task: Task, planned: Plan, device: torch.device, progress: Progress) -> list[Run | Refusal]:
    settings = planned.settings
    jobs = [
        (task, *pairing, seed, settings.in_sample, device)
        for pairing in planned.pairings
        for seed in range(settings.seeds)
    ]
    progress("Training and scoring", 0, len(jobs))
    if min(settings.jobs, len(jobs)) == 1:
        runs = []
        for job in jobs:
            runs.append(_run(*job))
            progress("Training and scoring", len(runs), len(jobs))
        return runs
    spawn = multiprocessing.get_context("spawn")  # torch and polars do not survive a fork
    pool = ProcessPoolExecutor(min(settings.jobs, len(jobs)), spawn, torch.set_num_threads, (1,))
    try:
        futures = [pool.submit(_run, *job) for job in jobs]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            progress("Training and scoring", done, len(jobs))
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def _entrant(label: str, named: Any, most_steps: int) -> Entrant:
    name, *assignments = (piece.strip() for piece in label.split(","))
    kind = named(name)
    (config,) = configure([kind], assignments)
    given = {assignment.partition("=")[0].strip() for assignment in assignments}
    for name in {"steps", "opinion_steps"} & {field.name for field in fields(config)} - given:
        config = replace(config, **{name: min(getattr(config, name), most_steps or 2**62)})
    return Entrant(label, kind, config)


def _run(
    task: Task,
    entrant: Entrant,
    selectors: Sequence[Entrant],
    seed: int,
    in_sample: bool,
    device: torch.device,
) -> Run | Refusal:
    data, rank = task.data, task.six.rank if task.six else rank_freely
    started = _clock(device)
    try:
        backbone = fit_backbone(entrant.kind, entrant.config, data, seed, device, no_progress)
    except NextcellError as error:
        return entrant.label, str(error)
    training_seconds = _clock(device) - started
    blanks = [ready_selector(s.kind, s.config, data, backbone, seed, device) for s in selectors]
    examples = data.fitting.thinned(_MOST_IN_SAMPLE) if in_sample else data.tuning
    fitted = fit_selectors(blanks, ranked(backbone, examples, device, rank), seed)
    for part in (backbone, *fitted):
        part.absorb(data)

    seconds = np.zeros(1 + len(fitted))
    columns = [
        np.concatenate(column)
        for column in zip(*_score(task, backbone, fitted, device, seconds), strict=True)
    ]
    guess, above, tied, *logits = columns
    cost, *costs = (seconds / len(task.test) * 1e6).tolist()
    results = {
        entry.label: SelectorRun(
            np.where(guess == NO_CELL, -np.inf, logit), selector.size, spent, asdict(selector.config)
        )
        for entry, selector, logit, spent in zip(selectors, fitted, logits, costs, strict=True)
    }
    views = look_into(backbone, task, device) if isinstance(backbone, Uetann) and seed == 0 else None
    return Run(
        entrant.label,
        seed,
        guess,
        TruthRanks(above, tied),
        backbone.size,
        cost,
        training_seconds,
        results,
        views,
    )


@torch.no_grad()
def _score(
    task: Task, backbone: Backbone, selectors: Sequence[Selector], device: torch.device, seconds: Floats
) -> Iterator[list[Any]]:
    """Adds the time of the backbone, then of each selector, to `seconds`."""
    rank = task.six.rank if task.six else rank_freely
    for chunk in ranked(
        backbone, task.test[:2], device, rank
    ):  # loading compiled code is not a cost per event
        for selector in selectors:
            selector(*chunk.features(selector))
    marks = [_clock(device)]
    for chunk in ranked(backbone, task.test, device, rank):
        logits = []
        for selector in selectors:
            marks.append(_clock(device))
            logits.append(selector(*chunk.features(selector)).cpu().numpy())
        seconds += np.diff([*marks, _clock(device)])
        scores = chunk.ranking.scores
        real_logits = scores.logits.masked_fill(~scores.real, -torch.inf).cpu().numpy()
        ranks = TruthRanks.of(real_logits, scores.cells.cpu().numpy() == chunk.next_cell[:, None])
        yield [chunk.ranking.guess.cpu().numpy(), ranks.above, ranks.tied, *logits]
        marks = [_clock(device)]


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter()
    return time.process_time()
