"""Events to the input topic, keyed by device."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache

import numpy as np
from aiokafka.partitioner import murmur2

from nextcell.events.batch import EventBatch
from nextcell.events.decode import encode
from nextcell.events.errors import NextcellError
from nextcell.events.kafka import ensure_input_topic
from nextcell.events.sender import Message, open_sender
from nextcell.events.settings import SECOND, KafkaSettings
from nextcell.producers.settings import PaceSettings

_BATCH = 20_000
_TICK_S = 0.005  # events due within one tick leave together


def publish(
    batches: Iterable[EventBatch], kafka: KafkaSettings, pace: PaceSettings, on_sent: Callable[[int], None]
) -> int:
    """Returns the number of events, once Kafka has acknowledged them all."""
    queued = 0

    def count(sent: int) -> None:
        nonlocal queued
        on_sent(queued := sent)

    try:
        return asyncio.run(_publish(batches, kafka, pace, count))
    except NextcellError as error:
        raise NextcellError(
            f"{error}{f'; about {queued:,} events had been sent' if queued else ''}"
        ) from error


async def _publish(
    batches: Iterable[EventBatch], kafka: KafkaSettings, pace: PaceSettings, on_sent: Callable[[int], None]
) -> int:
    partitions = await ensure_input_topic(kafka)

    @lru_cache(maxsize=2**20)
    def route(device: str) -> tuple[int, bytes]:
        """As Kafka's Java client does it, so that other producers can write to the same topic."""
        key = device.encode()
        return (murmur2(key) & 0x7FFFFFFF) % partitions, key

    sent = 0
    async with open_sender(kafka) as sender:
        async for events in _when_due(batches, pace.speed):
            by_partition: defaultdict[int, list[Message]] = defaultdict(list)
            for (partition, key), value in zip(
                map(route, events.device_id.tolist()), encode(events), strict=True
            ):
                by_partition[partition].append((key, value))
            for partition, messages in by_partition.items():
                await sender.send(kafka.handovers, partition, messages)
            sent += len(events)
            on_sent(sent)
        await sender.flush()
    return sent


async def _when_due(batches: Iterable[EventBatch], speed: float | None) -> AsyncIterator[EventBatch]:
    """No event leaves before its own time, or a worker would refuse it as dated in the future."""
    origin: tuple[int, float] | None = None
    for events in (part for batch in batches for part in batch.split(_BATCH)):
        origin = origin or (int(events.time[0]), time.time())
        due = events.time / SECOND
        if speed is not None:
            due = np.maximum(due, origin[1] + (events.time - origin[0]) / SECOND / speed)
        done = 0
        while done < len(events):
            wait = due[done] - time.time()
            await asyncio.sleep(max(wait, _TICK_S) if wait > 0 else 0)
            ready = max(int(np.searchsorted(due, time.time(), side="right")), done + 1)
            yield events[done:ready]
            done = ready
