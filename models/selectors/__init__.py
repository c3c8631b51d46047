"""Selectors: from a backbone's scores and the window to the probability that the top cell is right."""

from nextcell.models.parts import Selector
from nextcell.models.selectors.history import History
from nextcell.models.selectors.msp import MaxSoftmax

SELECTORS: dict[str, type[Selector]] = {"history": History, "msp": MaxSoftmax}
