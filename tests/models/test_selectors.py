import torch

from nextcell.models.metrics import aurc
from nextcell.models.parts import Ranking, Scores
from nextcell.models.selectors.history import History, HistoryConfig


def fitted(truth):
    """`truth` gives the logit of being right, from the softmax's logit and whether the guess leads back."""
    torch.manual_seed(0)
    rows = 12_000
    ranking = Ranking.of(Scores(2 * torch.randn(rows, 5), torch.arange(1, 6).expand(rows, 5)))
    past = torch.zeros(rows, 24, dtype=torch.int64)
    past[:, 0] = torch.randint(1, 6, (rows,))
    features = History.features(ranking, past, torch.rand(rows, 5))
    chance = truth(features[0][:, 0], past[:, 0] == features[1]).sigmoid()
    right = torch.rand(rows) < chance
    selector = History.fit(HistoryConfig(), features, right, "UTC")
    with torch.no_grad():
        return selector, selector(*features).sigmoid(), ranking.top_probabilities[:, 0], right, chance


def test_it_learns_what_the_window_says_about_the_guess():
    _, confidence, softmax, right, chance = fitted(lambda logit, way_back: logit - 3 * way_back)
    assert aurc(confidence.numpy(), right.numpy()) < 0.9 * aurc(softmax.numpy(), right.numpy())
    assert (confidence - chance).abs().mean() < 0.04


def test_where_the_window_says_nothing_it_only_calibrates_the_softmax():
    selector, confidence, _, _, chance = fitted(lambda logit, way_back: 0.5 * logit - 1)
    assert selector.correction is None
    assert (confidence - chance).abs().mean() < 0.015
