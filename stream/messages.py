"""Decisions, triggers and dead letters as JSON. Topics and replay files hold the same bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from nextcell.events.arrays import Ints
from nextcell.events.batch import MAX_RECORD_BYTES, DeadLetter, EventBatch
from nextcell.events.settings import SECOND
from nextcell.stream import offers
from nextcell.stream.decisions import ACCEPTED, OUTCOMES, Decisions, Step, Triggers
from nextcell.stream.judging import UNSETTLED

KINDS = ("predictions", "abstentions", "triggers")


@dataclass(frozen=True)
class Messages:
    values: list[bytes]
    causes: EventBatch  # the event behind each

    @property
    def keys(self) -> list[bytes]:
        return list(map(str.encode, self.causes.device_id.tolist()))


def of(step: Step) -> dict[str, Messages]:
    """By kind, each in input order."""
    accepted = step.decisions.outcome == ACCEPTED
    sent, withheld = step.decisions[accepted], step.decisions[~accepted]
    return {
        "predictions": Messages(_predictions(sent), sent.events),
        "abstentions": Messages(_abstentions(withheld), withheld.events),
        "triggers": Messages(_triggers(step.triggers), step.triggers.events),
    }


def _predictions(accepted: Decisions) -> list[bytes]:
    model, dumps = accepted.model, orjson.dumps
    columns = *_handover_columns(accepted), *accepted.cell_ids.T.tolist(), *accepted.probabilities.T.tolist()
    return [
        dumps(
            {
                "id": message_id,
                "ue_id": device,
                "cell_id": cell,
                "timestamp": time,
                "next_cell": best,
                "confidence": confidence,
                "alternatives": [
                    {"cell_id": second, "probability": p2},
                    {"cell_id": third, "probability": p3},
                ]
                if third
                else [{"cell_id": second, "probability": p2}]
                if second
                else [],
                "eta_s": {"p10": p10, "p50": p50, "p90": p90},
                "model": model,
            }
        )
        for message_id, device, cell, time, best, second, third, confidence, p2, p3, p10, p50, p90 in zip(
            *columns, *accepted.eta.T.tolist(), strict=True
        )
    ]


def _abstentions(withheld: Decisions) -> list[bytes]:
    model, dumps = withheld.model, orjson.dumps
    guesses = (
        withheld.outcome.tolist(),
        withheld.cell_ids[:, 0].tolist(),
        withheld.probabilities[:, 0].tolist(),
    )
    return [
        dumps(
            {
                "id": message_id,
                "ue_id": device,
                "cell_id": cell,
                "timestamp": time,
                "reason": OUTCOMES[outcome],
                "best_guess": best,
                "confidence": confidence if best else None,
                "model": model,
            }
        )
        for message_id, device, cell, time, outcome, best, confidence in zip(
            *_handover_columns(withheld), *guesses, strict=True
        )
    ]


def _triggers(triggers: Triggers) -> list[bytes]:
    events, dumps, outcomes = triggers.events, orjson.dumps, offers.OUTCOMES
    times = (
        (moments / SECOND).tolist() for moments in (events.time, events.time + triggers.lead, triggers.expiry)
    )
    return [
        dumps(
            {
                "id": message_id,
                "action": "prefetch",
                "ue_id": device,
                "cell_id": cell,
                "site": site,
                "timestamp": time,
                "needed_by": needed_by,
                "expires_at": expiry,
                "confidence": score,
            }
            if outcome == UNSETTLED
            else {
                "id": message_id,
                "action": "confirm" if outcome == offers.ARRIVED else "cancel",
                "ue_id": device,
                "cell_id": cell,
                "site": site,
                "timestamp": time,
                "expires_at": expiry,
                "outcome": outcomes[outcome],
            }
        )
        for message_id, outcome, device, cell, site, time, needed_by, expiry, score in zip(
            _hexadecimal(triggers.id),
            triggers.outcome.tolist(),
            events.device_id.tolist(),
            *triggers.cell_and_site.tolist(),
            *times,
            triggers.score.tolist(),
            strict=True,
        )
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
            "detail": letter.detail,
            "source": source,
            "record": record.decode(errors="backslashreplace"),
            "truncated": len(letter.record) > len(record),
        }
    )


def _text(name: str) -> str:
    """A file's name need not be valid Unicode."""
    return name.encode(errors="backslashreplace").decode()


def _hexadecimal(ids: Ints) -> list[str]:
    return ids.astype(">i8").tobytes().hex(" ", 8).split()


def _handover_columns(decisions: Decisions) -> Iterator[list[Any]]:
    yield _hexadecimal(decisions.id)
    yield decisions.events.device_id.tolist()
    yield decisions.events.cell_id.tolist()
    yield (decisions.events.time / SECOND).tolist()
