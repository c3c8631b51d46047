"""From publishing an event to consuming its decision, on real Kafka, at given rates."""

import argparse
import asyncio
import multiprocessing
import tempfile
import time
from dataclasses import replace

import numpy as np
import orjson
import torch
from aiokafka import AIOKafkaConsumer

from benchmarks.serve import saved
from benchmarks.workload import steady_state
from nextcell.events.settings import SECOND
from nextcell.producers.publisher import publish
from nextcell.producers.settings import PaceSettings
from tests import broker
from tests.cluster import Cluster

SPAWN = multiprocessing.get_context("spawn")
WARM_S, MEASURED_S = 5, 15


def _listen(kafka, expected, results, every):
    async def collect():
        topics, heard, count = (kafka.predictions, kafka.abstentions), [], 0
        options = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 10}
        async with AIOKafkaConsumer(*topics, bootstrap_servers=kafka.brokers, **options) as consumer:
            results.put("listening")
            while count < expected:
                for records in (await consumer.getmany(timeout_ms=100)).values():
                    now, count = time.time(), count + len(records)
                    heard += [(now, record.value) for record in records if record.offset % every == 0]
        return heard

    results.put(asyncio.run(collect()))


def start_listening(cluster, expected, every=1):
    """Returns a function that waits for the decisions, and gives each with the time at which it came."""
    results = SPAWN.Queue()
    SPAWN.Process(target=_listen, args=(cluster.kafka, expected, results, every), daemon=True).start()
    results.get()
    return lambda: [(at, orjson.loads(value)) for at, value in results.get(timeout=300)]


def start_publishing(cluster, events, rate):
    """The same moves, one after another at this rate. Each is dated at the moment that it is due."""
    paced = replace(events, time=np.arange(len(events)) * SECOND // rate)
    arguments = [paced], cluster.kafka, PaceSettings(shift_to_now=True), bool
    (process := SPAWN.Process(target=publish, args=arguments, daemon=True)).start()
    return process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rates", nargs="+", type=int, metavar="EVENTS_PER_SECOND")
    rates = parser.parse_args().rates
    torch.set_num_threads(1)
    workload = steady_state(200_000, -(-max(rates) * (WARM_S + MEASURED_S) // 200_000))
    print("| Events per second | p50 | p99 |\n|---|---|---|")
    with broker.address() as brokers, tempfile.TemporaryDirectory() as folder:
        saved(workload.model, folder)
        for rate in rates:
            with Cluster(brokers, folder) as cluster:
                workload.at_present().fill_changelog(cluster.kafka)
                cluster.serve(folder, "--session-timeout-s", 15).ready()
                events = workload.events[: rate * (WARM_S + MEASURED_S)]
                wait = start_listening(cluster, len(events), every=max(rate // 1000, 1))
                start_publishing(cluster, events, rate).join()
                heard, due = np.array([(at, message["timestamp"]) for at, message in wait()]).T
                p50, p99 = np.percentile((heard - due)[due > due.min() + WARM_S], [50, 99]) * 1000
                print(f"| {rate:,} | {p50:.1f} ms | {p99:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
