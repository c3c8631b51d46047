"""The stored form of one device: a fixed header, its cells, then the gaps between its arrivals.

docs/formats.md describes the layout. Any change to it needs a new FORMAT_VERSION and a migration.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nextcell.events.arrays import Codes, Ints, Records, compiled

FORMAT_VERSION = 1
WINDOW = 64  # arrivals kept per device

# The values of `decision` and `prefetch`.
NONE, WITHHELD, SENT = 0, 1, 2

HEADER = np.dtype(
    [
        ("version", "u1"),
        ("decision", "u1"),
        ("prefetch", "u1"),
        ("arrivals", "u1"),
        ("erasure", "<u4"),  # marks the request to forget this device that was known when the window began
        ("epoch", "<u4"),
        ("model", "<u4"),
        ("offset", "<i8"),
        ("last_seen", "<i8"),
        ("arrived_at", "<i8"),
        ("rank", "<u4"),  # of the newest arrival, among those at the same time
        ("late_events", "<u4"),
        ("guess", "<i8"),
        ("confidence", "<f4"),
        ("prefetch_score", "<f4"),
        ("prefetch_site", "<i8"),
        ("prefetch_cell", "<i8"),
        ("prefetch_expiry", "<i8"),
    ]
)
_WORD = 8
_HEADER_WORDS = HEADER.itemsize // _WORD
_LONGEST_VARINT = 9


@dataclass(frozen=True)
class Devices:
    """Unpacked records. Device `d` has its arrivals at `start[d]:end[d]`, oldest first."""

    header: Records
    cells: Ints
    times: Ints
    start: Ints
    end: Ints


def read_headers(records: Sequence[bytes]) -> Records:
    return np.frombuffer(b"".join([record[: HEADER.itemsize] for record in records]), HEADER)


def progress(record: bytes) -> tuple[int, int]:
    """The input epoch and offset last applied, by which two records of a device are ordered."""
    return int.from_bytes(record[8:12], "little"), int.from_bytes(record[16:24], "little", signed=True)


def erasure_marks(requested: Ints) -> Ints:
    """From the times of requests. Never 0, which is the mark of a device that has none."""
    return requested % (2**32 - 1) + 1


def with_erasure_mark(record: bytes, requested: int) -> bytes:
    header = read_headers([record]).copy()
    header["erasure"] = erasure_marks(np.array([requested]))
    return header.tobytes() + record[HEADER.itemsize :]


def unpack(records: Sequence[bytes], room: Ints) -> Devices:
    """Leave `room[d]` free places after each device's arrivals. An empty record is a new device."""
    lengths = np.fromiter(map(len, records), np.int64, len(records))
    data = np.frombuffer(b"".join(records), np.uint8)
    header = np.zeros(len(records), HEADER)
    return Devices(header, *_unpack(data, data.view(np.int64), lengths, room, header, header.view(np.int64)))


def pack(devices: Devices) -> list[bytes]:
    header = devices.header
    data, bounds = _pack(
        header, header.view(np.int64), devices.cells, devices.times, devices.start, devices.end
    )
    packed = data.tobytes()
    return [packed[start:end] for start, end in pairwise(bounds.tolist())]


@compiled
def _unpack(
    data: Codes, words: Ints, lengths: Ints, room: Ints, header: Records, header_words: Ints
) -> tuple[Ints, Ints, Ints, Ints]:
    first_word = (np.cumsum(lengths) - lengths) // _WORD
    start = np.empty(len(header), np.int64)
    end = np.empty(len(header), np.int64)
    size = 0
    for d in range(len(header)):
        if lengths[d]:
            for word in range(_HEADER_WORDS):
                header_words[d * _HEADER_WORDS + word] = words[first_word[d] + word]
        start[d] = size
        end[d] = size + np.int64(header[d]["arrivals"])
        size = end[d] + room[d]
    cells = np.empty(size, np.int64)
    times = np.empty(size, np.int64)
    for d in range(len(header)):
        count = end[d] - start[d]
        if count == 0:
            continue
        stored, window = words[first_word[d] + _HEADER_WORDS :], cells[start[d] : end[d]]
        for arrival in range(count):
            window[arrival] = stored[arrival]
        at = np.uint64((first_word[d] + _HEADER_WORDS + count) * _WORD)
        time = times[end[d] - 1] = header[d]["arrived_at"]
        for arrival in range(end[d] - 2, start[d] - 1, -1):
            for shift in range(0, 7 * _LONGEST_VARINT, 7):
                byte = np.int64(data[at])
                at += np.uint64(1)
                time -= (byte & 127) << shift
                if byte < 128:
                    break
            times[arrival] = time
    return cells, times, start, end


@compiled
def _pack(
    header: Records, header_words: Ints, cells: Ints, times: Ints, start: Ints, end: Ints
) -> tuple[Codes, Ints]:
    counts = np.minimum(end - start, WINDOW)
    most_bytes = counts.sum() * (_WORD + _LONGEST_VARINT) + len(header) * (_HEADER_WORDS + 1) * _WORD
    words = np.empty(most_bytes // _WORD + 1, np.int64)
    data = words.view(np.uint8)
    bounds = np.zeros(len(header) + 1, np.int64)
    for d in range(len(header)):
        count = counts[d]
        header[d]["version"] = FORMAT_VERSION
        header[d]["arrivals"] = count
        header[d]["arrived_at"] = times[end[d] - 1]
        record, window = words[bounds[d] // _WORD :], cells[end[d] - count : end[d]]
        for word in range(_HEADER_WORDS):
            record[word] = header_words[d * _HEADER_WORDS + word]
        for arrival in range(count):
            record[_HEADER_WORDS + arrival] = window[arrival]
        at = np.uint64(bounds[d] + (_HEADER_WORDS + count) * _WORD)
        for arrival in range(end[d] - 1, end[d] - count, -1):
            gap = times[arrival] - times[arrival - 1]
            while gap >= 128:
                data[at] = (gap & 127) | 128
                at += np.uint64(1)
                gap >>= 7
            data[at] = gap
            at += np.uint64(1)
        while at % np.uint64(_WORD):
            data[at] = 0
            at += np.uint64(1)
        bounds[d + 1] = at
    return data[: bounds[-1]], bounds
