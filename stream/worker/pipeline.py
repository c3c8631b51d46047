"""Fetched records to queued outputs and changed windows."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Executor
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from aiokafka import TopicPartition

from nextcell.events import times
from nextcell.events.control import NEVER, Forgotten
from nextcell.events.decode import Decoder
from nextcell.events.device_record import with_erasure_mark
from nextcell.events.sender import Message
from nextcell.events.settings import FOREVER, LogSettings
from nextcell.events.topic_reader import Received, receive
from nextcell.stream import messages
from nextcell.stream.decisions import Step
from nextcell.stream.worker.faust_internals import Fetched, Records
from nextcell.stream.worker.ledger import Ledger
from nextcell.stream.worker.placement import check_keys, check_new_devices
from nextcell.stream.worker.rekey import is_history
from nextcell.stream.worker.wiring import Orders, Wiring

Outputs = list[tuple[str, Iterable[Message]]]  # each kind with its topic, which kinds may share


@dataclass(frozen=True)
class _Result:
    received: Received
    step: Step
    outputs: Outputs


class Pipeline:
    """Its caller holds the consumer's turn."""

    def __init__(self, orders: Orders, wiring: Wiring, ledger: Ledger, executor: Executor) -> None:
        self._orders, self._wiring, self._ledger, self._executor = orders, wiring, ledger, executor
        self._shards, self._rekeyed = wiring.store.shards, orders.inputs.rekey
        self._decoder = Decoder(LogSettings()) if self._rekeyed else orders.decoder
        self._checks_placement = not self._rekeyed and wiring.partitions[orders.source] > 1

    async def process(self, fetched: Fetched) -> None:
        positions = self._ledger.positions
        self._ledger.erase_forgotten()
        live: Records = {}
        for partition, records in fetched.records.items():
            if records[0].offset < positions[partition].next:
                self._ledger.start_over(partition, records[0].offset)
            is_old = partial(self._is_history, partition)
            if not (any(map(is_history, records)) if self._rekeyed else is_old(records[0])):
                live[partition] = records
                continue
            for silent, run in groupby(records, is_old):
                await self._answer({partition: list(run)}, silent)
        if live:
            await self._answer(live, silent=False)
        # Transactions and compaction leave offsets with no record, which would look like lag for ever.
        for partition, offset in fetched.positions.items():
            positions[partition].next = max(positions[partition].next, offset)

    def _is_history(self, partition: int, record: Any) -> bool:
        return record.offset < self._ledger.positions[partition].committed or (
            self._rekeyed and is_history(record)
        )

    async def _answer(self, fetched: Records, silent: bool) -> None:
        wiring = self._wiring
        results = await asyncio.get_running_loop().run_in_executor(
            self._executor, self._compute, fetched, silent
        )
        with wiring.metrics.timing("send"):
            for partition, result in results.items():
                for topic, outputs in result.outputs:
                    await wiring.sender.send(topic, partition % wiring.partitions[topic], outputs)
        # Only now, with the outputs queued, may a checkpoint see the new windows and offsets.
        for partition, result in results.items():
            self._shards[partition].apply(result.step.change)
            self._ledger.positions[partition].next = fetched[partition][-1].offset + 1
            if not self._rekeyed:
                wiring.health.see(len(fetched[partition]), result.received.dead_letters)
            if silent:
                wiring.metrics.count_history(partition, result.step, len(fetched[partition]))
            else:
                wiring.metrics.count_step(partition, result.step, self._orders.engine.model)
                wiring.metrics.count_rejected(result.received)
        if not silent:
            wiring.metrics.count_batch(fetched)

    def _compute(self, fetched: Records, silent: bool) -> dict[int, _Result]:
        # One view of the requests, or a window could be marked as cleansed of events that it was given.
        metrics, forgotten = self._wiring.metrics, copy(self._wiring.forgotten)
        with metrics.timing("decode"):
            received = {
                partition: receive(
                    TopicPartition(self._orders.source, partition), records, self._decoder, forgotten
                )
                for partition, records in fetched.items()
            }
            for part in received.values() if self._checks_placement else ():
                check_keys(part)
        with metrics.timing("engine"):
            batches = [(part.events, self._shards[partition].state) for partition, part in received.items()]
            steps = dict(
                zip(
                    received,
                    self._orders.engine.step_all(batches, FOREVER if silent else times.now()),
                    strict=True,
                )
            )
            self._admit_new_devices(steps, forgotten)
        with metrics.timing("encode"):
            return {
                partition: _Result(
                    received[partition], step, [] if silent else self._outputs(step, received[partition])
                )
                for partition, step in steps.items()
            }

    def _admit_new_devices(self, steps: dict[int, Step], forgotten: Forgotten) -> None:
        new = {partition: step.new_devices for partition, step in steps.items() if step.new_devices}
        if new and self._checks_placement:
            states = {partition: self._shards[partition].state for partition in self._ledger.positions}
            partitions = self._wiring.partitions[self._orders.source]
            ruled_out = check_new_devices(
                new, states, partitions, self._orders.inputs.trust_keys, len(states) == partitions
            )
            for partition in new:
                change = steps[partition].change
                change.partition = replace(change.partition, ruled_out=ruled_out[partition])
        for partition, devices in new.items() if len(forgotten) else ():
            requested, records = forgotten.when(devices), steps[partition].change.devices
            for place in np.flatnonzero(requested != NEVER).tolist():
                records[devices[place]] = with_erasure_mark(records[devices[place]], requested[place])

    def _outputs(self, step: Step, received: Received) -> Outputs:
        kafka, key_of = self._orders.kafka, received.device_keys.__getitem__
        outputs: Outputs = [
            (getattr(kafka, kind), zip(map(key_of, written.rows.tolist()), written.values, strict=True))
            for kind, written in messages.of(step).items()
        ]
        letters = [(letter.key, messages.dead_letter(letter)) for letter in received.dead_letters]
        return [*outputs, (kafka.dead_letters, letters)]
