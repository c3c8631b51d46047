"""The job that every peer does with nextcell's own engine, so that only the frameworks differ.

To be generous, no peer stores cell names or thresholds, checks keys, or keeps metrics. Each is started
as `python -m benchmarks.peers.NAME BROKERS PREFIX FOLDER`.
"""

import gc
import sys
from collections import defaultdict
from itertools import repeat
from pathlib import Path

import numpy as np
import torch

import nextcell
from nextcell.events import times
from nextcell.events.decode import Decoder
from nextcell.events.device_record import pack, unpack
from nextcell.events.device_table import DeviceTable
from nextcell.events.kafka_settings import KafkaSettings
from nextcell.events.keys import keys_of
from nextcell.events.settings import LogSettings
from nextcell.events.state import PartitionRecord, State
from nextcell.stream import messages
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings

BATCH = EngineSettings().batch_size
KAFKA, FOLDER = KafkaSettings(*sys.argv[1:3]), Path(sys.argv[3])
LIBRDKAFKA_PRODUCER = {"compression.type": "snappy", "linger.ms": 20, "enable.idempotence": True}

torch.set_num_threads(1)
gc.set_threshold(100_000)
_engine, _decoder = Engine(EngineSettings(), nextcell.load(FOLDER, device="cpu")), Decoder(LogSettings())
_states = defaultdict(lambda: State(partition=PartitionRecord(epoch=1)))


def first_windows():
    """By device, for a peer to fall back on until its own store has the device."""
    with np.load(FOLDER / "windows.npz") as stored:
        data, ends = stored["data"].tobytes(), stored["ends"].tolist()
        windows = {
            device: data[start:end]
            for device, start, end in zip(stored["devices"].tolist(), [0, *ends], ends, strict=False)
        }
    gc.freeze()  # as a worker does, once all is loaded
    return windows


def answer(partition, values, offsets, windows):
    """The outputs as (topic, key, value), and the changed windows, which are given in order of first use."""
    state, ids = _states[partition], np.array(list(windows), object)
    # The engine reads windows from a table. This one lasts for a batch; the peer's own store keeps them.
    state.devices = DeviceTable()
    state.devices.restore(ids, unpack(keys_of(windows), list(windows.values())), np.ones(len(ids), bool))
    step = _engine.step(_decoder.decode(values, np.array(offsets)).events, state, times.now())
    state.cell_names.update(step.change.cell_names)
    state.partition = step.change.partition
    outputs, key_of = [], list(map(str.encode, step.events.device_id.tolist())).__getitem__
    for kind, written in messages.of(step).items():
        outputs += zip(repeat(getattr(KAFKA, kind)), map(key_of, written.rows.tolist()), written.values)
    return outputs, dict(zip(windows, pack(step.change.devices), strict=True))
