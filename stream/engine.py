"""Events and state in, decisions and a change of state out. It knows nothing of Kafka or of files."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nextcell.events import windows as fates
from nextcell.events.arrays import Floats
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import SENT, pack
from nextcell.events.settings import RetentionSettings
from nextcell.events.sites import EACH_CELL_A_SITE, Sites
from nextcell.events.state import State
from nextcell.events.windows import Advance, Windows, advance
from nextcell.models.live_threshold import CLOSED
from nextcell.models.model import Model
from nextcell.models.prediction import Prediction
from nextcell.stream.assembly import Names, decisions_of, labels_of, triggers_of
from nextcell.stream.decisions import Answers, Step
from nextcell.stream.expiry import advance_watermark
from nextcell.stream.judging import (
    Arrivals,
    arrivals_of,
    judge_guesses,
    judge_offers,
)
from nextcell.stream.offers import Offers, Terms
from nextcell.stream.policy import Policy
from nextcell.stream.settings import EngineSettings

logger = logging.getLogger(__name__)

_ERROR_RULE, _WASTE_RULE = "error", "waste"
_NO_RULE: Floats = np.empty(0)


class Engine:
    def __init__(
        self, settings: EngineSettings, model: Model | None = None, sites: Sites = EACH_CELL_A_SITE
    ) -> None:
        self.settings, self.sites = settings, sites
        self.terms = Terms(sites.table, settings.min_lead_span, settings.warm_span, settings.retention_span)
        self.policy: Policy | None = None
        if model is not None:
            self.use(model)

    @property
    def model(self) -> Model | None:
        return self.policy.model if self.policy else None

    @property
    def target_error(self) -> float | None:
        return self.policy.error.target if self.policy else self.settings.target_error

    @property
    def max_waste(self) -> float | None:
        return self.settings.max_waste or self.target_error

    def use(self, model: Model) -> None:
        """Takes effect with the next step. Any thread may call it."""
        self.policy = Policy.of(model, self.settings, self.terms)
        if (
            learned := RetentionSettings(model.manifest.settings["retention"])
        ).retention_span != self.terms.retention:
            logger.warning(
                "Model %s was trained with --retention %s, not %s.",
                model.name,
                learned.retention,
                self.settings.retention,
            )

    def step(self, events: EventBatch, state: State, now: int = 0) -> Step:
        """Leaves `state` as it is. A prefetch that expires by `now` is not sent."""
        return self.step_all([(events, state)], now)[0]

    def step_all(self, partitions: Sequence[tuple[EventBatch, State]], now: int = 0) -> list[Step]:
        """One step for each of several partitions, with one call of the model."""
        policy, retention = self.policy, self.terms.retention
        records = [advance_watermark(state.partition, events) for events, state in partitions]
        moves = [
            advance(events, state.devices, record.epoch, retention, record.watermark)
            for (events, state), record in zip(partitions, records, strict=True)
        ]
        windows = Windows.join([move.windows for move in moves])
        prediction = policy.model.predict(windows) if policy else Prediction.blank(len(windows))
        steps, done = [], 0
        for (events, state), record, move in zip(partitions, records, moves, strict=True):
            rows, done = slice(done, done + len(move.windows)), done + len(move.windows)
            steps.append(
                self._conclude(
                    events,
                    State(state.devices, state.cell_names, record),
                    move,
                    prediction[rows],
                    policy,
                    now,
                )
            )
        return steps

    def _conclude(
        self,
        events: EventBatch,
        state: State,
        move: Advance,
        prediction: Prediction,
        policy: Policy | None,
        now: int,
    ) -> Step:
        windows, header, rules = move.windows, move.devices.header, state.partition.rules
        for_error = for_waste = _NO_RULE, CLOSED
        if policy:
            for_error = policy.error.resume(rules.get(_ERROR_RULE)), policy.error.threshold
            for_waste = policy.waste.resume(rules.get(_WASTE_RULE)), policy.waste.threshold
            rules = rules | {_ERROR_RULE: for_error[0], _WASTE_RULE: for_waste[0]}
        arrivals = _arrivals(move, policy)
        guesses = prediction.guess.copy(), prediction.confidence.copy()
        judged = judge_guesses(header, arrivals, guesses, *for_error, policy.model.version if policy else 0)
        offers = Offers.of(windows, prediction, self.terms)
        offered = offers.site, offers.cell, offers.score, offers.expiry
        prefetched = judge_offers(header, arrivals, judged.earlier_model, offered, for_waste, self.terms, now)

        learned = events.cell_names(but_for=state.cell_names)
        names = Names(state.cell_names, learned, policy.model.cell_names if policy else {}, self.sites.names)
        return Step(
            events=events,
            names=names.listed,
            decisions=decisions_of(
                move, prediction, judged.accepted, names, policy.model.name if policy else None
            ),
            triggers=triggers_of(
                events, move, prediction.eta, offers, prefetched, names, self.terms.min_lead
            ),
            labels=labels_of(windows, arrivals, judged),
            answers=Answers(
                windows, prediction, offers, judged.accepted, prefetched.sent, arrivals.trained_on
            ),
            change=State(
                dict(zip(move.device_ids, pack(move.devices), strict=True)),
                learned,
                replace(state.partition, rules=rules),
            ),
            new_devices=move.new_devices,
            repeats=int(np.count_nonzero(move.fate == fates.REPEAT)),
            already_applied=int(np.count_nonzero(move.fate == fates.APPLIED)),
            abandoned=int(np.count_nonzero(~arrivals.has_past & (judged.earlier == SENT))),
            stale_prefetches=prefetched.stale,
            unknown_cells=policy.model.count_unknown(arrivals.cell) if policy else 0,
            unlisted=events.cell_id[move.fate == fates.ARRIVAL][self.sites.lacks(arrivals.cell)]
            if self.sites
            else events.cell_id[:0],
            threshold=policy.error.level(for_error[0]) if policy else CLOSED,
            prefetch_threshold=policy.waste.level(for_waste[0]) if policy else CLOSED,
        )


def _arrivals(move: Advance, policy: Policy | None) -> Arrivals:
    windows = move.windows
    trained_on = policy.model.was_trained_on(windows) if policy else np.zeros(len(windows), bool)
    return arrivals_of(move.slot, (windows.cells, windows.times, windows.start, windows.end), trained_on)
