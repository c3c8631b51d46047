"""The cheap guesses that any model should beat."""

import numpy as np

from nextcell.models.backbones.candidates import MARKOV, SHARED_MARKOV, candidates_of
from nextcell.models.backbones.counts import as_counts, transitions_of
from nextcell.models.backbones.markov import WIDTH
from nextcell.models.examples import Examples, TrainingData

_CHUNK = 4096


def baseline_accuracies(data: TrainingData, examples: Examples) -> dict[str, float]:
    counts = as_counts(transitions_of(data).everything)
    guesses = []
    for windows in examples.windows.split(_CHUNK):
        found = candidates_of(windows, counts, WIDTH)
        best = found.evidence[:, :, [SHARED_MARKOV, MARKOV]].argmax(1)
        guesses.append(np.column_stack([windows.previous_cell, np.take_along_axis(found.cells, best, 1)]))
    accuracies = (np.concatenate(guesses) == examples.next_cell[:, None]).mean(0).tolist()
    return dict(zip(("previous_cell", "shared_markov", "device_markov"), accuracies, strict=True))
