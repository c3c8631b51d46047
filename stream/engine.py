"""Events and state in, decisions and a change of state out. It knows nothing of Kafka or of files."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nextcell.events import windows as fates
from nextcell.events.arrays import Flags, Floats, Ints, Texts
from nextcell.events.batch import EventBatch
from nextcell.events.device_record import NONE, SENT, pack
from nextcell.events.keys import NO_CELL
from nextcell.events.settings import RetentionSettings
from nextcell.events.sites import EACH_CELL_A_SITE, Sites
from nextcell.events.state import State
from nextcell.events.windows import Advance, Windows, advance
from nextcell.models.live_threshold import CLOSED
from nextcell.models.model import Model
from nextcell.models.prediction import SHOWN, Prediction
from nextcell.stream import decisions as outcomes
from nextcell.stream.decisions import Answers, Decisions, Labels, Step, Triggers
from nextcell.stream.expiry import advance_watermark
from nextcell.stream.judging import UNSETTLED, Arrivals, Judged, Prefetched, judge_guesses, judge_offers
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
                self._conclude(events, replace(state, partition=record), move, prediction[rows], policy, now)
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

        known = state.cell_names
        learned = {key: name for key, name in events.cell_names().items() if key not in known}
        names = _Names(known, learned, policy.model.cell_names if policy else {}, self.sites.names)
        # The model or the sites may have changed by the time a prefetch is settled.
        for key in {*offers.site[prefetched.sent].tolist(), *offers.cell[prefetched.sent].tolist()}:
            if key not in known:
                learned[key] = names.of(key) or ""
        arrived = move.fate == fates.ARRIVAL
        return Step(
            decisions=_decisions(events, move, prediction, judged.accepted, names, policy),
            triggers=_triggers(events, move, prediction, offers, prefetched, names, self.terms),
            labels=_labels(windows, arrivals, judged),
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
            unlisted=events.cell_id[arrived][self.sites.lacks(arrivals.cell)],
            threshold=policy.error.level(for_error[0]) if policy else CLOSED,
            prefetch_threshold=policy.waste.level(for_waste[0]) if policy else CLOSED,
        )


class _Names:
    """A key comes from the state, the batch, the model or the sites, so one of them knows its id."""

    def __init__(self, *sources: dict[int, str]) -> None:
        self._sources = sources

    def of(self, key: int) -> str | None:
        return next((source[key] for source in self._sources if key in source), None)

    def __call__(self, keys: Ints) -> Texts:
        distinct, place = np.unique(keys, return_inverse=True)
        stored = self._sources[0].get
        return np.array([stored(k) or self.of(k) for k in distinct.tolist()], object)[
            place.reshape(keys.shape)
        ]


def _arrivals(move: Advance, policy: Policy | None) -> Arrivals:
    windows = move.windows
    return Arrivals(
        move.slot,
        windows.current_cell,
        windows.arrived_at,
        windows.times[np.maximum(windows.end - 2, 0)],
        windows.end - windows.start > 1,
        policy.model.was_trained_on(windows) if policy else np.zeros(len(windows), bool),
    )


def _labels(windows: Windows, arrivals: Arrivals, judged: Judged) -> Labels:
    labelled = arrivals.has_past & (judged.earlier != NONE)
    start, end = windows.start[labelled], windows.end[labelled]
    return Labels(
        decided_at=arrivals.previous_time[labelled],
        confidence=judged.earlier_confidence[labelled],
        accepted=judged.earlier[labelled] == SENT,
        right=judged.right[labelled],
        ping_pong=(end - start > 2) & (windows.cells[end - 3] == arrivals.cell[labelled]),
        trained_on=arrivals.trained_on[labelled],
    )


def _decisions(
    events: EventBatch,
    move: Advance,
    prediction: Prediction,
    accepted: Flags,
    names: _Names,
    policy: Policy | None,
) -> Decisions:
    answered = (move.fate == fates.ARRIVAL) | (move.fate == fates.LATE)
    arrived = move.fate[answered] == fates.ARRIVAL
    outcome = np.full(len(arrived), outcomes.LATE, np.uint8)
    without_guess = outcomes.NO_CANDIDATES if policy else outcomes.NO_MODEL
    withheld = np.where(prediction.guess == NO_CELL, without_guess, outcomes.LOW_CONFIDENCE)
    outcome[arrived] = np.where(accepted, outcomes.ACCEPTED, withheld)
    cell_ids = np.full((len(arrived), SHOWN), None, object)
    probabilities, eta = np.zeros(cell_ids.shape), np.zeros((len(arrived), prediction.eta.shape[1]))
    cell_ids[arrived], eta[arrived] = names(prediction.cells[:, :SHOWN]), prediction.eta
    probabilities[arrived] = prediction.probabilities[:, :SHOWN]
    model = policy.model.name if policy else None
    return Decisions(events[answered], move.event_id[answered], outcome, cell_ids, probabilities, eta, model)


def _triggers(
    events: EventBatch,
    move: Advance,
    prediction: Prediction,
    offers: Offers,
    prefetched: Prefetched,
    names: _Names,
    terms: Terms,
) -> Triggers:
    """An arrival settles its device's earlier prefetch before it sends a new one."""
    row, is_new = np.nonzero(np.stack([prefetched.outcome != UNSETTLED, prefetched.sent], 1))
    event = np.flatnonzero(move.fate == fates.ARRIVAL)[row]

    def either(earlier: Ints, new: Ints) -> Ints:
        return np.where(is_new, new[row], earlier[row])

    places = either(prefetched.earlier_cell, offers.cell), either(prefetched.earlier_site, offers.site)
    return Triggers(
        events=events[event],
        id=np.where(is_new, move.event_id[event], move.previous_id[row]),
        outcome=np.where(is_new, UNSETTLED, prefetched.outcome[row]),
        cell_and_site=names(np.stack(places)),
        lead=np.maximum(np.rint(prediction.eta[row, 0] * 1e6).astype(np.int64), terms.min_lead),
        expiry=either(prefetched.earlier_expiry, offers.expiry),
        score=offers.score[row],
    )
