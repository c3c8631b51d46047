"""JSON records to events, and back. Kafka topics and JSON Lines files share this code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import polars as pl

from nextcell.events import times
from nextcell.events.arrays import Ints
from nextcell.events.batch import CELL, DEVICE, FIELDS, MAX_ID_LENGTH, MAX_RECORD_BYTES, TIME, EventBatch
from nextcell.events.settings import SECOND

Fault = tuple[str, str]  # cause, detail


@dataclass(frozen=True)
class Decoded:
    events: EventBatch
    faults: dict[int, Fault]  # by position among the records


class _BadRecordError(Exception):
    pass


def missing_field(field: str) -> Fault:
    return "missing_field", f"{field} is missing or empty"


def long_id(field: str) -> Fault:
    return "too_large", f"{field} is longer than {MAX_ID_LENGTH} characters"


def decode(
    values: Sequence[bytes | None],
    offsets: Ints,
    keys: Sequence[bytes | None] | None = None,
    timezone: str = "UTC",
) -> Decoded:
    """Read each record as one event. Where `keys` are given, each must be its record's device."""
    devices: list[str] = []
    cells: list[str] = []
    stamps: list[Any] = []
    faults: dict[int, Fault] = {}
    text_times: dict[int, str] = {}
    for row, value in enumerate(values):
        try:
            if not value or len(value) > MAX_RECORD_BYTES:
                raise _size_error(value)
            record = orjson.loads(value)
            device, cell, stamp = record[DEVICE], record[CELL], record[TIME]
            if type(device) is not str or not 0 < len(device) <= MAX_ID_LENGTH:
                device = _as_id(device, DEVICE)
            if type(cell) is not str or not 0 < len(cell) <= MAX_ID_LENGTH:
                cell = _as_id(cell, CELL)
            if keys is not None and keys[row] != device.encode():
                raise _BadRecordError("wrong_key", f"the key is not {DEVICE}, so its window could be split")
            if type(stamp) is not float and type(stamp) is not int:
                text_times[row], stamp = _as_time_text(stamp), 0
        except _BadRecordError as error:
            faults[row] = error.args
        except orjson.JSONDecodeError as error:
            faults[row] = "not_json", f"the record is not one whole JSON object: {error.msg}"
        except KeyError as error:
            faults[row] = missing_field(error.args[0])
        except TypeError:
            faults[row] = "not_json", f"the record is not an object with {', '.join(FIELDS)}"
        else:
            devices.append(device)
            cells.append(cell)
            stamps.append(stamp)
            continue
        devices.append("")
        cells.append("")
        stamps.append(0)

    time = times.from_numbers(np.array(stamps, np.float64))
    if text_times:
        time[list(text_times)] = times.from_texts(pl.Series(list(text_times.values())), timezone)
    for row in np.flatnonzero(times.unusable(time)).tolist():
        faults[row] = times.fault(time[row], text_times.get(row, stamps[row]))
    events = EventBatch.of(devices, cells, time, offsets)
    if faults:
        events = events[np.delete(np.arange(len(events)), list(faults))]
    return Decoded(events, dict(sorted(faults.items())))


def encode(events: EventBatch) -> list[bytes]:
    columns = events.device_id.tolist(), events.cell_id.tolist(), (events.time / SECOND).tolist()
    return [
        orjson.dumps({DEVICE: device, CELL: cell, TIME: time})
        for device, cell, time in zip(*columns, strict=True)
    ]


def _size_error(value: bytes | None) -> _BadRecordError:
    if not value:
        return _BadRecordError("empty", "the record has no value")
    return _BadRecordError("too_large", f"the record has {len(value)} bytes; the limit is {MAX_RECORD_BYTES}")


def _as_id(value: object, field: str) -> str:
    if type(value) is int:
        return str(value)
    if value is None or value == "":
        raise _BadRecordError(*missing_field(field))
    if type(value) is str:
        raise _BadRecordError(*long_id(field))
    raise _BadRecordError("bad_id", f"{field} is neither text nor a 64-bit integer")


def _as_time_text(value: object) -> str:
    if value is None or value == "":
        raise _BadRecordError(*missing_field(TIME))
    if type(value) is not str:
        raise _BadRecordError("bad_time", f"{TIME} is neither a number nor text")
    return value.strip()
