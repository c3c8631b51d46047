"""aiokafka and orjson alone: each record is read, parsed, and sent on. There is no state and no model."""

import gc
import sys

import orjson
import uvloop
from aiokafka import AIOKafkaConsumer

from nextcell.events.kafka_settings import KafkaSettings
from nextcell.events.sender import open_sender


async def main(kafka):
    options = {"bootstrap_servers": kafka.servers, "group_id": kafka.prefix, "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(kafka.handovers, **options) as consumer, open_sender(kafka) as sender:
        while True:
            for tp, records in (await consumer.getmany(timeout_ms=100, max_records=4096)).items():
                outputs = [(record.key, orjson.dumps(orjson.loads(record.value))) for record in records]
                await sender.send(kafka.predictions, tp.partition, outputs)


gc.set_threshold(100_000)
uvloop.run(main(KafkaSettings(*sys.argv[1:3])))
