"""Quix Streams: a stateful step passes on each device's state, and a BatchingSink calls the model.

Sinks are flushed before the changelog is written, so the sink can store the new windows too.
"""

import tempfile

from confluent_kafka import Producer
from quixstreams import Application
from quixstreams.sinks import BatchingSink

from benchmarks.peers.job import BATCH, FOLDER, KAFKA, LIBRDKAFKA_PRODUCER, answer

producer = Producer({"bootstrap.servers": KAFKA.brokers, **LIBRDKAFKA_PRODUCER})


class Predicting(BatchingSink):
    def write(self, batch):
        for items in map(list, batch.iter_chunks(BATCH)):
            states = {item.key: item.value[1] for item in items}
            values, offsets = [item.value[0] for item in items], [item.offset for item in items]
            outputs, snapshots, records = answer(batch.partition, values, offsets)
            for topic, key, value in outputs:
                producer.produce(topic, value, key, batch.partition)
            for name, changed in (("s", snapshots), ("r", records)):
                for device, value in changed.items():
                    states[device].set_bytes(name, value)
            producer.poll(0)
        producer.flush()


app = Application(
    KAFKA.brokers,
    consumer_group=KAFKA.prefix,
    auto_offset_reset="earliest",
    commit_interval=1.0,
    state_dir=tempfile.mkdtemp(dir=FOLDER),
    producer_extra_config=LIBRDKAFKA_PRODUCER,
    loglevel="WARNING",
)
source = app.topic(KAFKA.handovers, key_deserializer="str", value_deserializer="bytes")
app.dataframe(source).apply(lambda value, state: (value, state), stateful=True).sink(Predicting())
app.run()
