"""Finding the devices that have been idle for longer than the retention.

The engine forgets such a device by itself when it comes back. Removing it earlier only frees memory
and erases its history, and changes no decision unless its next event is itself that far behind.
"""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from nextcell.events.batch import EventBatch
from nextcell.events.device_record import SENT, read_headers
from nextcell.events.state import PartitionRecord, State

# The watermark moves to the earliest time in each run of this many events, so a few wrong clocks
# cannot expire anyone.
_RUN = 64
_SWEEPS_PER_RETENTION = 30


@dataclass(frozen=True)
class Sweep:
    idle: list[str]
    abandoned: int  # their open predictions
    waiting: int  # the open predictions of all other devices


def advance_watermark(record: PartitionRecord, events: EventBatch) -> PartitionRecord:
    times = events.time[events.offset > record.offset]
    if len(times) == 0:
        return record
    times = np.concatenate([np.full(record.run_length, record.run_earliest), times])
    runs, rest = divmod(len(times), _RUN)
    return replace(
        record,
        offset=int(events.offset[-1]),
        watermark=int(times[: runs * _RUN].reshape(runs, _RUN).min(1).max(initial=record.watermark)),
        run_length=rest,
        run_earliest=int(times[-rest:].min()) if rest else 0,
    )


def sweep_is_due(record: PartitionRecord, swept_at: int, retention: int) -> bool:
    return record.watermark - swept_at > retention / _SWEEPS_PER_RETENTION


def sweep(state: State, retention: int) -> Sweep:
    """A device whose last event could still be read again stays, or that event would be applied twice."""
    header, partition = read_headers(list(state.devices.values())), state.partition
    settled = (header["epoch"] < partition.epoch) | (header["offset"] < partition.committed)
    idle = settled & (partition.watermark - header["last_seen"] > retention)
    predicted = header["decision"] == SENT
    idle_devices = list(compress(state.devices, idle.tolist()))
    return Sweep(idle_devices, int((predicted & idle).sum()), int((predicted & ~idle).sum()))
