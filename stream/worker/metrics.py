"""The worker's Prometheus metrics. No label ever holds a device or a cell."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    start_http_server,
)

from nextcell.events.batch import DeadLetter
from nextcell.events.errors import NextcellError
from nextcell.models.model import Model
from nextcell.stream.decisions import OUTCOMES, Labels, Step
from nextcell.stream.expiry import Sweep
from nextcell.stream.settings import USUAL_METRICS_PORT, WorkerSettings

logger = logging.getLogger(__name__)

_FATES = ("prediction", "abstention", "repeat", "dead_letter")
_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 15, 60)
_BANDS = 10  # of confidence
_HALF_LIFE = 10_000  # labels, for the live gauges
_LABEL_KINDS = (
    ("abstention", "wrong"),
    ("abstention", "right"),
    ("prediction", "wrong"),
    ("prediction", "right"),
)


class Metrics:
    def __init__(self, target_error: float | None = None) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter = partial(Counter, namespace="nextcell", registry=self.registry)
        gauge = partial(Gauge, namespace="nextcell", registry=self.registry)
        histogram = partial(Histogram, namespace="nextcell", registry=self.registry, buckets=_SECONDS)
        self._inputs = counter("inputs", "Input records, by fate.", ["fate"])
        self._abstentions = counter("abstentions", "Abstentions, by reason.", ["reason"])
        self._dead_letters = counter("dead_letters", "Dead letters, by cause.", ["cause"])
        self._reread = counter("inputs_reread", "Records skipped because a window already held them.")
        self._batch = histogram("batch_size", "Records per micro-batch.", buckets=[4**n for n in range(8)])
        self._stage = histogram("stage_seconds", "Time per batch or checkpoint.", ["stage"])
        self._delay = histogram("delay_seconds", "From a batch's oldest Kafka timestamp to its outputs.")
        self.lag = gauge("lag", "Input offsets not yet read.", ["partition"])
        self.devices = gauge("devices", "Windows held.")
        self.ready = gauge("ready", "1 while the worker has recovered its partitions and reads input.")
        self._model = gauge("model_version", "The version that serves; 0 for none.")
        self._swaps = counter("models_adopted", "Versions taken into service.")
        self._refusals = counter("models_refused", "Versions or registry reads that failed their checks.")
        self._target = gauge("target_error", "The error rate to hold.")
        self._threshold = gauge("threshold", "Confidence needed; above 1, none is enough.", ["partition"])
        self._labels = counter("labels", "Decisions judged by the next handover.", ["decision", "guess"])
        self._coverage = gauge("live_coverage", "Share of recently labelled decisions that were accepted.")
        self._error = gauge("live_error", "Share of recently labelled predictions that were wrong.")
        self._miscalibration = gauge("live_calibration_error", "Mean gap between confidence and accuracy.")
        self._band_accuracy = gauge("live_accuracy", "Recent accuracy, by confidence.", ["confidence_from"])
        self._waiting = gauge("predictions_unlabelled", "Predictions still awaiting a move.", ["partition"])
        self._abandoned = counter("predictions_abandoned", "Predictions whose device never moved again.")
        self._target_error = target_error
        self._recent_kinds = np.zeros(len(_LABEL_KINDS))
        self._recent_bands = np.zeros((3, _BANDS))  # labels, right ones, summed confidence
        for fate in _FATES:
            self._inputs.labels(fate)
        for reason in OUTCOMES[1:]:
            self._abstentions.labels(reason)
        # Worked out when scraped, not for each batch.
        self._coverage.set_function(lambda: _ratio(self._recent_kinds[2:].sum(), self._recent_kinds.sum()))
        self._error.set_function(lambda: _ratio(self._recent_kinds[2], self._recent_kinds[2:].sum()))
        self._miscalibration.set_function(self._calibration_error)
        for band in range(_BANDS):
            self._band_accuracy.labels(band / _BANDS).set_function(partial(self._accuracy_in, band))

    @contextmanager
    def served(self, settings: WorkerSettings) -> Iterator[str]:
        """Yields the URL."""
        *preferred, last = (
            [USUAL_METRICS_PORT, 0] if settings.metrics_port is None else [settings.metrics_port]
        )
        listen = partial(start_http_server, addr=settings.metrics_host, registry=self.registry)
        server = None
        for port in preferred:
            with suppress(OSError):
                server, _ = listen(port)
        try:
            server = server or listen(last)[0]
        except OSError as error:
            raise NextcellError(
                f"cannot serve metrics on {settings.metrics_host}:{last}: {error.strerror}; "
                "pass another --metrics-port"
            ) from error
        try:
            yield f"http://{settings.metrics_host}:{server.server_port}/metrics"
        finally:
            server.shutdown()
            server.server_close()

    def timing(self, stage: str) -> AbstractContextManager[Any]:
        timer: AbstractContextManager[Any] = self._stage.labels(stage).time()
        return timer

    def count_batch(self, fetched: dict[int, list[Any]]) -> None:
        self._batch.observe(sum(map(len, fetched.values())))
        oldest_ms = min(records[0].timestamp for records in fetched.values())
        self._delay.observe(max(time.time() - oldest_ms / 1000, 0))

    def count_step(self, partition: int, step: Step, dead_letters: list[DeadLetter]) -> None:
        reasons = step.decisions.count_outcomes()
        predictions = reasons.pop(OUTCOMES[0])
        fates = predictions, sum(reasons.values()), step.repeats, len(dead_letters)
        _add(self._inputs, dict(zip(_FATES, fates, strict=True)))
        _add(self._abstentions, reasons)
        for letter in dead_letters:
            self._dead_letters.labels(letter.cause).inc()
        self._reread.inc(step.already_applied)
        self._threshold.labels(partition).set(step.threshold)
        self._abandoned.inc(step.abandoned)
        self._waiting.labels(partition).inc(predictions - int(step.labels.accepted.sum()) - step.abandoned)
        if len(step.labels):
            self._count_labels(step.labels)

    def count_sweep(self, partition: int, sweep: Sweep) -> None:
        self._abandoned.inc(sweep.abandoned)
        self._waiting.labels(partition).set(sweep.waiting)

    def forget_partition(self, partition: int) -> None:
        for gauge in (self.lag, self._threshold, self._waiting):
            with suppress(KeyError):
                gauge.remove(partition)

    def model_adopted(self, model: Model) -> None:
        self._model.set(model.version)
        self._target.set(self._target_error or model.manifest.target_error)
        self._swaps.inc()
        logger.info("serving model %s", model.name)

    def model_refused(self) -> None:
        self._refusals.inc()

    def _count_labels(self, labels: Labels) -> None:
        kinds = np.bincount(2 * labels.accepted + labels.right, minlength=len(_LABEL_KINDS))
        for kind, count in zip(_LABEL_KINDS, kinds.tolist(), strict=True):
            if count:
                self._labels.labels(*kind).inc(count)
        band = np.minimum(labels.confidence * _BANDS, _BANDS - 1).astype(np.int64)
        bands = [
            np.bincount(band, w, _BANDS) for w in (labels.confidence > 0, labels.right, labels.confidence)
        ]
        fade = 0.5 ** (len(labels) / _HALF_LIFE)
        self._recent_kinds = self._recent_kinds * fade + kinds
        self._recent_bands = self._recent_bands * fade + bands

    def _accuracy_in(self, band: int) -> float:
        labels, right, _ = self._recent_bands[:, band]
        return _ratio(right, labels)

    def _calibration_error(self) -> float:
        labels, right, confidence = self._recent_bands
        return _ratio(np.abs(right - confidence).sum(), labels.sum())


def _add(counter: Counter, counts: dict[str, int]) -> None:
    for label, count in counts.items():
        if count:
            counter.labels(label).inc(count)


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else math.nan
