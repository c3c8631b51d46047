"""The stored form of one device: a fixed header, its cells, then the gaps between its arrivals.

Every few moves, a device's whole window is packed as a snapshot. Its record, which changes with each event,
has the same layout but only the arrivals since then, so a move writes a quarter of the bytes.
docs/formats.md describes the layout. Any change to it needs a new FORMAT_VERSION and a migration.
"""

from collections.abc import Sequence
from io import BytesIO
from itertools import compress
from typing import NamedTuple

import numpy as np

from nextcell.events.arrays import Codes, Flags, Ints, Records, compiled, inlined

FORMAT_VERSION = 1
WINDOW = 64  # arrivals kept per device
SNAPSHOT_EVERY = 8  # moves
OUTDATED = -SNAPSHOT_EVERY  # in place of a snapshot's moves, so that a new one is due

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
        ("moves", "<i8"),  # arrivals since the window began, which say where a record joins its snapshot
    ]
)
_WORD = 8
_HEADER_WORDS = HEADER.itemsize // _WORD
_LONGEST_VARINT = 9


class Devices(NamedTuple):
    """Unpacked records. Device `d` has its arrivals at `start[d]:end[d]`, oldest first."""

    header: Records
    cells: Ints
    times: Ints
    start: Ints
    end: Ints
    snapshot_moves: Ints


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


def unpack(records: Sequence[bytes], snapshots: Sequence[bytes], room: Ints) -> Devices:
    """Leave `room[d]` free places after each device's arrivals. An empty record is a new device.

    So is a record whose snapshot is lost, so that reading its input again can rebuild the window.
    """
    both = [*records, *snapshots]
    lengths = np.fromiter(map(len, both), np.int64, len(both))
    data, header = np.frombuffer(b"".join(both), np.uint8), np.zeros(len(both), HEADER)
    return Devices(header[: len(records)], *_unpack(data, lengths, room, header, header.view(np.int64)))


def pack(devices: Devices, ids: Sequence[Sequence[str]]) -> list[tuple[dict[str, bytes], dict[str, bytes]]]:
    """For each run of ids: the devices' records, and the snapshots that are due."""
    data, lengths, is_due = _pack(devices, devices.header.view(np.int64))
    packed, due = map(BytesIO(data.data).read, lengths.tolist()), iter(is_due.tolist())
    records = [dict(zip(run, packed, strict=False)) for run in ids]
    snapshots = [dict(zip(compress(run, due), packed, strict=False)) for run in ids]
    return list(zip(records, snapshots, strict=True))


@compiled
def _unpack(
    data: Codes, lengths: Ints, room: Ints, header: Records, header_words: Ints
) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    words, first_word, devices = data.view(np.int64), (np.cumsum(lengths) - lengths) // _WORD, len(room)
    for row in range(len(lengths)):
        for word in range(_HEADER_WORDS if lengths[row] else 0):
            header_words[row * _HEADER_WORDS + word] = words[first_word[row] + word]
    start, end, snapshot_moves = np.empty((3, devices), np.int64)
    size = 0
    for d in range(devices):
        record, snapshot = header[d], header[devices + d]
        since, snapshot_moves[d] = record["moves"] - snapshot["moves"], snapshot["moves"]
        if not (0 <= since <= record["arrivals"] and record["erasure"] == snapshot["erasure"]):
            snapshot_moves[d], snapshot["arrivals"] = OUTDATED if snapshot["moves"] else 0, 0
            if record["moves"] > record["arrivals"]:
                header_words[d * _HEADER_WORDS : (d + 1) * _HEADER_WORDS] = 0
            since = record["moves"]
        start[d], end[d] = size, size + max(snapshot["arrivals"] + since, np.int64(record["arrivals"]))
        size = end[d] + room[d]
    cells, times = np.empty(size, np.int64), np.empty(size, np.int64)
    for d in range(devices):
        since = header[d]["moves"] - snapshot_moves[d]
        _read(data, words, first_word[devices + d], header[devices + d], cells, times, end[d] - since)
        _read(data, words, first_word[d], header[d], cells, times, end[d])
        start[d] = max(start[d], end[d] - WINDOW)
    return cells, times, start, end, snapshot_moves


@inlined
def _read(
    data: Codes, words: Ints, first_word: int, header: np.void, cells: Ints, times: Ints, end: int
) -> None:
    """The arrivals of a record or a snapshot, into the places before `end`."""
    count, time = int(header["arrivals"]), header["arrived_at"]
    if count == 0:
        return
    stored, window = words[first_word + _HEADER_WORDS :], cells[end - count : end]
    for arrival in range(count):
        window[arrival] = stored[arrival]
    at, times[end - 1] = np.uint64((first_word + _HEADER_WORDS + count) * _WORD), time
    for arrival in range(end - 2, end - count - 1, -1):
        for shift in range(0, 7 * _LONGEST_VARINT, 7):
            byte = np.int64(data[at])
            at += np.uint64(1)
            time -= (byte & 127) << shift
            if byte < 128:
                break
        times[arrival] = time


@compiled
def _pack(devices: Devices, header_words: Ints) -> tuple[Codes, Ints, Flags]:
    """All records, then the snapshots; the length of each; and which devices have a new snapshot."""
    header, cells, times, start, end, snapshot_moves = devices
    counts = header["moves"] - snapshot_moves
    is_due = counts >= SNAPSHOT_EVERY
    due = np.flatnonzero(is_due)
    counts[due] = 0
    counts = np.concatenate((counts, end[due] - start[due]))
    most_bytes = counts.sum() * (_WORD + _LONGEST_VARINT) + len(counts) * (_HEADER_WORDS + 1) * _WORD
    words, lengths, size = np.empty(most_bytes // _WORD + 1, np.int64), np.empty(len(counts), np.int64), 0
    data = words.view(np.uint8)
    for row, count in enumerate(counts):
        d = row if row < len(header) else due[row - len(header)]
        header[d]["version"] = FORMAT_VERSION
        header[d]["arrivals"] = count
        header[d]["arrived_at"] = times[end[d] - 1]
        record, window = words[size // _WORD :], cells[end[d] - count : end[d]]
        for word in range(_HEADER_WORDS):
            record[word] = header_words[d * _HEADER_WORDS + word]
        for arrival in range(count):
            record[_HEADER_WORDS + arrival] = window[arrival]
        at = np.uint64(size + (_HEADER_WORDS + count) * _WORD)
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
        lengths[row] = np.int64(at) - size
        size += lengths[row]
    return data[:size], lengths, is_due
