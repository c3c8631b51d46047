"""The figures of a replay: where every input went, and how good the decisions were."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from nextcell.events.logs import Log
from nextcell.events.settings import SECOND
from nextcell.models.metrics import RiskCurve, share
from nextcell.stream.decisions import OUTCOMES, Labels
from nextcell.stream.engine import Engine
from nextcell.stream.replay import Replayed


def summarise(log: Log, replayed: Replayed, engine: Engine, score_from: int | None) -> dict[str, Any]:
    labels = Labels.join(replayed.labels)
    scored = labels[labels.decided_at >= (score_from or 0)]
    predictions, *abstentions = (replayed.outcomes[outcome] for outcome in OUTCOMES)
    curve = RiskCurve.of(scored.confidence, scored.right) if len(scored) else None
    target = engine.target_error
    return {
        "read": len(log.events) + len(log.dead_letters),
        "predictions": predictions,
        "abstentions": sum(abstentions),
        "repeats": replayed.repeats,
        "dead_letters": len(log.dead_letters),
        "abstention_reasons": dict(zip(OUTCOMES[1:], abstentions, strict=True)),
        "dead_letter_causes": dict(Counter(letter.cause for letter in log.dead_letters)),
        "model": engine.model.name if engine.model else None,
        "target_error": target,
        "fixed_threshold": engine.settings.fixed_threshold,
        "score_from": None if score_from is None else score_from / SECOND,
        "before_score_from": len(labels) - len(scored),
        "never_labelled": predictions + sum(abstentions) - len(labels),
        "predictions_never_labelled": predictions - int(labels.accepted.sum()),
        **_quality(scored),
        "aurc": curve.area if curve else None,
        "best_coverage": curve.best_coverage(target) if curve and target else None,
        "trained_on": share(scored.trained_on),
        "ping_pong": _quality(scored[scored.ping_pong]),
        "onward": _quality(scored[~scored.ping_pong]),
        "retraining": [asdict(attempt) for attempt in replayed.attempts],
    }


def _quality(labels: Labels) -> dict[str, Any]:
    return {
        "scored": len(labels),
        "accepted": int(labels.accepted.sum()),
        "coverage": share(labels.accepted),
        "error": share(~labels.right[labels.accepted]),
        "accuracy": share(labels.right),
    }
