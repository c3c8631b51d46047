"""Acts on triggers at the edge: `python edge_consumer.py HOST:PORT nextcell.triggers`."""

import asyncio
import json
import sys
import time

from aiokafka import AIOKafkaConsumer


class Prefetcher:
    def __init__(self, fetch, drop):
        self.fetch, self.drop = fetch, drop  # each takes a site and a device
        self.open = {}  # prefetches by id
        self.settled = {}  # expiries by id, so that a repeated prefetch does not open again

    def handle(self, trigger, now):
        key = trigger["id"]
        if trigger["action"] == "prefetch":
            if trigger["expires_at"] > now and key not in self.open and key not in self.settled:
                self.open[key] = trigger
                self.fetch(trigger["site"], trigger["ue_id"])
        elif prefetch := self.open.pop(key, None):
            self.settled[key] = prefetch["expires_at"]
            # After too_early the device is at the site, and needs its content all the same.
            if trigger["action"] == "cancel" and trigger["outcome"] != "too_early":
                self.drop(prefetch["site"], prefetch["ue_id"])

    def expire(self, now):
        """A device that is switched off never settles its prefetch."""
        for key in [key for key, prefetch in self.open.items() if prefetch["expires_at"] <= now]:
            prefetch = self.open.pop(key)
            self.drop(prefetch["site"], prefetch["ue_id"])
        self.settled = {key: expiry for key, expiry in self.settled.items() if expiry > now}


async def main(brokers, topic):
    prefetcher = Prefetcher(
        lambda *at: print("fetch", *at, flush=True), lambda *at: print("drop", *at, flush=True)
    )
    async with AIOKafkaConsumer(topic, bootstrap_servers=brokers, auto_offset_reset="earliest") as consumer:
        expired_at = 0
        while True:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                for record in records:
                    prefetcher.handle(json.loads(record.value), time.time())
            if time.time() > expired_at + 1:
                prefetcher.expire(expired_at := time.time())


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
