import numpy as np
import pytest

from nextcell.models.metrics import RiskCurve, aurc


def test_aurc_of_a_case_worked_by_hand():
    right = np.array([True, False, True, False])
    assert aurc(np.array([0.9, 0.8, 0.7, 0.6]), right) == pytest.approx((0 + 1 / 2 + 1 / 3 + 2 / 4) / 4)


@pytest.mark.parametrize("right", [[True, True, False], [True, False, True]])
def test_tied_confidences_share_their_errors(right):
    assert aurc(np.array([0.9, 0.5, 0.5]), np.array(right)) == pytest.approx((0 + 0.5 / 2 + 1 / 3) / 3)


def test_best_coverage_is_the_longest_run_within_the_target():
    curve = RiskCurve.of(np.linspace(1, 0, 100), np.arange(100) < 40)
    assert curve.best_coverage(0.2) == 0.5
