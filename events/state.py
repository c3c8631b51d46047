"""Everything the engine remembers about one partition of its input, and its form as keyed records."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat

import numpy as np
import orjson

from nextcell.events.arrays import Floats, Ints
from nextcell.events.device_record import FORMAT_VERSION, Devices, progress, unpack, with_erasure_mark
from nextcell.events.errors import NextcellError

# A device's key is its id in UTF-8, where the byte 0xFF never occurs.
_CELL_PREFIX = b"\xffc"
_PARTITION_KEY = b"\xffp"
_SNAPSHOT_PREFIX = b"\xffs"
_VERSION_BYTE = bytes([FORMAT_VERSION])

NO_HISTORY = -1


@dataclass(frozen=True)
class PartitionRecord:
    topic: str = ""  # whose offsets these are
    epoch: int = 0  # grows when offsets start over, so that old ones are not mistaken for new
    offset: int = -1  # the last input applied
    committed: int = 0  # no restart in this epoch reads from before here
    watermark: int = 0  # the event time that the partition has surely reached
    run_length: int = 0  # events since the watermark last moved, and the earliest of their times
    run_earliest: int = 0
    history_from: int = NO_HISTORY  # the windows may lack input from here up to the commit
    whole_from: int = 0  # if the changelog starts after this offset, it has lost windows
    ruled_out: list[str] = field(default_factory=list)  # partitioners that would put a device elsewhere
    rules: dict[str, Floats] = field(default_factory=dict)  # live thresholds, by what they control

    def pack(self) -> bytes:
        return _VERSION_BYTE + orjson.dumps(self, option=orjson.OPT_SERIALIZE_NUMPY)

    @classmethod
    def unpack(cls, value: bytes) -> "PartitionRecord":
        record = cls(**orjson.loads(value[1:]))
        return replace(record, rules={name: np.array(rule) for name, rule in record.rules.items()})


@dataclass
class State:
    """A partition's state, or a change to it. In a change, an empty record or name is a removal."""

    devices: dict[str, bytes] = field(default_factory=dict)
    snapshots: dict[str, bytes] = field(default_factory=dict)
    cell_names: dict[int, str] = field(default_factory=dict)
    partition: PartitionRecord = field(default_factory=PartitionRecord)

    def merge(self, change: "State") -> None:
        self.devices.update(change.devices)
        self.snapshots.update(change.snapshots)
        self.cell_names.update(change.cell_names)
        self.partition = change.partition

    def drop(self, devices: Iterable[str], cells: Iterable[int] = ()) -> None:
        for device in devices:
            self.devices.pop(device, None)
            self.snapshots.pop(device, None)
        for cell in cells:
            del self.cell_names[cell]

    def removal(self, devices: Iterable[str], cells: Iterable[int] = ()) -> "State":
        emptied = dict.fromkeys(devices, b"")
        return State(emptied, dict(emptied), dict.fromkeys(cells, ""), self.partition)

    def mark_erasure(self, device: str, requested: int) -> None:
        for held in (self.devices, self.snapshots):
            if device in held:
                held[device] = with_erasure_mark(held[device], requested)

    def records(self) -> tuple[list[bytes], list[bytes | None]]:
        """Keys and values. No prefix of them holds a window without its names or its snapshot."""
        named = {
            _name_key(cell): _VERSION_BYTE + name.encode() for cell, name in self.cell_names.items() if name
        }
        unnamed = [_name_key(cell) for cell, name in self.cell_names.items() if not name]
        snapshots = map(_SNAPSHOT_PREFIX.__add__, map(str.encode, self.snapshots))
        keys = [*named, _PARTITION_KEY, *snapshots, *map(str.encode, self.devices), *unnamed]
        values = [*named.values(), self.partition.pack(), *self.snapshots.values(), *self.devices.values()]
        return keys, [value or None for value in values] + [None] * len(unnamed)

    def restore(self, key: bytes, value: bytes | None) -> bool:
        """Apply one stored record. False if it is older than what we hold, which is then kept."""
        if value is not None and value[:1] != _VERSION_BYTE:
            raise NextcellError(
                f"the stored windows are not in format {FORMAT_VERSION}, the one this release reads; "
                "upgrade nextcell, or start afresh under another --prefix"
            )
        if not key.startswith(b"\xff"):
            if value is not None:
                return _keep_newer(self.devices, key.decode(), value)
            self.drop([key.decode()])
        elif key.startswith(_SNAPSHOT_PREFIX):
            device = key.removeprefix(_SNAPSHOT_PREFIX).decode()
            if value is not None:
                _keep_newer(self.devices, device, value)  # a crash may have come before the record
                return _keep_newer(self.snapshots, device, value)
            self.snapshots.pop(device, None)
        elif value is not None and key == _PARTITION_KEY:
            record = PartitionRecord.unpack(value)
            if (record.epoch, record.offset) < (self.partition.epoch, self.partition.offset):
                return False
            self.partition = record
        elif key.startswith(_CELL_PREFIX):
            cell = int.from_bytes(key.removeprefix(_CELL_PREFIX), "little", signed=True)
            self.cell_names.pop(cell, None)
            self.cell_names |= {cell: value[1:].decode()} if value else {}
        return True


def unpack_devices(wanted: Iterable[tuple[State, Sequence[str]]], room: Ints) -> Devices:
    """Those with these ids in these states, one state after another."""
    records, snapshots = list[bytes](), list[bytes]()
    for state, ids in wanted:
        records += map(state.devices.get, ids, repeat(b""))
        snapshots += map(state.snapshots.get, ids, repeat(b""))
    return unpack(records, snapshots, room)


def _keep_newer(held: dict[str, bytes], device: str, value: bytes) -> bool:
    if is_newer := device not in held or progress(value) >= progress(held[device]):
        held[device] = value
    return is_newer


def _name_key(cell: int) -> bytes:
    return _CELL_PREFIX + cell.to_bytes(8, "little", signed=True)
