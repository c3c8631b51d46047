"""A network in its steady state: many devices, all with full windows, each moving a few times."""

import asyncio
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from nextcell.events import times
from nextcell.events.batch import EventBatch
from nextcell.events.decode import encode
from nextcell.events.device_record import HEADER, WINDOW, read_headers
from nextcell.events.partitioners import murmur2
from nextcell.events.sender import open_sender
from nextcell.events.settings import FOREVER, SECOND
from nextcell.events.state import PartitionRecord, State
from nextcell.events.topics import ensure_worker_topics
from nextcell.events.windows import ARRIVAL, advance
from nextcell.models.model import Model
from nextcell.models.recipe import Recipe
from nextcell.models.settings import TrainSettings
from nextcell.models.training import train
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings
from tests.samples import city

PARTITIONS = 4
_EPOCH = 1_720_000_000 * SECOND  # where every window ends, until it is moved to the present
_AHEAD = 540 * SECOND  # a worker takes events up to 10 minutes ahead of its clock
_CHUNK = 20_000


@dataclass
class Workload:
    model: Model
    states: list[State]  # by partition
    events: EventBatch  # handovers only, so each gives one decision

    @property
    def devices(self):
        return sum(len(state.devices) for state in self.states)

    def at_present(self):
        """So that no prefetch has expired by the time a worker gets to it."""
        shift, states = times.now() - _EPOCH, []
        for state in self.states:
            headers = read_headers(list(state.devices.values())).copy()
            headers["arrived_at"] += shift
            headers["last_seen"] += shift
            moved = headers.view(f"V{HEADER.itemsize}").tolist()
            records = {
                d: header + r[HEADER.itemsize :]
                for (d, r), header in zip(state.devices.items(), moved, strict=True)
            }
            states.append(replace(state, devices=records))
        return Workload(self.model, states, replace(self.events, time=self.events.time + shift))

    def fill_changelog(self, kafka):
        _send(kafka, kafka.changelog, enumerate(state.records() for state in self.states))

    def save_windows(self, path):
        records = {device: record for state in self.states for device, record in state.devices.items()}
        data, ends = (
            np.frombuffer(b"".join(records.values()), np.uint8),
            np.cumsum(list(map(len, records.values()))),
        )
        np.savez(path, devices=np.array(list(records)), data=data, ends=ends)


def fill_input(kafka, events):
    """At once, where the publisher would hold each event until its time."""
    keys = list(map(str.encode, events.device_id))
    records, place = list(zip(keys, encode(events), strict=True)), murmur2(keys, PARTITIONS)
    _send(
        kafka,
        kafka.handovers,
        ((p, [records[r] for r in np.flatnonzero(place == p)]) for p in range(PARTITIONS)),
    )


def _send(kafka, topic, by_partition):
    async def send():
        await ensure_worker_topics(kafka)
        async with open_sender(kafka) as sender:
            for partition, records in by_partition:
                await sender.send(topic, partition, records)
            await sender.flush()

    asyncio.run(send())


@cache
def _town(cells, seed):
    """A model, and later arrivals in order of device."""
    town = {"devices": 1000, "cells": cells, "seed": seed}
    later = city(**town, duration="3d", start="2024-06-12T06:00:00Z")
    later = later[advance(later, {}, 0, FOREVER).fate == ARRIVAL]
    return train(city(**town, duration="1d"), Recipe(TrainSettings())), later[
        np.argsort(later.device_id.astype(str), kind="stable")
    ]


def steady_state(devices, moves, cells=2000, seed=11):
    """Each device follows its own stretch of a simulated trajectory from after the model's data."""
    (model, later), length = _town(cells, seed), WINDOW + moves
    whole = np.flatnonzero(later.device_id[:-length] == later.device_id[length:])
    starts = np.random.default_rng(seed).choice(whole, devices)
    names = np.array([f"00102{number:010d}" for number in range(devices)], object)
    partition_of, shift = (
        murmur2(list(map(str.encode, names)), PARTITIONS),
        _EPOCH - later.time[starts + WINDOW - 1],
    )

    def stretch(chosen, steps):
        rows = starts[chosen] + np.array(steps)[:, None]
        time = np.minimum(later.time[rows] + shift[chosen], _EPOCH + _AHEAD + np.array(steps)[:, None])
        return replace(
            later[rows.ravel()],
            device_id=np.tile(names[chosen], len(steps)),
            time=time.ravel(),
            offset=np.arange(rows.size),
        )

    engine, states = Engine(EngineSettings()), [State() for _ in range(PARTITIONS)]
    for partition, state in enumerate(states):
        members = np.flatnonzero(partition_of == partition)
        for start in range(0, len(members), _CHUNK):
            state.merge(engine.step(stretch(members[start : start + _CHUNK], range(WINDOW)), State()).change)
        state.partition = PartitionRecord(epoch=1)  # a new epoch, since the topic's offsets start from 0
    return Workload(model, states, stretch(slice(None), range(WINDOW, length)))
