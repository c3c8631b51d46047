"""Fetched records to outputs, and the order of writes that loses nothing."""

import asyncio
import logging
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nextcell.events.batch import MAX_ID_LENGTH, DeadLetter, EventBatch
from nextcell.events.decode import decode
from nextcell.events.errors import NextcellError
from nextcell.events.kafka import check_changelog_size
from nextcell.events.sender import Message, Sender
from nextcell.events.settings import KafkaSettings
from nextcell.events.state import State
from nextcell.stream import messages
from nextcell.stream.decisions import ACCEPTED, Decisions, Step
from nextcell.stream.engine import Engine
from nextcell.stream.expiry import sweep
from nextcell.stream.worker.faust_internals import BatchConsumer, Records
from nextcell.stream.worker.metrics import Metrics
from nextcell.stream.worker.store import Shard, WindowStore

logger = logging.getLogger(__name__)

_SWEEPS_PER_RETENTION = 30


@dataclass(frozen=True)
class Wiring:
    """What the pipeline reads from and writes to."""

    kafka: KafkaSettings
    partitions: dict[str, int]  # of each topic
    consumer: BatchConsumer
    store: WindowStore
    sender: Sender


@dataclass
class _Position:
    committed: int
    next: int
    has_commit: bool = False
    swept_at: int = 0  # the watermark then


@dataclass(frozen=True)
class _Result:
    step: Step
    dead_letters: list[DeadLetter]
    outputs: dict[str, list[Message]]  # by topic


