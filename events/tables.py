"""Logs that are tables (CSV, TSV, Parquet) to events."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import orjson
import polars as pl

from nextcell.events import times
from nextcell.events.arrays import Ints, Texts
from nextcell.events.batch import CELL, DEVICE, FIELDS, MAX_ID_LENGTH, TIME, EventBatch
from nextcell.events.decode import Decoded, Fault, long_id, missing_field
from nextcell.events.errors import NextcellError
from nextcell.events.keys import keys_of

_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_HEADER_SEARCH_CHARACTERS = 100_000
_PARQUET_ROWS = 1_000_000
_LINE, _MISQUOTED, _BEYOND_HEADER = "line", "misquoted", "beyond the header"
_ROUNDED_BY_SPREADSHEET = r"^\d([.,]\d+)?[Ee]\+\d+$"
BAD_ENCODING = "bad_encoding", "the text is not in the expected encoding; pass --encoding"


@dataclass(frozen=True)
class Table:
    rows: pl.DataFrame  # text, with the wanted fields under their usual names
    lines: Ints  # where each row is in its file

    def record(self, row: int) -> bytes:
        if _LINE in self.rows.columns:
            return str(self.rows[_LINE][row]).encode()
        return orjson.dumps(self.rows.row(row, named=True))


def from_csv(path: Path, fields: Sequence[str], pieces: Iterator[tuple[int, str]]) -> Iterator[Table]:
    """Each piece is whole lines, with the number of its first. A row is one line, so damage stays in it."""
    _, opening = next(pieces)
    header_line, separator, names = _find_header(path, fields, opening)
    columns = [f"column {position}" for position in range(len(names))] + [_BEYOND_HEADER]
    for field, position in _locate_fields(path, fields, names).items():
        columns[position] = field
    below_header = "".join(opening.split("\n", header_line)[header_line:])
    for first_line, text in chain([(header_line + 1, below_header)], pieces):
        lines = pl.read_lines(f"\n{text}".encode())[1:].to_series()
        parsable, misquoted = lines, lines.is_null()
        if '"' in text:
            parsable, misquoted = _check_quotes(lines, separator)
        body = parsable.str.join("\n").item()
        rows = pl.read_csv(
            f"{separator * len(names)}\n{body}\n".encode(),  # polars takes the width from the first row
            has_header=False,
            separator=separator,
            schema=dict.fromkeys(columns, pl.String),
            truncate_ragged_lines=True,
        )[1 : len(lines) + 1].select(pl.all().str.strip_chars().replace("", None))
        filled = rows.select(pl.any_horizontal(pl.all().is_not_null())).to_series() | misquoted
        rows = rows.with_columns(lines.alias(_LINE), misquoted.alias(_MISQUOTED)).filter(filled)
        yield Table(rows, np.flatnonzero(filled.to_numpy()) + first_line)


def _check_quotes(lines: pl.Series, separator: str) -> tuple[pl.Series, pl.Series]:
    """Blank the lines whose quotes are wrong, for which polars would refuse the whole file."""
    between = f"\\x{ord(separator):02x}"
    value = f'''( *"([^"]|"")*" *|[^"{between}]*)'''
    misquoted = ~lines.str.contains(f"^{value}({between}{value})*$")
    unpadded = lines.set(misquoted, "").str.replace_all(""" *("([^"]|"")*") *""", "${1}")
    return unpadded, misquoted


def from_parquet(path: Path, fields: Sequence[str]) -> Iterator[Table]:
    file = pl.scan_parquet(path, glob=False)
    places = _locate_fields(path, fields, file.collect_schema().names())
    rows = file.select(**{field: pl.nth(place) for field, place in places.items()})
    for field in fields:
        if field != TIME and rows.collect_schema()[field].is_float():
            raise NextcellError(f"{path}: {field} is a float, which cannot hold an id; save it as text")
    text = rows.select(pl.all().cast(pl.String).str.strip_chars().replace("", None))
    for start in range(0, file.select(pl.len()).collect().item(), _PARQUET_ROWS):
        piece = text.slice(start, _PARQUET_ROWS).collect()
        yield Table(piece, np.arange(len(piece)) + start + 1)


def find_faults(table: Table, fields: Sequence[str]) -> dict[int, Fault]:
    """By row. Every field but the time is an id."""
    rows = table.rows
    checks: list[tuple[pl.Expr, Fault]] = [(pl.col(f).is_null(), missing_field(f)) for f in fields]
    if _LINE in rows.columns:
        checks.insert(
            0, (pl.col(_MISQUOTED), ("bad_row", "a quote is out of place or left open on this line"))
        )
        checks.append((pl.col(_BEYOND_HEADER).is_not_null(), ("bad_row", "more values than the header has")))
    for field in (field for field in fields if field != TIME):
        ids = pl.col(field).str
        checks += [
            (ids.len_chars() > MAX_ID_LENGTH, long_id(field)),
            (ids.contains("\ufffd", literal=True), BAD_ENCODING),
            (ids.contains(_ROUNDED_BY_SPREADSHEET), ("bad_id", f"{field} was rounded by a spreadsheet")),
        ]
    faults: dict[int, Fault] = {}
    for check, fault in reversed(checks):
        faults |= dict.fromkeys(rows.select(pl.arg_where(check)).to_series().to_list(), fault)
    return faults


def to_events(table: Table, timezone: str) -> Decoded:
    rows, faults = table.rows, find_faults(table, FIELDS)
    time = times.from_texts(rows[TIME], timezone)
    for row in np.flatnonzero(times.unusable(time)).tolist():
        if row not in faults:
            faults[row] = times.fault(time[row], rows[TIME][row])

    good = np.ones(len(rows), bool)
    good[list(faults)] = False
    device_names, device = _factorise(rows[DEVICE].filter(good))
    cell_names, cell = _factorise(rows[CELL].filter(good))
    cell_keys = keys_of(cell_names.tolist())
    events = EventBatch(
        device_names[device], cell_names[cell], cell_keys[cell], time[good], table.lines[good]
    )
    return Decoded(events, dict(sorted(faults.items())))


def _factorise(ids: pl.Series) -> tuple[Texts, Ints]:
    """Distinct ids and each row's place among them, so that equal ids share one Python string."""
    distinct = ids.unique()
    return np.array(distinct.to_list(), object), ids.cast(pl.Enum(distinct)).to_physical().to_numpy()


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_").replace("neighbor", "neighbour")


def _find_header(path: Path, fields: Sequence[str], text: str) -> tuple[int, str, list[str]]:
    """The line, separator and names of the row that names the most of our fields."""
    lines = text[:_HEADER_SEARCH_CHARACTERS].split("\n")[:_HEADER_SEARCH_LINES]
    readings = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(lines, 1)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not readings:
        raise NextcellError(f"{path} has no header; it needs the columns {', '.join(fields)}")
    if "\0" in lines[0]:
        raise NextcellError(f"{path} is not text in the expected encoding; pass --encoding, such as utf-16")
    return max(readings, key=lambda reading: len(set(fields).intersection(map(_plain, reading[2]))))


def _locate_fields(path: Path, fields: Sequence[str], names: list[str]) -> dict[str, int]:
    plain = [_plain(name) for name in names]
    for field in fields:
        if plain.count(field) != 1:
            problem = "more than one column" if field in plain else "no column"
            found = ", ".join(names)[:200]
            raise NextcellError(f"{path} has {problem} named {field}; its header is: {found}")
    return {field: plain.index(field) for field in fields}
