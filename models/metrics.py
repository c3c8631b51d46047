"""Figures for judging confidences. Tied confidences form one group, so row order never matters."""

from dataclasses import dataclass

import numpy as np

from nextcell.events.arrays import Flags, Floats, Ints

_FEWEST_FOR_HINDSIGHT = 30


@dataclass(frozen=True)
class RiskCurve:
    """What each distinct confidence, highest first, gives when it is the threshold."""

    threshold: Floats
    accepted: Ints
    errors: Ints

    @classmethod
    def of(cls, confidence: Floats, right: Flags) -> "RiskCurve":
        order = np.argsort(-confidence)
        ranked = confidence[order]
        last_of_group = np.flatnonzero(np.r_[ranked[1:] != ranked[:-1], True][: len(ranked)])
        errors = np.cumsum(~right[order], dtype=np.int64)
        return cls(ranked[last_of_group], last_of_group + 1, errors[last_of_group])

    @property
    def area(self) -> float:
        """AURC: the mean risk over all coverages, with a group's errors spread evenly through it."""
        taken = np.arange(1, self.accepted[-1] + 1)
        return float(np.mean(np.interp(taken, np.r_[0, self.accepted], np.r_[0, self.errors]) / taken))

    def best_coverage(self, target_error: float) -> float:
        """The most that any fixed threshold accepts within the target, in hindsight."""
        within = (self.errors / self.accepted <= target_error) & (self.accepted >= _FEWEST_FOR_HINDSIGHT)
        return float(self.accepted[within].max(initial=0) / self.accepted[-1])


def aurc(confidence: Floats, right: Flags) -> float:
    return RiskCurve.of(confidence, right).area


def share(flags: Flags) -> float | None:
    return float(flags.mean()) if len(flags) else None
