import numpy as np
import pytest
import torch
from scipy.special import softmax

import nextcell


def classifier(rows, seed):
    """Overconfident: the labels follow the softmax of half its logits."""
    random = np.random.default_rng(seed)
    logits = 6 * random.normal(size=(rows, 7))
    labels = (softmax(logits / 2, 1).cumsum(1) < random.random((rows, 1))).sum(1)
    return logits, labels, random.integers(7, size=(rows, 3)).tolist()


@pytest.mark.parametrize("selector", ["msp", "pnorm", "raw-logit-mlp", "history"])
def test_the_threshold_holds_on_new_rows(selector):
    logits, labels, pasts = classifier(8000, 0)
    gate = nextcell.fit_selector(logits, labels, selector, target_error=0.25, pasts=pasts)
    logits, labels, pasts = classifier(20_000, 1)
    accepted, right = gate.accepts(logits, pasts), logits.argmax(1) == labels
    assert accepted.mean() > 0.3
    assert 1 - right[accepted].mean() <= 0.25
    assert gate.confidence(logits, pasts).mean() == pytest.approx(right.mean(), abs=0.03)


def test_among_equal_logits_the_guess_is_the_first():
    logits = torch.randint(3, (2000, 10), generator=torch.manual_seed(0)).float().requires_grad_()
    gate = nextcell.fit_selector(logits, logits.argmax(1), "location-reliability")
    assert gate.confidence(logits).mean() > 0.9


def test_rows_from_too_few_devices_certify_nothing():
    logits, labels, _ = classifier(2000, 0)
    gate = nextcell.fit_selector(logits, labels, "msp", devices=["a", "b"] * 1000)
    assert "more devices" in gate.certificate.obstacle
    assert not gate.accepts(logits).any()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"labels": np.full(100, 7)}, "from -1 to 6"),
        ({"labels": np.zeros(99, int)}, "one entry for each row"),
        ({"logits": np.full((100, 7), np.nan)}, "NaN"),
        ({"logits": np.zeros(100)}, "a table"),
        ({"logits": [[1, 2], [1]]}, "cannot be read"),
        ({"logits": np.full((100, 7), -20_000)}, "must be within"),
        ({"selector": "history"}, "pass pasts"),
    ],
)
def test_bad_arguments_are_named(change, complaint):
    logits, labels, _ = classifier(100, 0)
    with pytest.raises(nextcell.NextcellError, match=complaint):
        nextcell.fit_selector(**{"logits": logits, "labels": labels} | change)
