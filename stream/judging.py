"""In input order, each arrival first judges what its device has open, and then opens its own.

The loops write to the device headers and to the rules that they are given.
"""

from typing import NamedTuple

import numpy as np

from nextcell.events.arrays import Flags, Floats, Ints, Records, compiled
from nextcell.events.device_record import NONE, SENT, WITHHELD
from nextcell.events.keys import NO_CELL
from nextcell.models.live_threshold import clears, observe
from nextcell.stream.offers import ARRIVED, Terms, outcome_of

UNSETTLED = -1


class Arrivals(NamedTuple):
    slot: Ints  # of the device's header
    partition: Ints  # which has the rules
    cell: Ints
    time: Ints
    previous_time: Ints
    has_past: Flags
    trained_on: Flags  # such a label says nothing about the model


class Judged(NamedTuple):
    accepted: Flags
    earlier: Ints  # the decision that was open: NONE, WITHHELD or SENT
    earlier_confidence: Floats
    earlier_model: Ints
    right: Flags
    abandoned: int  # predictions that will get no label, because their device stayed away too long
    opened: Ints  # by partition: how many more predictions now await their label


class Prefetched(NamedTuple):
    sent: Flags
    stale: int  # withheld only because they had expired
    outcome: Ints  # of the device's earlier prefetch, or UNSETTLED if none was sent
    earlier_site: Ints
    earlier_cell: Ints
    earlier_expiry: Ints


@compiled
def arrivals_of(
    slot: Ints, partition: Ints, windows: tuple[Ints, Ints, Ints, Ints], trained_on: Flags
) -> Arrivals:
    cells, times, start, end = windows
    return Arrivals(
        slot,
        partition,
        cells[end - 1],
        times[end - 1],
        times[np.maximum(end - 2, 0)],
        end - start > 1,
        trained_on,
    )


@compiled
def judge_guesses(
    header: Records,
    arrivals: Arrivals,
    guesses: tuple[Ints, Floats],
    bar: tuple[Floats, float],
    version: int,
) -> Judged:
    (guess, confidence), (rules, threshold), rows = guesses, bar, len(arrivals.slot)
    abandoned, opened = 0, np.zeros(len(rules), np.int64)
    accepted, right = np.empty(rows, np.bool_), np.empty(rows, np.bool_)
    earlier, earlier_model = np.empty(rows, np.int64), np.empty(rows, np.int64)
    earlier_confidence = np.empty(rows, np.float32)
    for row in range(rows):
        device, rule = header[arrivals.slot[row]], rules[arrivals.partition[row]]
        earlier[row], earlier_model[row] = device["decision"], device["model"]
        earlier_confidence[row], right[row] = device["confidence"], device["guess"] == arrivals.cell[row]
        if (
            len(rule)
            and arrivals.has_past[row]
            and device["guess"] != NO_CELL
            and not arrivals.trained_on[row]
        ):
            observe(rule, device["confidence"], not right[row], device["decision"] == SENT, device["model"])
        accepted[row] = guess[row] != NO_CELL and clears(rule, threshold, confidence[row])
        abandoned += earlier[row] == SENT and not arrivals.has_past[row]
        opened[arrivals.partition[row]] += int(accepted[row]) - int(earlier[row] == SENT)
        device["decision"] = SENT if accepted[row] else WITHHELD
        device["guess"] = guess[row]
        device["confidence"] = confidence[row]
        device["model"] = version
    return Judged(accepted, earlier, earlier_confidence, earlier_model, right, abandoned, opened)


@compiled
def judge_offers(
    header: Records,
    arrivals: Arrivals,
    earlier_model: Ints,
    offers: tuple[Ints, Ints, Floats, Ints],
    bar: tuple[Floats, float],
    terms: Terms,
    now: int,
) -> Prefetched:
    (site, cell, score, expiry), (rules, threshold), rows = offers, bar, len(arrivals.slot)
    sent, stale, outcomes = np.zeros(rows, np.bool_), 0, np.full(rows, UNSETTLED)
    earlier = np.empty((3, rows), np.int64)
    for row in range(rows):
        device, rule = header[arrivals.slot[row]], rules[arrivals.partition[row]]
        open_site, open_expiry = device["prefetch_site"], device["prefetch_expiry"]
        earlier[0, row], earlier[1, row], earlier[2, row] = open_site, device["prefetch_cell"], open_expiry
        if device["prefetch"] != NONE and arrivals.has_past[row]:
            was_sent = device["prefetch"] == SENT
            outcome = outcome_of(
                open_site,
                open_expiry,
                arrivals.previous_time[row],
                arrivals.cell[row],
                arrivals.time[row],
                terms,
            )
            outcomes[row] = outcome if was_sent else UNSETTLED
            if len(rule) and not arrivals.trained_on[row]:
                observe(rule, device["prefetch_score"], outcome != ARRIVED, was_sent, earlier_model[row])
        if site[row] != NO_CELL and clears(rule, threshold, score[row]):
            sent[row] = expiry[row] > now
            stale += expiry[row] <= now
        device["prefetch"] = SENT if sent[row] else NONE if site[row] == NO_CELL else WITHHELD
        device["prefetch_site"], device["prefetch_cell"] = site[row], cell[row]
        device["prefetch_score"], device["prefetch_expiry"] = score[row], expiry[row]
    return Prefetched(sent, stale, outcomes, earlier[0], earlier[1], earlier[2])
