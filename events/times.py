"""The rules for reading a time, the same for files, topics and options."""

import time
from datetime import UTC, datetime

import numpy as np
import polars as pl

from nextcell.events.arrays import Flags, Floats, Ints
from nextcell.events.errors import NextcellError
from nextcell.events.settings import SECOND

UNREADABLE = -1
CLOCK_SKEW = 600 * SECOND
_LATEST = 9e18  # keeps the cast to int64 exact in sign
# Each unit takes over where the one before it would reach the year 5138.
_UNIT_ENDS = np.array([1e11, 1e14, 1e17])
_COULD_BE_THOUSANDS = r"^\d{1,3},\d{3}$"
_ROUNDED_BY_SPREADSHEET = r"^\d(\.\d{1,6})?E\+\d+$"
_MICROSECONDS_PER_UNIT = np.array([1e6, 1e3, 1.0, 1e-3])


def from_numbers(numbers: Floats) -> Ints:
    """Read Unix seconds, ms, us or ns, told apart by their size."""
    readable = np.isfinite(numbers) & (numbers >= 0)
    numbers = np.where(readable, numbers, 0)
    scaled = numbers * _MICROSECONDS_PER_UNIT[np.searchsorted(_UNIT_ENDS, numbers, side="right")]
    return np.where(readable, np.minimum(np.rint(scaled), _LATEST).astype(np.int64), UNREADABLE)


def from_texts(texts: pl.Series, timezone: str) -> Ints:
    """Read numbers and ISO 8601. A local time that a clock change skips or repeats is unreadable."""
    if texts.str.contains(",", literal=True).any():
        decimal_comma = ~texts.str.contains(_COULD_BE_THOUSANDS).fill_null(True)
        texts = texts.str.replace(",", ".", literal=True).zip_with(decimal_comma, texts)
    numbers = texts.cast(pl.Float64, strict=False)
    times = from_numbers(numbers.to_numpy())
    times[texts.str.contains(_ROUNDED_BY_SPREADSHEET).fill_null(False).to_numpy()] = UNREADABLE
    dated = (numbers.is_null() & texts.is_not_null()).to_numpy()
    if dated.any():
        iso = (
            texts.filter(dated)
            .str.to_uppercase()
            .str.replace(r"^([\d-]{10}) ", "${1}T")
            .str.replace(r"^([\d-]{10})$", "${1}T00:00")
            .str.replace(r"(T\d\d?:\d\d)($|[Z+-])", "${1}:00${2}")
        )
        zoned = iso.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="us", strict=False)
        local = iso.str.to_datetime("%Y-%m-%dT%H:%M:%S%.f", time_unit="us", strict=False)
        placed = local.dt.replace_time_zone(timezone, ambiguous="null", non_existent="null")
        parsed = zoned.dt.epoch("us").fill_null(placed.dt.epoch("us")).fill_null(UNREADABLE)
        times[dated] = np.maximum(parsed.to_numpy(), UNREADABLE)
    return times


def unusable(times: Ints) -> Flags:
    return (times < 0) | (times > int(time.time() * SECOND) + CLOCK_SKEW)


def fault(reading: int, original: object) -> tuple[str, str]:
    """The cause and the detail for a time that is `unusable`."""
    shown = str(original)[:40]
    if reading == UNREADABLE:
        return "bad_time", f'timestamp "{shown}" is not Unix time or one ISO 8601 moment since 1970'
    return "future_time", f'timestamp "{shown}" is in the future'


def parse_option(text: str, option: str, timezone: str) -> int:
    reading = int(from_texts(pl.Series([text.strip()]), timezone)[0])
    if reading == UNREADABLE:
        raise NextcellError(f'{option} "{text}" is not a time; write Unix seconds or 2024-06-10T08:00:00Z')
    return reading


def iso(moment: int) -> str:
    return datetime.fromtimestamp(moment // SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
