"""A network in its steady state: many devices, all with full windows, each moving a few times."""

import asyncio
from dataclasses import dataclass, replace

import numpy as np
from aiokafka.partitioner import DefaultPartitioner

from nextcell.events.batch import EventBatch
from nextcell.events.device_record import WINDOW
from nextcell.events.sender import open_sender
from nextcell.events.settings import FOREVER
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


@dataclass
class Workload:
    model: Model
    states: list[State]  # by partition
    events: EventBatch  # handovers only, so each gives one output

    def fill_changelog(self, kafka):
        async def fill():
            await ensure_worker_topics(kafka)
            async with open_sender(kafka) as sender:
                for partition, state in enumerate(self.states):
                    await sender.send(kafka.changelog, partition, state.records())
                await sender.flush()

        asyncio.run(fill())


def steady_state(devices, moves, cells=2000, seed=11, partitions=4):
    """Each device follows its own stretch of a simulated trajectory from after the model's data."""
    town = {"devices": 1000, "cells": cells, "seed": seed}
    model = train(city(**town, duration="1d"), Recipe(TrainSettings()))
    later = city(**town, duration="3d", start="2024-06-12T06:00:00Z")
    later = later[advance(later, {}, 0, FOREVER).fate == ARRIVAL]
    later = later[np.argsort(later.device_id.astype(str), kind="stable")]
    length = WINDOW + moves
    whole = np.flatnonzero(later.device_id[:-length] == later.device_id[length:])
    starts = np.random.default_rng(seed).choice(whole, devices)
    names = np.array([f"00102{number:010d}" for number in range(devices)], object)
    places = list(range(partitions))
    partition_of = np.array([DefaultPartitioner()(name.encode(), places, places) for name in names])

    def stretch(chosen, steps):
        rows = (starts[chosen] + np.array(steps)[:, None]).ravel()
        return replace(later[rows], device_id=np.tile(names[chosen], len(steps)), offset=np.arange(len(rows)))

    engine, states = Engine(EngineSettings()), []
    for partition in places:
        state = engine.step(stretch(partition_of == partition, range(WINDOW)), State()).change
        # A new epoch, since the topic's offsets start from 0.
        states.append(replace(state, partition=PartitionRecord(epoch=1)))
    return Workload(model, states, stretch(slice(None), range(WINDOW, length)))
