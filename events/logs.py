"""Reading log files into one time-ordered batch, and writing one."""

import gzip
import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from nextcell.events import tables
from nextcell.events.arrays import Ints
from nextcell.events.batch import CELL, DEVICE, FIELDS, TIME, DeadLetter, EventBatch
from nextcell.events.decode import Decoded, decode, encode
from nextcell.events.errors import NextcellError
from nextcell.events.settings import SECOND, LogSettings

_JSON_LINES = {".jsonl", ".ndjson", ".json"}
_WRITABLE = _JSON_LINES | {".csv"}
_PIECE_CHARACTERS = 16 * 2**20


@dataclass(frozen=True)
class Log:
    events: EventBatch
    dead_letters: list[DeadLetter]


@dataclass(frozen=True)
class _Piece:
    decoded: Decoded
    lines: Ints  # of each row
    record: Callable[[int], bytes]  # the text of a row


def read_logs(paths: Sequence[Path], settings: LogSettings) -> Log:
    pieces = list(read_pieces(paths, settings))
    if not any(len(piece.events) for piece in pieces):
        raise NextcellError(f"there are no events in {', '.join(map(str, paths))}")
    letters = [letter for piece in pieces for letter in piece.dead_letters]
    return Log(EventBatch.join([piece.events for piece in pieces]), letters)


def read_pieces(paths: Sequence[Path], settings: LogSettings) -> Iterator[Log]:
    """The files in parts of bounded size, in their own order. Bad rows become dead letters."""
    for path in paths:
        rows = bad = 0
        with explaining_failures(path):
            for piece in _pieces_of(path, settings):
                faults = piece.decoded.faults
                rows, bad = rows + len(piece.lines), bad + len(faults)
                if bad > rows / 2:
                    raise _misread(path, piece, f"{bad:,} of {rows:,} rows are bad")
                letters = [
                    DeadLetter(*fault, {"file": str(path), "line": int(piece.lines[row])}, piece.record(row))
                    for row, fault in faults.items()
                ]
                yield Log(piece.decoded.events, letters)


def read_tables(path: Path, fields: Sequence[str], encoding: str) -> Iterator[tables.Table]:
    if _kind(path) == ".parquet":
        return tables.from_parquet(path, fields)
    return tables.from_csv(path, fields, _texts_of(path, encoding))


@contextmanager
def explaining_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, pl.exceptions.PolarsError) as error:
        reason = getattr(error, "strerror", None) or str(error).splitlines()[0]
        raise NextcellError(f"cannot read {path}: {reason}") from error


def write_log(path: Path, batches: Iterable[EventBatch]) -> int:
    if _kind(path) not in _WRITABLE:
        raise NextcellError(f"{path}: name the file .csv or .jsonl, with .gz after it if you like")
    written = 0
    with _open(path, "wb") as file:
        for batch in filter(len, batches):
            if _kind(path) in _JSON_LINES:
                file.write(b"\n".join(encode(batch)) + b"\n")
            else:
                ids = {DEVICE: batch.device_id.tolist(), CELL: batch.cell_id.tolist()}
                rows = pl.DataFrame({**ids, TIME: batch.time / SECOND})
                file.write(rows.write_csv(include_header=not written).encode())
            written += len(batch)
    return written


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _open(path: Path, mode: str) -> IO[bytes]:
    opener: Callable[..., IO[bytes]] = gzip.open if path.suffix.lower() == ".gz" else open  # type: ignore[assignment]
    return opener(path, mode)


def _misread(path: Path, piece: _Piece, extent: str) -> NextcellError:
    faults = piece.decoded.faults
    cause, _ = Counter(cause for cause, _ in faults.values()).most_common(1)[0]
    row, detail = next((row, fault[1]) for row, fault in faults.items() if fault[0] == cause)
    return NextcellError(f"{path} line {piece.lines[row]}: {detail} ({extent})")


def _pieces_of(path: Path, settings: LogSettings) -> Iterator[_Piece]:
    if _kind(path) in _JSON_LINES:
        for first_line, text in _texts_of(path, settings.encoding):
            yield _decode_json_lines(first_line, text, settings.timezone)
        return
    for table in read_tables(path, FIELDS, settings.encoding):
        yield _Piece(tables.to_events(table, settings.timezone), table.lines, table.record)


def _texts_of(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Runs of whole lines, each with the number of its first line."""
    line = 1
    with io.TextIOWrapper(_open(path, "rb"), encoding, errors="replace") as file:
        text = file.read(_PIECE_CHARACTERS).removeprefix("\ufeff")
        if not text.strip():
            raise NextcellError(f"{path} is empty")
        while text:
            text += file.readline()
            yield line, text
            line, text = line + text.count("\n"), file.read(_PIECE_CHARACTERS)


def _decode_json_lines(first_line: int, text: str, timezone: str) -> _Piece:
    filled = {n: line for n, line in enumerate(text.encode().split(b"\n"), first_line) if line.strip()}
    lines, records = np.array(list(filled), np.int64), list(filled.values())
    garbled = {row for row, record in enumerate(records) if b"\xef\xbf\xbd" in record}  # U+FFFD
    values = [None if row in garbled else record for row, record in enumerate(records)]
    decoded = decode(values, lines, timezone=timezone)
    decoded.faults.update(dict.fromkeys(garbled, tables.BAD_ENCODING))
    return _Piece(decoded, lines, records.__getitem__)
