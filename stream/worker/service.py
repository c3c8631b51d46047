"""A worker's life: start, serve until told to stop or until something fails, hand over."""

import asyncio
import gc
import logging
import signal
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import cast

import faust
import torch
import uvloop

from nextcell.events.errors import NextcellError
from nextcell.events.kafka import ensure_worker_topics
from nextcell.events.sender import open_sender
from nextcell.events.settings import KafkaSettings
from nextcell.models.registry import Registry
from nextcell.stream.engine import Engine
from nextcell.stream.hot_swap import ModelWatcher
from nextcell.stream.settings import WorkerSettings
from nextcell.stream.worker import store
from nextcell.stream.worker.faust_internals import App, BatchConsumer
from nextcell.stream.worker.metrics import Metrics
from nextcell.stream.worker.pipeline import Pipeline, Wiring

logger = logging.getLogger(__name__)

STALL_S = 120
_STOP_S = 20
_MOST_UNWRITTEN = 10_000  # windows; input waits during a checkpoint, so this bounds the pause
_IDLE_CHECKPOINT_S = 10


def serve(
    registry: Registry, engine: Engine, device: torch.device, kafka: KafkaSettings, settings: WorkerSettings
) -> None:
    """Returns after SIGINT or SIGTERM, with everything written and committed. Raises on any failure."""
    partitions = asyncio.run(ensure_worker_topics(kafka))
    metrics = Metrics(engine.settings.target_error)
    watcher = ModelWatcher(registry, engine, device, metrics)
    with metrics.served(settings) as url:
        watcher.start_up()
        logger.info("metrics at %s", url)
        if engine.model is None:
            logger.warning("%s has no model yet; abstaining until one is published", registry.location)
        # Each batch makes thousands of small objects and no cycles, so collecting that often is wasted.
        gc.freeze()
        gc.set_threshold(100_000)
        with watcher.watching():
            uvloop.run(Worker(engine, metrics, kafka, settings).run(partitions))


class Worker:
    def __init__(
        self, engine: Engine, metrics: Metrics, kafka: KafkaSettings, settings: WorkerSettings
    ) -> None:
        self._engine, self._metrics, self._kafka, self._settings = engine, metrics, kafka, settings
        self._stop_by: float | None = None
        self._reading = False
        self._progress_at = time.monotonic()

    async def run(self, partitions: dict[str, int]) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        app, windows = _build_app(self._kafka, self._settings, partitions[self._kafka.handovers])
        consumer = cast(BatchConsumer, app.consumer)
        with ThreadPoolExecutor(1, "engine") as executor:
            async with open_sender(self._kafka) as sender:
                wiring = Wiring(self._kafka, partitions, consumer, windows, sender)
                pipeline = Pipeline(wiring, self._engine, self._metrics, executor)
                consumer.attach(
                    self._kafka.handovers, self._kafka.changelog, windows, lambda: self._leave(pipeline)
                )
                async with _running(app, consumer):
                    await self._supervise(asyncio.create_task(self._work(consumer, pipeline)), consumer)
        logger.info("stopped")

    def _stop(self) -> None:
        self._stop_by = self._stop_by or time.monotonic() + _STOP_S

    async def _supervise(self, work: "asyncio.Task[None]", consumer: BatchConsumer) -> None:
        """aiokafka retries without end, so a worker that gets nowhere must give up by itself."""
        try:
            while not (await asyncio.wait([work], timeout=0.2))[0]:
                consumer.check()
                now = time.monotonic()
                if self._stop_by and now > self._stop_by:
                    raise NextcellError("stopped without a last checkpoint, because Kafka did not answer")
                if now - max(self._progress_at, consumer.restored_at) > STALL_S:
                    raise NextcellError(
                        f"no checkpoint or recovery for {STALL_S} s; is Kafka at {self._kafka.brokers} up?"
                    )
            work.result()
        finally:
            self._reading = False  # after a failure, nothing more may be committed
            work.cancel()

    async def _work(self, consumer: BatchConsumer, pipeline: Pipeline) -> None:
        while not self._stop_by:
            async with consumer.turn:
                if consumer.ready:
                    await self._take_turn(consumer, pipeline)
                    continue
            await asyncio.sleep(0.05)
        async with consumer.turn:
            await self._leave(pipeline)

    async def _take_turn(self, consumer: BatchConsumer, pipeline: Pipeline) -> None:
        if not self._reading:
            logger.info("ready, with partitions %s", await pipeline.take_up())
            self._set_reading(True)
        try:
            if fetched := await consumer.fetch(
                self._engine.settings.batch_size, self._settings.batch_wait_ms / 1000
            ):
                await pipeline.process(fetched)
            waited = time.monotonic() - self._progress_at
            due = waited >= (self._settings.checkpoint_s if pipeline.has_news else _IDLE_CHECKPOINT_S)
            if due or pipeline.unwritten_windows >= _MOST_UNWRITTEN:
                if await pipeline.checkpoint():
                    self._progress_at = time.monotonic()
                else:
                    consumer.await_rebalance()
                    self._set_reading(False)
        except BaseException:
            self._set_reading(False)  # before the turn is free, or a rebalance could still checkpoint
            raise

    async def _leave(self, pipeline: Pipeline) -> None:
        if self._reading:
            self._set_reading(False)
            await pipeline.hand_over()

    def _set_reading(self, reading: bool) -> None:
        self._reading = reading
        self._metrics.ready.set(reading)


def _build_app(
    kafka: KafkaSettings, settings: WorkerSettings, partitions: int
) -> tuple[faust.App, store.WindowStore]:
    app = App(
        kafka.prefix,
        broker=[f"kafka://{server}" for server in kafka.servers],
        broker_client_id="nextcell",
        broker_session_timeout=settings.session_timeout_s,
        broker_heartbeat_interval=min(1.0, settings.session_timeout_s / 3),
        consumer_metadata_max_age_ms=5000,  # how long added partitions can go unnoticed
        web_enabled=False,  # it would serve every window, to anyone
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        key_serializer="raw",
        value_serializer="raw",
        loop=asyncio.get_running_loop(),
    )
    app.boot_strategy.enable_kafka_producer = False
    app.transport.Consumer = BatchConsumer  # type: ignore[misc]
    table = app.Table(
        "windows",
        store=store.URL,
        partitions=partitions,
        changelog_topic=app.topic(
            kafka.changelog, key_type=bytes, value_type=bytes, acks=False, allow_empty=True
        ),
        recovery_buffer_size=2,  # with 1, Faust would go on reading the changelog after recovery
    )
    app.topics.add(app.topic(kafka.handovers, acks=False))
    return app, cast(store.WindowStore, table.data)


@asynccontextmanager
async def _running(app: faust.App, consumer: BatchConsumer) -> AsyncIterator[None]:
    async def start() -> None:
        try:
            await app.start()
        except Exception as error:
            consumer.failure = error

    # Not awaited: Faust's start returns only after the first recovery, and never if that fails.
    starting = asyncio.ensure_future(start())
    try:
        yield
    finally:
        await asyncio.wait([asyncio.ensure_future(app.stop())], timeout=_STOP_S / 2)
        starting.cancel()