class Pipeline:
    """Its caller holds the consumer's turn."""

    def __init__(self, wiring: Wiring, engine: Engine, metrics: Metrics, executor: Executor) -> None:
        self._wiring, self._engine, self._metrics, self._executor = wiring, engine, metrics, executor
        self._shards = wiring.store.shards
        self._positions: dict[int, _Position] = {}

    @property
    def has_news(self) -> bool:
        return any(shard.unwritten or shard.outdated for shard in self._shards.values())

    @property
    def unwritten_windows(self) -> int:
        return sum(len(shard.unwritten.devices) for shard in self._shards.values() if shard.unwritten)

    async def take_up(self) -> list[int]:
        """Start on a recovered assignment, and return its partitions."""
        self._check_size()
        topic = self._wiring.kafka.handovers
        for partition, (start, is_commit) in (await self._wiring.consumer.rewind()).items():
            self._positions[partition] = _Position(start, start, is_commit)
            shard = self._shards[partition]
            record = shard.state.partition
            if record.offset >= 0 and (start < record.committed or not is_commit or record.topic != topic):
                self._start_over(partition, start)
            shard.apply(State(partition=replace(shard.state.partition, topic=topic)))
            self._sweep(partition)
        return sorted(self._positions)

    async def process(self, fetched: Records) -> None:
        for partition, records in fetched.items():
            if records[0].offset < self._positions[partition].next:
                self._start_over(partition, records[0].offset)
        results = await asyncio.get_running_loop().run_in_executor(self._executor, self._compute, fetched)
        wiring = self._wiring
        with self._metrics.timing("send"):
            for partition, result in zip(fetched, results, strict=True):
                for topic, outputs in result.outputs.items():
                    await wiring.sender.send(topic, partition % wiring.partitions[topic], outputs)
        # Only now, with the outputs queued, may a checkpoint see the new windows and offsets.
        for (partition, records), result in zip(fetched.items(), results, strict=True):
            self._shards[partition].apply(result.step.change)
            self._positions[partition].next = records[-1].offset + 1
            self._metrics.count_step(partition, result.step, result.dead_letters)
        self._metrics.count_batch(fetched)

    async def checkpoint(self) -> bool:
        """Outputs, then windows, then offsets. False if the group has given our partitions away.

        After a crash at any point, outputs are not behind the changelog, nor the changelog behind the
        commit. An event that its window has already seen is skipped, and it has its output. Any other
        event meets the same window as before, and its output is sent again with the same id.
        """
        if not self._positions:
            return True
        with self._metrics.timing("checkpoint"):
            await self._wiring.sender.flush()
            await self._check_input()
            # Committing the old offsets changes nothing, but fails if we are no longer in the group.
            old_offsets = {partition: at.committed for partition, at in self._positions.items()}
            if member := await self._wiring.consumer.commit_input(old_offsets):
                for position in self._positions.values():
                    position.has_commit = True
                await self._write_windows()
                member = await self._commit()
        if not member:
            logger.warning("the group moved on without this worker; its recent outputs will be sent again")
            self._drop_unwritten()
        self._measure()
        return member

    async def hand_over(self) -> None:
        """The second checkpoint stores the first one's commit, by which a later rewind is recognised."""
        try:
            if await self.checkpoint():
                await self.checkpoint()
        finally:
            self._drop_unwritten()

    def _compute(self, fetched: Records) -> list[_Result]:
        kafka = self._wiring.kafka
        with self._metrics.timing("decode"):
            decoded = [self._decode(records) for records in fetched.values()]
        with self._metrics.timing("engine"):
            states = (self._shards[partition].state for partition in fetched)
            steps = self._engine.step_all([(events, next(states)) for events, _ in decoded])
        results = []
        with self._metrics.timing("encode"):
            for step, (_, letters) in zip(steps, decoded, strict=True):
                accepted = step.decisions.outcome == ACCEPTED
                sent, withheld = step.decisions[accepted], step.decisions[~accepted]
                outputs: dict[str, list[Message]] = {topic: [] for topic in kafka.outputs}
                outputs[kafka.predictions] += _keyed(sent, messages.predictions(sent))
                outputs[kafka.abstentions] += _keyed(withheld, messages.abstentions(withheld))
                outputs[kafka.dead_letters] += [
                    (letter.key, messages.dead_letter(letter)) for letter in letters
                ]
                results.append(_Result(step, letters, outputs))
        return results

    def _decode(self, records: list[Any]) -> tuple[EventBatch, list[DeadLetter]]:
        topic = self._wiring.kafka.handovers
        keys = [record.key for record in records] if self._wiring.partitions[topic] > 1 else None
        offsets = np.array([record.offset for record in records], np.int64)
        decoded = decode([record.value for record in records], offsets, keys)
        letters = []
        for row, fault in decoded.faults.items():
            record = records[row]
            source = {"topic": topic, "partition": record.partition, "offset": record.offset}
            key = record.key and record.key[: 4 * MAX_ID_LENGTH]
            letters.append(DeadLetter(*fault, source, record.value or b"", key))
        return decoded.events, letters

    def _check_size(self) -> None:
        kafka, found = self._wiring.kafka, self._wiring.consumer.input_size()
        check_changelog_size(
            kafka, found or self._wiring.partitions[kafka.handovers], self._wiring.partitions[kafka.changelog]
        )

    async def _check_input(self) -> None:
        """Kafka drops a deleted topic's commits. Ours must not land on a new topic of the same name."""
        self._check_size()
        committed = await self._wiring.consumer.partitions_with_commits()
        if any(at.has_commit and partition not in committed for partition, at in self._positions.items()):
            await self._write_windows()
            raise NextcellError(
                f"{self._wiring.kafka.handovers} was deleted under this worker; "
                "run nextcell serve again to read the new topic from its start"
            )

    async def _write_windows(self) -> None:
        wiring = self._wiring
        receipts = {}
        for partition, end in (await wiring.consumer.changelog_ends(self._positions)).items():
            if due := self._shards[partition].due(end):
                receipts[partition] = await wiring.sender.send(
                    wiring.kafka.changelog, partition, due.records()
                )
        await wiring.sender.flush()
        for partition, written in receipts.items():
            self._shards[partition].written(written)

    async def _commit(self) -> bool:
        moved = {partition: at.next for partition, at in self._positions.items() if at.next != at.committed}
        if moved and not await self._wiring.consumer.commit_input(moved):
            return False
        for partition, offset in moved.items():
            position, shard = self._positions[partition], self._shards[partition]
            position.committed = offset
            shard.apply(State(partition=replace(shard.state.partition, committed=offset)))
            since_sweep = shard.state.partition.watermark - position.swept_at
            if since_sweep > self._engine.settings.retention_span / _SWEEPS_PER_RETENTION:
                self._sweep(partition)
        return True

    def _drop_unwritten(self) -> None:
        """A shard with changes that were never written is recovered afresh after the rebalance."""
        for partition in self._positions:
            if self._shards[partition].unwritten:
                self._shards[partition] = Shard()
            self._metrics.forget_partition(partition)
        self._positions = {}

    def _start_over(self, partition: int, offset: int) -> None:
        logger.warning(
            "partition %d starts again at offset %d: the group was rewound or the topic is a new one. "
            "Windows are kept, so events that they have already seen will abstain as late",
            partition,
            offset,
        )
        shard = self._shards[partition]
        record = shard.state.partition
        shard.apply(State(partition=replace(record, epoch=record.epoch + 1, offset=-1, committed=offset)))
        self._positions[partition] = _Position(offset, offset)

    def _sweep(self, partition: int) -> None:
        shard = self._shards[partition]
        found = sweep(shard.state, self._engine.settings.retention_span)
        if found.idle:
            shard.remove(found.idle)
        self._positions[partition].swept_at = shard.state.partition.watermark
        self._metrics.count_sweep(partition, found)

    def _measure(self) -> None:
        self._metrics.devices.set(len(self._wiring.store))
        for partition, position in self._positions.items():
            end = self._wiring.consumer.input_end(partition) or 0
            self._metrics.lag.labels(partition).set(max(end - position.next, 0))


def _keyed(decisions: Decisions, values: list[bytes]) -> list[Message]:
    return list(zip(map(str.encode, decisions.events.device_id.tolist()), values, strict=True))
