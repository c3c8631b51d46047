"""Where a new consumer group starts, and the history before that point which warms its windows."""

from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition

from nextcell.events import times
from nextcell.events.settings import FOREVER, require
from nextcell.stream.settings import InputSettings


@dataclass(frozen=True)
class Start:
    answer_from: int  # a time; 0 for the earliest record, FOREVER for after the latest
    warm_up: int  # a span

    @classmethod
    def of(cls, settings: InputSettings, timezone: str) -> "Start":
        named = {"earliest": 0, "latest": FOREVER}.get(settings.start_from)
        moment = times.parse_option(settings.start_from, "--start-from", timezone) if named is None else named
        require(named is not None or moment <= times.now(), "--start-from is in the future; use latest")
        return cls(moment, settings.warm_up_span)

    async def offsets(self, consumer: Any, partition: TopicPartition) -> tuple[int, int]:
        """From where to read, and from where to answer. Times are those of Kafka's records."""
        answer_from = await _offset_at(consumer, partition, self.answer_from)
        if not self.warm_up:
            return answer_from, answer_from
        since = min(self.answer_from or FOREVER, times.now()) - self.warm_up
        return await _offset_at(consumer, partition, since), answer_from


async def _offset_at(consumer: Any, partition: TopicPartition, moment: int) -> int:
    if moment <= 0:
        return int((await consumer.beginning_offsets([partition]))[partition])
    end = (await consumer.end_offsets([partition]))[partition]  # first, so that nothing slips in between
    found = moment < FOREVER and (await consumer.offsets_for_times({partition: moment // 1000}))[partition]
    return int(found.offset if found else end)
