"""Events plus stored devices to windows. Training, replay and the worker all come through here."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, repeat
from typing import Self

import numpy as np

from nextcell.events.arrays import Codes, Flags, Ints, Records, compiled, inlined
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import NONE, WINDOW, Devices, unpack
from nextcell.events.keys import keys_of, mix
from nextcell.events.settings import FOREVER, SECOND

# What became of an event. APPLIED: its offset is already in the window, from before a restart.
ARRIVAL, REPEAT, LATE, APPLIED = range(4)

_DAY = 86400 * SECOND
_NEVER_THIS_LATE = 30 * _DAY


@dataclass(frozen=True)
class Windows:
    """Row `r` is a device's arrivals `start[r]:end[r]` of the flat arrays; the last is where it is now."""

    cells: Ints
    times: Ints
    device: Ints  # the key of the device's id
    start: Ints
    end: Ints

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, rows: slice | Ints | Flags) -> Self:
        return type(self)(self.cells, self.times, self.device[rows], self.start[rows], self.end[rows])

    def split(self, size: int) -> Iterator[Self]:
        return (self[start : start + size] for start in range(0, len(self), size))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        shift = np.repeat(np.cumsum([0] + [len(part.cells) for part in parts[:-1]]), list(map(len, parts)))
        return cls(
            np.concatenate([part.cells for part in parts]),
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.device for part in parts]),
            np.concatenate([part.start for part in parts]) + shift,
            np.concatenate([part.end for part in parts]) + shift,
        )

    @property
    def arrived_at(self) -> Ints:
        return self.times[self.end - 1]

    @property
    def current_cell(self) -> Ints:
        return self.cells[self.end - 1]

    @property
    def previous_cell(self) -> Ints:
        return np.where(self.end - self.start > 1, self.cells[self.end - 2], 0)


@dataclass(frozen=True)
class Advance:
    """A batch applied to copies of its devices."""

    device_ids: list[str]
    new_devices: list[str]  # those that had no record
    devices: Devices
    fate: Codes  # per event
    event_id: Ints  # per event; meaningful for arrivals and late events
    windows: Windows  # one row per arrival, in input order
    slot: Ints  # per arrival: its place in `devices`
    previous_id: Ints  # per arrival: the id of its device's arrival before, if there is one


def advance(
    events: EventBatch, records: Mapping[str, bytes], epoch: int, retention: int, watermark: int = FOREVER
) -> Advance:
    """`watermark` is the time that the other traffic has reached."""
    slots = defaultdict[str, int](count().__next__)
    slot = np.fromiter(map(slots.__getitem__, events.device_id.tolist()), np.int64, len(events))
    device_ids = list(slots)
    devices = unpack(list(map(records.get, device_ids, repeat(b""))), np.bincount(slot))
    new_devices = list(compress(device_ids, (devices.end == devices.start).tolist()))
    device = keys_of(device_ids)[slot]
    fate, event_id, start, end, previous_id = _append(
        (slot, device, events.cell, events.time, events.offset),
        (devices.header, devices.cells, devices.times, devices.start, devices.end),
        epoch,
        retention,
        watermark,
    )
    arrived = fate == ARRIVAL
    windows = Windows(devices.cells, devices.times, device[arrived], start, end)
    return Advance(device_ids, new_devices, devices, fate, event_id, windows, slot[arrived], previous_id)


@compiled
def _append(
    events: tuple[Ints, Ints, Ints, Ints, Ints],
    devices: tuple[Records, Ints, Ints, Ints, Ints],
    epoch: int,
    retention: int,
    watermark: int,
) -> tuple[Codes, Ints, Ints, Ints, Ints]:
    slot, device_key, cell, time, offset = events
    header, cells, times, start, end = devices
    fate = np.empty(len(slot), np.uint8)
    event_id = np.zeros(len(slot), np.int64)
    row_start = np.empty(len(slot), np.int64)
    row_end = np.empty(len(slot), np.int64)
    previous_id = np.zeros(len(slot), np.int64)
    rows = 0
    for e in range(len(slot)):
        d = slot[e]
        device = header[d]
        known = end[d] > start[d]
        if known and device["epoch"] == epoch and offset[e] <= device["offset"]:
            fate[e] = APPLIED
            continue
        is_stray = False
        if known and device["epoch"] != epoch:
            # The input has started over. If this event is in the window, so are those that will follow it.
            before = _length_before(cells[start[d] : end[d]], times[start[d] : end[d]], cell[e], time[e])
            is_stray = before < 0
            if 0 <= before < end[d] - start[d]:
                end[d], known, device["last_seen"] = start[d] + before, before > 0, time[e]
                device["decision"] = device["prefetch"] = NONE
                device["rank"] = (times[start[d] : end[d]] == times[end[d] - 1]).sum() - 1 if known else 0
        newest = times[end[d] - 1] if known else 0
        had_wrong_clock = newest - time[e] > _NEVER_THIS_LATE and newest - _DAY > watermark
        if known and (had_wrong_clock or time[e] - device["last_seen"] > retention):
            known, start[d], device["late_events"], device["last_seen"] = False, end[d], 0, 0
        if not (known and is_stray):
            device["epoch"], device["offset"] = epoch, offset[e]
        device["last_seen"] = max(device["last_seen"], time[e])
        if known and cell[e] == cells[end[d] - 1]:
            fate[e] = REPEAT
            continue
        if known and time[e] < times[end[d] - 1]:
            fate[e] = LATE
            device["late_events"] += 1
            rank = -np.int64(device["late_events"])
        else:
            fate[e] = ARRIVAL
            if known:
                previous_id[rows] = _id_of(
                    device_key[e], cells[end[d] - 1], times[end[d] - 1], device["rank"]
                )
            rank = np.int64(device["rank"]) + 1 if known and time[e] == times[end[d] - 1] else np.int64(0)
            device["rank"] = rank
            cells[end[d]] = cell[e]
            times[end[d]] = time[e]
            end[d] += 1
            row_start[rows] = max(start[d], end[d] - WINDOW)
            row_end[rows] = end[d]
            rows += 1
        event_id[e] = _id_of(device_key[e], cell[e], time[e], rank)  # type: ignore[arg-type]
    return fate, event_id, row_start[:rows], row_end[:rows], previous_id[:rows]


@inlined
def _length_before(cells: Ints, times: Ints, cell: int, time: int) -> int:
    """Of a window, as it was when this event came. -1 if the event is late, and was never part of it."""
    for place in range(len(cells)):
        if times[place] == time and cells[place] == cell:
            return place
        if times[place] > time:
            was_repeat = place > 0 and cells[place - 1] == cell
            return place if was_repeat or (place == 0 and len(cells) == WINDOW) else -1
    return len(cells)


@inlined
def _id_of(device: int, cell: int, time: int, rank: int) -> int:
    return mix(mix(mix(device, cell), time), rank)
