"""Finding the devices that have been idle for longer than the retention.

The engine forgets such a device by itself when it comes back. Removing it earlier only frees memory
and erases its history, and changes no decision unless its next event is itself that far behind.
"""

from dataclasses import dataclass, replace

import numpy as np

from nextcell.events.arrays import Ints, Texts, compiled
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import SENT
from nextcell.events.state import PartitionRecord, State

# The watermark moves to the earliest time in each run of this many events, so a few wrong clocks
# cannot expire anyone.
_RUN = 64
_NAMES_NOT_WORTH_A_SEARCH = 50_000
_WINDOWS_AT_ONCE = 10_000
_SWEEPS_PER_RETENTION = 30


@dataclass(frozen=True)
class Sweep:
    idle: list[str]
    unused_cells: list[int]  # whose names no window needs
    is_complete: bool  # no idle device had to stay
    abandoned: int  # their open predictions
    waiting: int  # the open predictions of all other devices


def with_watermark(state: State, events: EventBatch) -> State:
    """The same devices and names, with the partition's record as these events leave it."""
    record = state.partition
    if len(events) == 0 or events.offset[-1] <= record.offset:
        return state
    watermark, length, earliest = _run_on(
        events.time, events.offset, (record.offset, record.watermark, record.run_length, record.run_earliest)
    )
    record = replace(
        record, offset=int(events.offset[-1]), watermark=watermark, run_length=length, run_earliest=earliest
    )
    return State(state.devices, state.cell_names, record)


@compiled
def _run_on(times: Ints, offsets: Ints, before: tuple[int, int, int, int]) -> tuple[int, int, int]:
    applied, watermark, length, earliest = before
    for row, time in enumerate(times):
        if offsets[row] > applied:
            earliest, length = min(earliest, time) if length else time, length + 1
            if length == _RUN:
                watermark, length, earliest = max(watermark, earliest), 0, 0
    return watermark, length, earliest


def sweep_is_due(record: PartitionRecord, swept_at: int, retention: int) -> bool:
    return record.watermark - swept_at > retention / _SWEEPS_PER_RETENTION


def sweep(state: State, retention: int) -> Sweep:
    """A device whose last event could still be read again stays, or that event would be applied twice."""
    (ids, header), partition = state.devices.listed(), state.partition
    settled = (header["epoch"] < partition.epoch) | (header["offset"] < partition.committed)
    overdue = partition.watermark - header["last_seen"] > retention
    idle = settled & overdue
    predicted = header["decision"] == SENT
    return Sweep(
        ids[idle].tolist(),
        _unused_cells(state, ids),
        bool((idle == overdue).all()),
        int((predicted & idle).sum()),
        int((predicted & ~idle).sum()),
    )


def _unused_cells(state: State, ids: Texts) -> list[int]:
    """Searched for only when the names are many, and outnumber the devices."""
    if len(state.cell_names) <= max(_NAMES_NOT_WORTH_A_SEARCH, len(state.devices)):
        return []
    unused = set(state.cell_names)
    for start in range(0, len(ids), _WINDOWS_AT_ONCE):
        devices = state.devices.windows(ids[start : start + _WINDOWS_AT_ONCE].tolist())
        used = devices.cells, devices.header["prefetch_site"], devices.header["prefetch_cell"]
        unused.difference_update(np.unique(np.concatenate(used)).tolist())
    return list(unused)
