"""The operator's list of which cells border on which."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from nextcell.events import tables
from nextcell.events.arrays import Ints
from nextcell.events.batch import CELL
from nextcell.events.errors import NextcellError
from nextcell.events.keys import keys_of
from nextcell.events.logs import explaining_failures, read_tables

NEIGHBOUR = "neighbour_id"


@dataclass(frozen=True, eq=False)
class Neighbours:
    pairs: Ints = field(default_factory=lambda: np.empty((0, 2), np.int64))  # keys: from, to
    names: dict[int, str] = field(default_factory=dict)


def read_neighbours(path: Path, encoding: str) -> Neighbours:
    """A row works both ways. A bad row stops the reading, since it would silently cost candidates."""
    columns = CELL, NEIGHBOUR
    with explaining_failures(path):
        pieces = list(read_tables(path, columns, encoding))
    for piece in pieces:
        for row, (_, detail) in sorted(tables.find_faults(piece, columns).items())[:1]:
            raise NextcellError(f"{path} line {piece.lines[row]}: {detail}")
    rows = pl.concat(
        [pl.DataFrame(schema=dict.fromkeys(columns, pl.String))] + [p.rows.select(columns) for p in pieces]
    )
    ids = [*rows[CELL], *rows[NEIGHBOUR]]
    keys = keys_of(ids)
    pairs = keys.reshape(2, -1).T
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if len(pairs) == 0:
        raise NextcellError(f"{path} lists no neighbours")
    return Neighbours(
        np.unique(np.r_[pairs, pairs[:, ::-1]], axis=0), dict(zip(keys.tolist(), ids, strict=True))
    )
