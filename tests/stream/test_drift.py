import pytest

from nextcell import jobs
from nextcell.events.logs import Log
from nextcell.events.settings import parse_duration
from nextcell.models.recipe import Recipe
from nextcell.models.settings import RetrainSettings, TrainSettings
from nextcell.stream.engine import Engine
from nextcell.stream.replay import Retraining
from nextcell.stream.settings import EngineSettings
from tests.samples import QUICK, city

HOUR = parse_duration("1h", "")


@pytest.fixture(scope="module")
def drifting():
    return Log(city(start="2024-06-13T06:00:00Z", duration="14h", change_after="2h"), [])


def summary_from(hour, log, model, out, retraining=None, **settings):
    since = int(log.events.time[0]) + hour * HOUR
    return jobs.replay(log, Engine(EngineSettings(**settings), model), out, since, retraining)


def test_when_routes_change_the_fixed_threshold_breaks_the_target_and_the_default_holds_it(
    drifting, model, tmp_path
):
    assert summary_from(3, drifting, model, tmp_path, fixed_threshold=True)["error"] > 0.3
    live = summary_from(3, drifting, model, tmp_path)
    assert live["accepted"] == 0 or live["error"] <= 0.21


def test_retraining_brings_the_coverage_back(drifting, model, tmp_path):
    retraining = Retraining(2 * HOUR, Recipe(TrainSettings(set=QUICK)), RetrainSettings(span="4h"), 2)
    retrained = summary_from(9, drifting, model, tmp_path, retraining)
    assert retrained["error"] <= 0.21
    assert retrained["coverage"] > 0.6 > 2 * summary_from(9, drifting, model, tmp_path)["coverage"]
    assert next(attempt["model"] for attempt in retrained["retraining"] if attempt["model"]) == "v0002"
