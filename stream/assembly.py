"""From what the engine has worked out for each arrival to the rows of its outputs."""

import numpy as np

from nextcell.events import windows as fates
from nextcell.events.arrays import Codes, Flags, Floats, Ints, compiled
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import NONE, SENT
from nextcell.events.keys import NO_CELL, factorise
from nextcell.events.settings import SECOND
from nextcell.events.windows import Advance, Windows
from nextcell.models.prediction import SHOWN, Prediction
from nextcell.stream.decisions import (
    ACCEPTED,
    LATE,
    LOW_CONFIDENCE,
    NO_CANDIDATES,
    NO_MODEL,
    Decisions,
    Labels,
    Triggers,
)
from nextcell.stream.judging import UNSETTLED, Arrivals, Judged, Prefetched
from nextcell.stream.offers import Offers


class Names:
    """A key comes from the state, the batch, the model or the sites, so one of them knows its id."""

    def __init__(self, stored: dict[int, str], learned: dict[int, str], *others: dict[int, str]) -> None:
        self._stored, self._learned, self._others = stored, learned, (learned, *others)
        self.listed: list[str | None] = []

    def place(self, keys: Ints, keeping: bool = False) -> Ints:
        """In `listed`. With `keeping`, the state learns the names, for use under another model or sites."""
        distinct, place = factorise(keys.ravel())
        names = list(map(self._stored.get, listed := distinct.tolist()))
        if None in names:
            names = [name or self._elsewhere(key, keeping) for name, key in zip(names, listed, strict=True)]
        place += len(self.listed)
        self.listed += names
        return place.reshape(keys.shape)

    def _elsewhere(self, key: int, keeping: bool) -> str | None:
        for source in self._others:
            if name := source.get(key):
                if keeping:
                    self._learned[key] = name
                return name
        return None


def decisions_of(
    move: Advance,
    prediction: Prediction,
    accepted: Flags,
    names: Names,
    model: str | None,
) -> Decisions:
    guesses = prediction.cells, prediction.probabilities, prediction.eta
    rows, outcome, cells, chances, eta = _decided(
        move.fate, guesses, accepted, NO_CANDIDATES if model else NO_MODEL
    )
    places = names.place(cells)
    return Decisions(rows, move.event_id[rows], outcome, places, cells != NO_CELL, chances, eta, model)


@compiled
def _decided(
    fate: Codes, guesses: tuple[Ints, Floats, Floats], accepted: Flags, without_guess: int
) -> tuple[Ints, Codes, Ints, Floats, Floats]:
    rows, arrival = np.flatnonzero((fate == fates.ARRIVAL) | (fate == fates.LATE)), 0
    outcome, cells = np.full(len(rows), LATE, np.uint8), np.zeros((len(rows), SHOWN), np.int64)
    chances, eta = np.zeros(cells.shape), np.zeros(cells.shape)
    for row, event in enumerate(rows):
        if fate[event] == fates.ARRIVAL:
            for column in range(SHOWN):
                cells[row, column], chances[row, column] = (
                    guesses[0][arrival, column],
                    guesses[1][arrival, column],
                )
                eta[row, column] = guesses[2][arrival, column]
            withheld = without_guess if cells[row, 0] == NO_CELL else LOW_CONFIDENCE
            outcome[row] = ACCEPTED if accepted[arrival] else withheld
            arrival += 1
    return rows, outcome, cells, chances, eta


def triggers_of(
    events: EventBatch,
    move: Advance,
    eta: Floats,
    offers: Offers,
    prefetched: Prefetched,
    names: Names,
    min_lead: int,
) -> Triggers:
    offered = offers.site, offers.cell, offers.score, offers.expiry
    numbers, score = _triggered(
        (move.fate, move.event_id, move.previous_id, events.time), offered, prefetched, eta, min_lead
    )
    rows, ids, outcome, expiry, needed_by = numbers[:5]
    cell, site = names.place(numbers[5:], keeping=True)
    return Triggers(rows, ids, outcome, cell, site, expiry, needed_by, score)


@compiled
def _triggered(
    events: tuple[Codes, Ints, Ints, Ints],
    offers: tuple[Ints, Ints, Floats, Ints],
    done: Prefetched,
    eta: Floats,
    min_lead: int,
) -> tuple[Ints, Floats]:
    """An arrival settles its device's earlier prefetch before it sends a new one."""
    (fate, event_id, previous_id, time), (site, cell, score, expiry) = events, offers
    count = done.sent.sum() + (done.outcome != UNSETTLED).sum()
    numbers, scores, at = np.zeros((7, count), np.int64), np.zeros(count), 0
    for arrival, event in enumerate(np.flatnonzero(fate == fates.ARRIVAL)):
        if done.outcome[arrival] != UNSETTLED:
            earlier = done.earlier_expiry[arrival], 0, done.earlier_cell[arrival], done.earlier_site[arrival]
            numbers[:, at] = (event, previous_id[arrival], done.outcome[arrival]) + earlier  # noqa: RUF005
            at += 1
        if done.sent[arrival]:
            needed_by = time[event] + max(int(np.rint(eta[arrival, 0] * SECOND)), min_lead)
            numbers[:, at] = (
                event,
                event_id[event],
                UNSETTLED,
                expiry[arrival],
                needed_by,
                cell[arrival],
                site[arrival],
            )
            scores[at] = score[arrival]
            at += 1
    return numbers, scores


def labels_of(windows: Windows, arrivals: Arrivals, judged: Judged) -> Labels:
    return Labels(*_labelled(windows.cells, windows.start, windows.end, arrivals, judged))


@compiled
def _labelled(
    cells: Ints, start: Ints, end: Ints, arrivals: Arrivals, judged: Judged
) -> tuple[Ints, Floats, Flags, Flags, Flags, Flags]:
    rows = np.flatnonzero(arrivals.has_past & (judged.earlier != NONE))
    ping_pong = (end[rows] - start[rows] > 2) & (cells[np.maximum(end[rows] - 3, 0)] == arrivals.cell[rows])
    decided_at, confidence = arrivals.previous_time[rows], judged.earlier_confidence[rows]
    return (
        decided_at,
        confidence,
        judged.earlier[rows] == SENT,
        judged.right[rows],
        ping_pong,
        arrivals.trained_on[rows],
    )
