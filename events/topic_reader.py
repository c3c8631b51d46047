"""Kafka records as events, and the end of the input topic read outside any consumer group."""

import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from aiokafka import TopicPartition

from nextcell.events.batch import MAX_ID_LENGTH, DeadLetter, EventBatch
from nextcell.events.control import NEVER, Forgotten
from nextcell.events.decode import Decoder
from nextcell.events.errors import NextcellError
from nextcell.events.kafka import open_reader
from nextcell.events.kafka_settings import KafkaSettings

FIRST_RECEIVED = "nextcell-received-ms"  # a header
_SILENCE_S = 60
_MILLISECOND = 1000


@dataclass(frozen=True)
class Received:
    events: EventBatch
    records: Sequence[Any]  # aiokafka's, one for each event
    dead_letters: list[DeadLetter]
    forgotten: int  # events left out, since their device was forgotten after they were sent


def received_at(record: Any) -> int:
    """A re-keyed record carries the time of the one that it was made from."""
    return int(dict(record.headers).get(FIRST_RECEIVED) or record.timestamp) * _MILLISECOND


def receive(records: Sequence[Any], decoder: Decoder, forgotten: Forgotten) -> Received:
    offsets = np.array([record.offset for record in records], np.int64)
    decoded, letters = decoder.decode([record.value for record in records], offsets), []
    for row, fault in decoded.faults.items():
        record = records[row]
        source = {"topic": record.topic, "partition": record.partition, "offset": record.offset}
        letters.append(
            DeadLetter(*fault, source, record.value or b"", record.key and record.key[: 4 * MAX_ID_LENGTH])
        )
    if letters:
        records = [record for row, record in enumerate(records) if row not in decoded.faults]
    events = decoded.events
    if decoded.second_pass.any():
        events = decoded.as_of(np.array(list(map(received_at, records))))
    if len(forgotten):
        requested = forgotten.when(events.device_id.tolist())
        erased = {
            row
            for row in np.flatnonzero(requested != NEVER).tolist()
            if forgotten.was_sent_before(
                events.device_id[row], records[row], received_at(records[row]), requested[row]
            )
        }
        if erased:
            kept = [row for row in range(len(events)) if row not in erased]
            return Received(
                events[np.array(kept, np.int64)], [records[row] for row in kept], letters, len(erased)
            )
    return Received(events, records, letters, 0)


async def newest_records(kafka: KafkaSettings, partitions: int, most: int) -> AsyncIterator[list[Any]]:
    """About `most` of the input that is there now, the same share of each partition, in lists from one."""
    unread = [TopicPartition(kafka.handovers, partition) for partition in range(partitions)]
    async with open_reader(kafka) as reader:
        reader.assign(unread)
        first, end = await reader.beginning_offsets(unread), await reader.end_offsets(unread)
        share = min(1, most / max(sum(end.values()) - sum(first.values()), 1))
        for partition in unread:
            reader.seek(partition, end[partition] - int((end[partition] - first[partition]) * share))
        heard = time.monotonic()
        while unread := [p for p in unread if await reader.position(p) < end[p]]:
            for partition, fetched in (await reader.getmany(*unread, timeout_ms=200)).items():
                yield [record for record in fetched if record.offset < end[partition]]
                heard = time.monotonic()
            if time.monotonic() - heard > _SILENCE_S:
                raise NextcellError(f"Kafka at {kafka.brokers} has sent nothing for {_SILENCE_S} s")
