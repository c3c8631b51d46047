"""Reading the end of the input topic, outside any consumer group."""

import asyncio
import sys
import time
from dataclasses import replace

import numpy as np
from aiokafka import AIOKafkaConsumer, TopicPartition

from nextcell.events.batch import EventBatch
from nextcell.events.decode import decode
from nextcell.events.errors import NextcellError
from nextcell.events.kafka import client_options, connected, ensure_input_topic
from nextcell.events.settings import KafkaSettings

_SILENCE_S = 60


def read_newest(kafka: KafkaSettings, most: int) -> list[EventBatch]:
    """Up to `most` of the records that are there now, the same share of each partition. Skips bad ones."""
    return asyncio.run(_read_newest(kafka, most))


async def _read_newest(kafka: KafkaSettings, most: int) -> list[EventBatch]:
    partitions = [TopicPartition(kafka.handovers, p) for p in range(await ensure_input_topic(kafka))]
    options = {
        "auto_offset_reset": "earliest",
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
    }
    async with connected(AIOKafkaConsumer(**client_options(kafka), **options), kafka) as consumer:
        consumer.assign(partitions)
        first, end = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        share = min(1, most / max(sum(end.values()) - sum(first.values()), 1))
        for partition in partitions:
            consumer.seek(partition, end[partition] - int((end[partition] - first[partition]) * share))
        batches = []
        heard = time.monotonic()
        while partitions := [p for p in partitions if await consumer.position(p) < end[p]]:
            for partition, fetched in (await consumer.getmany(*partitions, timeout_ms=200)).items():
                values = [record.value for record in fetched if record.offset < end[partition]]
                batches.append(_sharing_ids(decode(values, np.arange(len(values))).events))
                heard = time.monotonic()
            if time.monotonic() - heard > _SILENCE_S:
                raise NextcellError(f"Kafka at {kafka.brokers} has sent nothing for {_SILENCE_S} s")
        return batches


def _sharing_ids(events: EventBatch) -> EventBatch:
    """One string per distinct id, in place of two per event."""
    device_id, cell_id = (
        np.array(list(map(sys.intern, ids)), object) for ids in (events.device_id, events.cell_id)
    )
    return replace(events, device_id=device_id, cell_id=cell_id)
