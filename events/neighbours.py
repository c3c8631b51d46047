"""The operator's list of which cells border on which."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nextcell.events.arrays import Ints
from nextcell.events.cell_tables import read_pairs
from nextcell.events.errors import NextcellError
from nextcell.events.fields import NEIGHBOUR
from nextcell.events.keys import keys_of


@dataclass(frozen=True, eq=False)
class Neighbours:
    pairs: Ints = field(default_factory=lambda: np.empty((0, 2), np.int64))  # keys: from, to
    names: dict[int, str] = field(default_factory=dict)


def read_neighbours(path: Path, encoding: str) -> Neighbours:
    """A row works both ways."""
    cells, others = read_pairs(path, NEIGHBOUR, encoding)
    ids = cells + others
    keys = keys_of(ids)
    pairs = keys.reshape(2, -1).T
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    if len(pairs) == 0:
        raise NextcellError(f"{path} lists no neighbours")
    return Neighbours(
        np.unique(np.r_[pairs, pairs[:, ::-1]], axis=0), dict(zip(keys.tolist(), ids, strict=True))
    )
