"""The job of `nextcell serve` as an ordinary Faust agent, with the same model, windows and messages.

usage: plain_faust.py BROKERS PREFIX MODELS BATCH_SIZE

With a batch size of 1 it is the textbook agent. Above that it uses `take_events`, and calls the model
once per batch. Both write the table and send each output through Faust. To be generous, neither stores
cell names or the threshold, nor waits for acknowledgements before it commits.
"""

import sys
from collections import defaultdict

import faust
import numpy as np
import torch
import uvloop

from nextcell.events.decode import Decoder
from nextcell.events.kafka_settings import KafkaSettings
from nextcell.events.settings import LogSettings
from nextcell.events.state import PartitionRecord, State
from nextcell.models.registry import Registry
from nextcell.stream import messages
from nextcell.stream.engine import Engine
from nextcell.stream.settings import EngineSettings

brokers, prefix, models, batch_size = sys.argv[1:]
kafka = KafkaSettings(brokers, prefix)
torch.set_num_threads(1)
uvloop.install()
engine = Engine(EngineSettings(), Registry(models).load_current(torch.device("cpu")))
app = faust.App(
    prefix,
    broker=f"kafka://{brokers}",
    web_enabled=False,
    topic_allow_declare=False,
    topic_disable_leader=True,
    topic_partitions=kafka.partitions,
    table_standby_replicas=0,
    key_serializer="raw",
    value_serializer="raw",
    producer_compression_type="snappy",
    producer_linger=0.005,
    broker_max_poll_records=4096,
)
table = app.Table("windows", changelog_topic=app.topic(kafka.changelog, acks=False), value_type=bytes)
table.key_serializer = table.value_serializer = "raw"
topics, decoder = {kind: app.topic(getattr(kafka, kind)) for kind in messages.KINDS}, Decoder(LogSettings())
states = defaultdict(lambda: State(partition=PartitionRecord(epoch=1)))


async def handle(partition, received):
    events = decoder.decode([m.value for m in received], np.array([m.offset for m in received])).events
    state = states[partition]
    state.devices = {m.key.decode(): table.data.get(m.key, b"") for m in received}
    step = engine.step(events, state)
    state.merge(step.change)
    for kind, written in messages.of(step).items():
        for device, value in zip(written.causes.device_id, written.values, strict=True):
            await topics[kind].send(key=device.encode(), value=value, partition=partition)
    return step.change.devices


@app.agent(app.topic(kafka.handovers))
async def predict(stream):
    if batch_size == "1":
        async for event in stream.events():
            for device, window in (await handle(event.message.partition, [event.message])).items():
                table[device.encode()] = window
    async for batch in stream.take_events(int(batch_size), within=0.2):
        by_partition = defaultdict(list)
        for event in batch:
            by_partition[event.message.partition].append(event.message)
        for partition, received in by_partition.items():
            for device, window in (await handle(partition, received)).items():
                # `table[key] = value` would write to the partition of the batch's last event.
                table.data[device.encode()] = window
                table.send_changelog(partition, device.encode(), window)


faust.Worker(app, loglevel="warning", quiet=True).execute_from_commandline()
