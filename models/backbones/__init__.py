"""Backbones: from windows to scores for the next cell."""

from nextcell.models.backbones.markov import Markov
from nextcell.models.backbones.ranker import Ranker
from nextcell.models.backbones.rnn import Rnn
from nextcell.models.backbones.uetann import Uetann
from nextcell.models.parts import Backbone

BACKBONES: dict[str, type[Backbone]] = {"ranker": Ranker, "markov": Markov, "rnn": Rnn, "uetann": Uetann}
