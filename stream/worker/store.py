"""The storage behind the Faust table: one `State` per partition, kept in step with its changelog."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from faust.stores import STORES, base
from faust.types import TP, EventT

from nextcell.events.sender import Receipt
from nextcell.events.state import State

URL = "nextcell://local"


@dataclass
class Shard:
    state: State = field(default_factory=State)
    unwritten: State | None = None  # the part of `state` that the changelog lacks
    being_written: bool = False  # a part that was taken from `unwritten` is not yet acknowledged
    changelog_end: int = 0  # `state` holds every changelog record before this offset
    outdated: bool = False  # the changelog ends in stale records, which compaction would keep
    erased: set[str] = field(default_factory=set)  # on request; an evicted worker may yet write them back

    def apply(self, change: State) -> None:
        self.state.merge(change)
        self.unwritten = self.unwritten or State()
        self.unwritten.merge(change)

    def remove(self, devices: list[str], cells: Sequence[int] = ()) -> None:
        self.apply(self.state.removal(devices, cells))
        self.state.drop(devices, cells)

    def restore(self, records: Sequence[Any]) -> None:
        """After a stale record, a deletion may be an evicted worker's. One that is due is soon made again."""
        for record in records:
            if record.offset >= self.changelog_end and not (self.outdated and record.value is None):
                self.outdated |= not self.state.restore(record.key, record.value)
        self.changelog_end = max(self.changelog_end, records[-1].offset + 1)

    def take_due(self, changelog_end: int) -> State | None:
        """What to write now. After a write by anyone else, that is everything."""
        due, self.unwritten = self.unwritten, None
        if changelog_end != self.changelog_end or self.outdated:
            self.changelog_end, self.outdated = changelog_end, False
            changes, due = (due or State(), self.state), self.state.removal(self.erased)
            for change in changes:
                due.merge(change)
        self.being_written = due is not None
        return due

    def written(self, receipts: list[Receipt]) -> None:
        self.being_written = False
        for receipt in receipts:
            if receipt.first_offset == self.changelog_end:  # if not, `take_due` will find the end elsewhere
                self.changelog_end += receipt.count


class WindowStore(base.Store[str, bytes]):
    """Reads as a mapping of device to record. It is written in batches, through `shards`."""

    logger = logging.getLogger("faust.stores")

    def __post_init__(self) -> None:
        self.shards: defaultdict[int, Shard] = defaultdict(Shard)

    def persisted_offset(self, tp: TP) -> int:
        """Faust recovers from here on, so a rebalance does not re-read a partition that we keep."""
        return self.shards[tp.partition].changelog_end - 1

    def apply_changelog_batch(
        self, batch: Iterable[EventT[Any]], to_key: Callable[[Any], str], to_value: Callable[[Any], bytes]
    ) -> None:
        """Faust is shown the last record of each fetch, as a progress mark; `Shard.restore` applies all."""

    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], newly_assigned: set[TP], generation_id: int = 0
    ) -> None:
        for partition in self.shards.keys() - {tp.partition for tp in assigned}:
            del self.shards[partition]

    def reset_state(self) -> None:
        self.shards.clear()

    def __getitem__(self, device: str) -> bytes:
        for shard in self.shards.values():
            if device in shard.state.devices:
                return shard.state.devices[device]
        raise KeyError(device)

    def __iter__(self) -> Iterator[str]:
        return (device for shard in self.shards.values() for device in shard.state.devices)

    def __len__(self) -> int:
        return sum(len(shard.state.devices) for shard in self.shards.values())

    def _refuse(self, *arguments: Any, **options: Any) -> Any:
        raise TypeError("windows change only through the engine, and are backed up by their changelog")

    __setitem__ = __delitem__ = backup_partition = restore_backup = _refuse


STORES.aliases["nextcell"] = f"{__name__}:WindowStore"
