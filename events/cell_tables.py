"""The operator's own tables about cells: a cell id and one more id in each row."""

from pathlib import Path

from nextcell.events.batch import CELL
from nextcell.events.errors import NextcellError
from nextcell.events.fields import Fields
from nextcell.events.files import explaining_failures, read_tables


def read_pairs(path: Path, other: str, encoding: str) -> tuple[list[str], list[str]]:
    """A bad row stops the reading, since leaving it out would silently change decisions."""
    cells: list[str] = []
    others: list[str] = []
    with explaining_failures(path):
        for table in read_tables(path, Fields((CELL, other), {}), encoding):
            for row, (_, detail) in sorted(table.faults().items())[:1]:
                raise NextcellError(f"{path} line {table.lines[row]}: {detail}")
            cells += table.ids(CELL).to_list()
            others += table.ids(other).to_list()
    return cells, others
