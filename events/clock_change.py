"""Local times in the hour that comes twice when clocks go back. A file's order of rows tells them apart."""

import numpy as np

from nextcell.events.arrays import Flags, Ints
from nextcell.events.batch import EventBatch
from nextcell.events.keys import keys_of
from nextcell.events.settings import SECOND

FIRST, SECOND_PASS, UNTOLD, MUDDLED = range(4)  # UNTOLD: nothing shows which, and either keeps the order

_JITTER = 60 * SECOND  # of a file that is otherwise in time order
_ONE_CHANGE = 30 * 86400 * SECOND
_MOST_OUT_OF_ORDER = 0.25
_MOST_BETWEEN = 0.05  # of the rows in such a file's repeated hour are other lines


def count_steps(events: EventBatch) -> Ints:
    """How often a device's next row is later, and how often earlier."""
    device = keys_of(events.device_id.tolist())
    order = np.argsort(device, kind="stable")
    steps = np.diff(events.time[order])[np.diff(device[order]) == 0]
    return np.array([(steps > 0).sum(), (steps < 0).sum()])


def passes(events: EventBatch, forwards: int, backwards: int) -> Ints:
    """Of events in file order, read as the first pass, with lines as offsets. The steps are of others."""
    verdict, newest_first = np.full(len(events), MUDDLED), backwards > forwards
    if min(forwards, backwards) > _MOST_OUT_OF_ORDER * (forwards + backwards):
        return verdict
    ordered = np.sort(events.time)
    change = np.searchsorted(ordered[1:][np.diff(ordered) > _ONE_CHANGE], events.time, "right")
    for number in np.unique(change):
        rows = np.flatnonzero(change == number)[:: -1 if newest_first else 1]
        verdict[rows] = _of_one_change(events[rows])
    return verdict


def _of_one_change(events: EventBatch) -> Ints:
    device = keys_of(events.device_id.tolist())
    order = np.argsort(device, kind="stable")
    verdict = np.empty(len(events), np.int64)
    for rows in np.split(order, np.flatnonzero(np.diff(device[order])) + 1):
        verdict[rows] = _in_sequence(np.diff(events.time[rows]) < 0)
    together = np.ptp(events.offset) < len(events) * (1 + _MOST_BETWEEN)
    steps_back = np.diff(events.time) < -_JITTER
    return _in_sequence(steps_back) if together and steps_back.sum() == 1 else verdict


def _in_sequence(steps_back: Flags) -> Ints:
    if (steps := steps_back.sum()) == 1:
        return np.where(np.cumsum(np.r_[False, steps_back]), SECOND_PASS, FIRST)
    return np.full(len(steps_back) + 1, MUDDLED if steps else UNTOLD)
