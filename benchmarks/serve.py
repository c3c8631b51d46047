"""Events per CPU-second of one worker on real Kafka, beside plain Faust agents doing the same job.

Each contender recovers the same full windows from its changelog and then works off a backlog. Its CPU
time, over all threads, is counted from a tenth of the outputs until all input is committed.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from benchmarks.workload import steady_state
from nextcell.models.registry import Registry
from tests import broker
from tests.cluster import Cluster

# The batch size of a plain agent, and the share of the events that it gets, since it is slow.
AGENTS = {"Faust agent, per event": (1, 0.03), "Faust agent, take(2048)": (2048, 0.15)}


def measure(name, brokers, folder, workload):
    with Cluster(brokers, folder) as cluster:
        size, share = AGENTS.get(name, (None, 1))
        events = workload.events[: round(len(workload.events) * share)]
        workload.fill_changelog(cluster.kafka)
        cluster.publish(events)
        if size:
            agent = Path(__file__).with_name("plain_faust.py")
            worker = cluster.start(sys.executable, agent, brokers, cluster.kafka.prefix, folder, size)
        else:
            worker = cluster.serve(folder, "--session-timeout-s", 15)
        process = psutil.Process(worker.process.pid)

        def outputs():
            return cluster.size(cluster.kafka.predictions) + cluster.size(cluster.kafka.abstentions)

        def sample():
            """CPU time is read first, so whatever is sent while we count is charged but not credited."""
            return sum(process.cpu_times()[:2]), time.monotonic(), outputs()

        worker.until(lambda: outputs() > len(events) / 10, timeout=300)
        cpu_before, before, sent = sample()
        worker.until(
            lambda: time.sleep(0.2) or cluster.committed() >= len(events) * (0.999 if size else 1), 600
        )
        cpu, now, total = sample()
        assert len(events) * 0.999 <= total <= len(events), f"{total} outputs for {len(events)} events"
        assert (
            cluster.size(cluster.kafka.changelog) > sum(len(s.devices) for s in workload.states) + total / 10
        )
        memory = process.memory_info().rss / 2**20
        return (total - sent) / (cpu - cpu_before), (total - sent) / (now - before), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=200_000)
    parser.add_argument("--moves", type=int, default=5, help="events per device")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="leave out the plain agents")
    options = parser.parse_args()
    torch.set_num_threads(1)
    workload = steady_state(options.devices, options.moves)
    results = {name: [] for name in ["nextcell serve", *([] if options.alone else AGENTS)]}
    with broker.address() as brokers, tempfile.TemporaryDirectory() as folder:
        registry = Registry(folder)
        registry.promote(registry.publish(workload.model, "for the benchmark").version)
        for _ in range(options.runs):
            for name, runs in results.items():
                runs.append(measure(name, brokers, folder, workload))
                print(
                    name,
                    "{:,.0f} per CPU-second, {:,.0f} per second, {:,.0f} MB".format(*runs[-1]),
                    flush=True,
                )
    medians = {name: statistics.median(run[0] for run in runs) for name, runs in results.items()}
    print("\n| Worker | Events per CPU-second | nextcell is |\n|---|---|---|")
    for name, rate in medians.items():
        print(f"| {name} | {rate:,.0f} | {medians['nextcell serve'] / rate:.1f}x |")


if __name__ == "__main__":
    main()
