"""Retraining once, or for as long as the process runs."""

import logging
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from nextcell import display
from nextcell.events.batch import EventBatch
from nextcell.events.errors import NextcellError
from nextcell.events.logs import read_pieces
from nextcell.events.settings import KafkaSettings, LogSettings
from nextcell.events.topic_reader import read_newest
from nextcell.jobs import Retrainer
from nextcell.models.retraining import Verdict, recent_events

logger = logging.getLogger(__name__)

_FIRST_MODEL_POLL_S = 10


@dataclass(frozen=True)
class Source:
    logs: list[Path]  # if none, the input topic
    reading: LogSettings
    kafka: KafkaSettings

    def pieces(self, most: int) -> Iterator[EventBatch]:
        if not self.logs:
            yield from read_newest(self.kafka, most)
        for piece in read_pieces(self.logs, self.reading):
            display.dead_letters(piece.dead_letters)
            yield piece.events


def run(retrainer: Retrainer, source: Source, period_s: float | None) -> None:
    """A failure in the first round is a mistake in the set-up. Later ones are logged and tried again."""
    retrainer.registry.check_writable()
    if period_s is not None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # publishing is atomic, so any moment will do
    started = time.monotonic()
    waiting = _round(retrainer, source)
    if waiting and period_s is None:
        raise NextcellError("there are too few events for a first model; pass --every to wait for more")
    while period_s is not None:
        pause = min(period_s, _FIRST_MODEL_POLL_S) if waiting else period_s
        time.sleep(max(started + pause - time.monotonic(), 0))
        started = time.monotonic()
        try:
            waiting = _round(retrainer, source)
        except NextcellError as error:
            logger.error("%s", error)


def _round(retrainer: Retrainer, source: Source) -> bool:
    """Whether the registry is still without a model."""
    events = recent_events(source.pieces(retrainer.settings.max_events), retrainer.settings)
    with display.progress_bar() as progress:
        verdict = retrainer.run(events, progress)
    display.say(_describe(verdict))
    return retrainer.registry.current() is None


def _describe(verdict: Verdict) -> str:
    if verdict.challenger is None:
        return f"Not trained: {verdict.reason}."
    action = "Promoted" if verdict.promote else "Saved but did not promote"
    return f"{action} {verdict.challenger.name}: {verdict.reason}."
