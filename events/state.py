"""Everything the engine remembers about one partition of its input, and its form as keyed records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import orjson

from nextcell.events.arrays import Floats
from nextcell.events.device_record import FORMAT_VERSION, progress
from nextcell.events.errors import NextcellError

# A device's key is its id in UTF-8, where the byte 0xFF never occurs.
_CELL_PREFIX = b"\xffc"
_PARTITION_KEY = b"\xffp"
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
    cell_names: dict[int, str] = field(default_factory=dict)
    partition: PartitionRecord = field(default_factory=PartitionRecord)

    def merge(self, change: "State") -> None:
        self.devices.update(change.devices)
        self.cell_names.update(change.cell_names)
        self.partition = change.partition

    def drop(self, devices: Iterable[str], cells: Iterable[int]) -> None:
        for device in devices:
            del self.devices[device]
        for cell in cells:
            del self.cell_names[cell]

    def records(self) -> Iterator[tuple[bytes, bytes | None]]:
        """Names come first and go last, so that no prefix of these holds a window with a nameless cell."""
        for cell, name in self.cell_names.items():
            if name:
                yield _name_key(cell), _VERSION_BYTE + name.encode()
        yield _PARTITION_KEY, self.partition.pack()
        for device, record in self.devices.items():
            yield device.encode(), record or None
        yield from ((_name_key(cell), None) for cell, name in self.cell_names.items() if not name)

    def restore(self, key: bytes, value: bytes | None) -> bool:
        """Apply one stored record. False if it is older than what we hold, which is then kept."""
        if value is not None and value[:1] != _VERSION_BYTE:
            raise NextcellError(
                f"the stored windows are not in format {FORMAT_VERSION}, the one this release reads; "
                "upgrade nextcell, or start afresh under another --prefix"
            )
        if not key.startswith(b"\xff"):
            device = key.decode()
            held = self.devices.get(device)
            if value is None:
                self.devices.pop(device, None)
            elif held is not None and progress(value) < progress(held):
                return False
            else:
                self.devices[device] = value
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


def _name_key(cell: int) -> bytes:
    return _CELL_PREFIX + cell.to_bytes(8, "little", signed=True)
