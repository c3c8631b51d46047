"""Events and state in, decisions and a change of state out. It knows nothing of Kafka or of files."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nextcell.events import windows as fates
from nextcell.events.arrays import Flags, Floats, Ints, Records, Texts, compiled
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import NONE, SENT, WITHHELD, pack
from nextcell.events.keys import NO_CELL
from nextcell.events.state import State
from nextcell.events.windows import Advance, Windows, advance
from nextcell.models.live_threshold import CLOSED, THRESHOLD, observe, resume
from nextcell.models.model import Model, Prediction
from nextcell.stream import decisions as outcomes
from nextcell.stream.decisions import Decisions, Labels, Step
from nextcell.stream.expiry import advance_watermark
from nextcell.stream.settings import EngineSettings

_ERROR_RULE = "error"
_FOLLOW_LABELS = -1.0  # in place of a fixed threshold


@dataclass(frozen=True)
class _Policy:
    model: Model
    target_error: float
    threshold: float
    seed_counts: Floats


class Engine:
    def __init__(self, settings: EngineSettings, model: Model | None = None) -> None:
        self.settings = settings
        self._retention = settings.retention_span
        self._policy: _Policy | None = None
        if model is not None:
            self.use(model)

    @property
    def model(self) -> Model | None:
        return self._policy.model if self._policy else None

    @property
    def target_error(self) -> float | None:
        return self._policy.target_error if self._policy else self.settings.target_error

    def use(self, model: Model) -> None:
        """Takes effect with the next step. Any thread may call it."""
        target_error = self.settings.target_error or model.manifest.target_error
        threshold = _FOLLOW_LABELS
        if self.settings.fixed_threshold:
            threshold = model.manifest.certificate(target_error).threshold or CLOSED
        self._policy = _Policy(model, target_error, threshold, np.array(model.manifest.seed_counts))

    def step(self, events: EventBatch, state: State) -> Step:
        """Leaves `state` as it is."""
        return self.step_all([(events, state)])[0]

    def step_all(self, partitions: Sequence[tuple[EventBatch, State]]) -> list[Step]:
        """One step for each of several partitions, with one call of the model."""
        policy = self._policy
        moves = [advance(e, state.devices, state.partition.epoch, self._retention) for e, state in partitions]
        windows = Windows.join([move.windows for move in moves])
        prediction = policy.model.predict(windows) if policy else Prediction.blank(len(windows))
        steps, done = [], 0
        for (events, state), move in zip(partitions, moves, strict=True):
            steps.append(_conclude(events, state, move, prediction[done : done + len(move.windows)], policy))
            done += len(move.windows)
        return steps


def _conclude(
    events: EventBatch, state: State, move: Advance, prediction: Prediction, policy: _Policy | None
) -> Step:
    windows = move.windows
    rules, threshold, version = state.partition.rules, CLOSED, 0
    rule: Floats = np.empty(0)
    trained_on = np.zeros(len(windows), bool)
    if policy:
        threshold, version = policy.threshold, policy.model.version
        rule = resume(rules.get(_ERROR_RULE), policy.seed_counts, version, policy.target_error)
        rules = rules | {_ERROR_RULE: rule}
        trained_on = policy.model.was_trained_on(windows)
    cell, length = windows.current_cell, windows.end - windows.start
    arrivals = move.slot, cell, length > 1, trained_on, prediction.guess.copy(), prediction.confidence.copy()
    accepted, earlier, earlier_confidence, right = _decide(
        move.devices.header, arrivals, rule, threshold, version
    )

    labelled = (length > 1) & (earlier != NONE)
    end = windows.end[labelled]
    labels = Labels(
        decided_at=windows.times[end - 2],
        confidence=earlier_confidence[labelled],
        accepted=earlier[labelled] == SENT,
        right=right[labelled],
        ping_pong=(length[labelled] > 2) & (windows.cells[end - 3] == cell[labelled]),
        trained_on=trained_on[labelled],
    )
    known = state.cell_names
    change = State(
        dict(zip(move.device_ids, pack(move.devices), strict=True)),
        {key: name for key, name in events.cell_names().items() if key not in known},
        replace(advance_watermark(state.partition, events), rules=rules),
    )
    names = [known, change.cell_names, policy.model.cell_names if policy else {}]
    return Step(
        decisions=_decisions(events, move, prediction, accepted, _name(prediction.cells, names), policy),
        labels=labels,
        change=change,
        repeats=int(np.count_nonzero(move.fate == fates.REPEAT)),
        already_applied=int(np.count_nonzero(move.fate == fates.APPLIED)),
        abandoned=int(np.count_nonzero((length == 1) & (earlier == SENT))),
        threshold=float(rule[THRESHOLD]) if threshold == _FOLLOW_LABELS else threshold,
    )


@compiled
def _decide(
    header: Records,
    arrivals: tuple[Ints, Ints, Flags, Flags, Ints, Floats],
    rule: Floats,
    threshold: float,
    version: int,
) -> tuple[Flags, Ints, Floats, Flags]:
    """In input order, each arrival first labels its device's open decision, then opens a new one."""
    slot, cell, has_past, trained_on, guess, confidence = arrivals
    accepted = np.empty(len(slot), np.bool_)
    earlier = np.empty(len(slot), np.int64)
    earlier_confidence = np.empty(len(slot), np.float32)
    right = np.empty(len(slot), np.bool_)
    for row in range(len(slot)):
        device = header[slot[row]]
        earlier[row], earlier_confidence[row] = device["decision"], device["confidence"]
        right[row] = device["guess"] == cell[row]
        if len(rule) and has_past[row] and device["guess"] != NO_CELL and not trained_on[row]:
            observe(rule, device["confidence"], not right[row], device["decision"] == SENT, device["model"])
        bar = rule[THRESHOLD] if threshold == _FOLLOW_LABELS else threshold
        accepted[row] = guess[row] != NO_CELL and confidence[row] >= bar
        device["decision"] = SENT if accepted[row] else WITHHELD
        device["guess"] = guess[row]
        device["confidence"] = confidence[row]
        device["model"] = version
    return accepted, earlier, earlier_confidence, right


def _name(cells: Ints, sources: list[dict[int, str]]) -> Texts:
    """A cell comes from a window or from the model, so one of the two knows its id."""
    distinct, place = np.unique(cells, return_inverse=True)
    first, second, third = (source.get for source in sources)
    names = [first(key) or second(key) or third(key) for key in distinct.tolist()]
    return np.array(names, object)[place.reshape(cells.shape)]


def _decisions(
    events: EventBatch,
    move: Advance,
    prediction: Prediction,
    accepted: Flags,
    names: Texts,
    policy: _Policy | None,
) -> Decisions:
    answered = (move.fate == fates.ARRIVAL) | (move.fate == fates.LATE)
    arrived = move.fate[answered] == fates.ARRIVAL
    outcome = np.full(len(arrived), outcomes.LATE, np.uint8)
    without_guess = outcomes.NO_CANDIDATES if policy else outcomes.NO_MODEL
    withheld = np.where(prediction.guess == NO_CELL, without_guess, outcomes.LOW_CONFIDENCE)
    outcome[arrived] = np.where(accepted, outcomes.ACCEPTED, withheld)
    cell_ids = np.full((len(arrived), names.shape[1]), None, object)
    probabilities = np.zeros(cell_ids.shape)
    cell_ids[arrived], probabilities[arrived] = names, prediction.probabilities
    model = policy.model.name if policy else None
    return Decisions(events[answered], move.event_id[answered], outcome, cell_ids, probabilities, model)
