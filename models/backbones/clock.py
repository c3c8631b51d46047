"""The hour of day in a model's own time zone."""

from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from nextcell.events.arrays import Floats, Ints
from nextcell.events.settings import SECOND

_QUARTER_HOUR = 900  # clocks change only on these
_DAY = 86400


def time_of_day(times: Ints, timezone: str) -> Floats:
    """As a point on the unit circle.  # [batch, 2]"""
    seconds = times // SECOND
    if timezone != "UTC":
        quarters, quarter = np.unique(seconds // _QUARTER_HOUR, return_inverse=True)
        seconds = seconds + np.array([_utc_offset(q, timezone) for q in quarters.tolist()], np.int64)[quarter]
    angle = (seconds % _DAY).astype(np.float32) * np.float32(2 * np.pi / _DAY)
    return np.stack([np.sin(angle), np.cos(angle)], 1)


@lru_cache(maxsize=2**16)
def _utc_offset(quarter: int, timezone: str) -> int:
    offset = datetime.fromtimestamp(quarter * _QUARTER_HOUR, ZoneInfo(timezone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0
