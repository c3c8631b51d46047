"""Decisions, triggers and dead letters as JSON. Topics and replay files hold the same bytes.

Messages are built a column at a time, as msgspec structs, so that no Python code runs for each.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np
import orjson
from msgspec import Struct
from msgspec.json import Encoder
from xxhash import xxh3_64_hexdigest

from nextcell.events.arrays import Ints, Texts
from nextcell.events.batch import MAX_RECORD_BYTES, DeadLetter, EventBatch
from nextcell.events.settings import SECOND
from nextcell.stream import offers
from nextcell.stream.decisions import ACCEPTED, OUTCOMES, Decisions, Step, Triggers
from nextcell.stream.judging import UNSETTLED

KINDS = ("predictions", "abstentions", "triggers")

_encode_lines = Encoder().encode_lines
_REASONS, _OUTCOMES = np.array(OUTCOMES, object), np.array(offers.OUTCOMES, object)
_ACTIONS = np.array(["confirm" if outcome == "arrived" else "cancel" for outcome in offers.OUTCOMES], object)


class Alternative(Struct, gc=False):
    cell_id: str
    probability: float


class Eta(Struct, gc=False):
    p10: float
    p50: float
    p90: float


class Handover(Struct, gc=False):
    id: str
    ue_id: str
    cell_id: str
    timestamp: float


class Prediction(Handover):
    next_cell: str
    confidence: float
    alternatives: tuple[Alternative, ...]
    eta_s: Eta
    model: str


class Abstention(Handover):
    reason: str
    best_guess: str | None
    confidence: float | None
    model: str | None


class Trigger(Handover):
    action: str
    site: str
    expires_at: float


class Prefetch(Trigger):
    needed_by: float
    confidence: float


class Settlement(Trigger):
    outcome: str


@dataclass(frozen=True)
class Messages:
    structs: list[Any]
    events: EventBatch
    rows: Ints  # of the event behind each

    @property
    def lines(self) -> bytes:
        return _encode_lines(self.structs)

    @property
    def values(self) -> list[bytes]:
        return self.lines.split(b"\n")[:-1]

    @property
    def keys(self) -> list[bytes]:
        return list(map(str.encode, self.events.device_id[self.rows].tolist()))

    @property
    def offsets(self) -> Ints:
        return self.events.offset[self.rows]


def of(step: Step) -> dict[str, Messages]:
    """By kind, each in input order."""
    decisions, triggers = step.decisions, step.triggers
    accepted = decisions.outcome == ACCEPTED
    (sent,), (withheld,) = accepted.nonzero(), (~accepted).nonzero()
    return {
        "predictions": Messages(_predictions(decisions, sent) if len(sent) else [], decisions.events, sent),
        "abstentions": Messages(
            _abstentions(decisions, withheld) if len(withheld) else [], decisions.events, withheld
        ),
        "triggers": Messages(_triggers(triggers), triggers.events, triggers.rows),
    }


def _predictions(decisions: Decisions, rows: Ints) -> list[Prediction]:
    cells, chances = decisions.cell_ids[rows].T.tolist(), decisions.probabilities[rows].T.tolist()
    alternatives = list(zip(*map(map, repeat(Alternative), cells[1:], chances[1:]), strict=True))
    if None in cells[-1]:
        alternatives = [
            both if both[-1].cell_id else tuple(a for a in both if a.cell_id) for both in alternatives
        ]
    eta = map(Eta, *decisions.eta[rows].T.tolist())
    handover = _handover(decisions.id[rows], decisions.events, rows, decisions.events.cell_id[rows])
    return list(
        map(Prediction, *handover, cells[0], chances[0], alternatives, eta, repeat(decisions.model or ""))
    )


def _abstentions(decisions: Decisions, rows: Ints) -> list[Abstention]:
    guess, confidence = decisions.cell_ids[rows, 0].tolist(), decisions.probabilities[rows, 0].tolist()
    if None in guess:
        confidence = [chance if cell else None for cell, chance in zip(guess, confidence, strict=True)]
    handover = _handover(decisions.id[rows], decisions.events, rows, decisions.events.cell_id[rows])
    reason = _REASONS[decisions.outcome[rows]].tolist()
    return list(map(Abstention, *handover, reason, guess, confidence, repeat(decisions.model)))


def _triggers(triggers: Triggers) -> list[Trigger]:
    def columns(chosen: Ints, action: Any) -> list[Any]:
        cell, site = triggers.cell_and_site[:, chosen]
        handover = _handover(triggers.id[chosen], triggers.events, triggers.rows[chosen], cell)
        return [*handover, action, site.tolist(), (triggers.expiry[chosen] / SECOND).tolist()]

    is_new = triggers.outcome == UNSETTLED
    prefetches: Iterator[Trigger] = iter(())
    settlements = prefetches
    (new,), (settled,) = is_new.nonzero(), (~is_new).nonzero()
    if len(new):
        needed_by, score = (triggers.needed_by[new] / SECOND).tolist(), triggers.score[new].tolist()
        prefetches = map(Prefetch, *columns(new, repeat("prefetch")), needed_by, score)
    if len(settled):
        outcome = triggers.outcome[settled]
        settlements = map(
            Settlement, *columns(settled, _ACTIONS[outcome].tolist()), _OUTCOMES[outcome].tolist()
        )
    return list(map(next, map((settlements, prefetches).__getitem__, is_new.tolist())))


def _handover(ids: Ints, events: EventBatch, rows: Ints, cell_ids: Texts) -> list[list[Any]]:
    hexadecimal = ids.astype(">i8").tobytes().hex(" ", 8).split()
    return [
        hexadecimal,
        events.device_id[rows].tolist(),
        cell_ids.tolist(),
        (events.time[rows] / SECOND).tolist(),
    ]


def dead_letter(letter: DeadLetter) -> bytes:
    record = letter.record[:MAX_RECORD_BYTES]
    source = {
        name: _text(value) if isinstance(value, str) else value for name, value in letter.source.items()
    }
    return orjson.dumps(
        {
            "id": xxh3_64_hexdigest(orjson.dumps(source) + record),
            "cause": letter.cause,
            "detail": _text(letter.detail),
            "source": source,
            "record": record.decode(errors="backslashreplace"),
            "truncated": len(letter.record) > len(record),
        }
    )


def _text(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="backslashreplace").decode()
