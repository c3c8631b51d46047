"""The job that every peer does with nextcell's own engine, so that only the frameworks differ.

To be generous, no peer stores cell names or thresholds, checks keys, or keeps metrics. Each is started
as `python -m benchmarks.peers.NAME BROKERS PREFIX FOLDER`.
"""

import gc
import sys
from collections import defaultdict
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np
import torch

import nextcell
from nextcell.events import times
from nextcell.events.decode import Decoder
from nextcell.events.kafka_settings import KafkaSettings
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
    """Records and snapshots by device, for a peer to fall back on until its own store has them."""
    with np.load(FOLDER / "windows.npz") as stored:
        devices, data, ends = stored["devices"].tolist(), stored["data"].tobytes(), stored["ends"].tolist()
        values = (data[start:end] for start, end in pairwise([0, *ends]))
        records, snapshots = (dict(zip(devices, values, strict=False)) for _ in range(2))
    gc.freeze()  # as a worker does, once all is loaded
    return records, snapshots


def answer(partition, values, offsets, records, snapshots):
    """The outputs as (topic, key, value), and the change, which these two dicts have taken in."""
    state = _states[partition]
    state.devices, state.snapshots = records, snapshots
    step = _engine.step(_decoder.decode(values, np.array(offsets)).events, state, times.now())
    state.merge(step.change)
    outputs, key_of = [], list(map(str.encode, step.events.device_id.tolist())).__getitem__
    for kind, written in messages.of(step).items():
        outputs += zip(repeat(getattr(KAFKA, kind)), map(key_of, written.rows.tolist()), written.values)
    return outputs, step.change
