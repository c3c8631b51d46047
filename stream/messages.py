"""Decisions and dead letters as JSON. Topics and replay files hold the same bytes."""

from collections.abc import Iterator
from typing import Any

import orjson
from xxhash import xxh3_64_hexdigest

from nextcell.events.batch import MAX_RECORD_BYTES, DeadLetter
from nextcell.events.settings import SECOND
from nextcell.stream.decisions import OUTCOMES, Decisions


def predictions(accepted: Decisions) -> list[bytes]:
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
                "model": model,
            }
        )
        for message_id, device, cell, time, best, second, third, confidence, p2, p3 in zip(
            *columns, strict=True
        )
    ]


def abstentions(withheld: Decisions) -> list[bytes]:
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


def _handover_columns(decisions: Decisions) -> Iterator[list[Any]]:
    yield decisions.id.astype(">i8").tobytes().hex(" ", 8).split()
    yield decisions.events.device_id.tolist()
    yield decisions.events.cell_id.tolist()
    yield (decisions.events.time / SECOND).tolist()
