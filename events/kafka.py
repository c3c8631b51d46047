"""Reaching Kafka: the one place that configures clients, and the topics that nextcell needs."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from nextcell.events.errors import NextcellError
from nextcell.events.settings import KafkaSettings, require

CONNECT_TIMEOUT_S = 10
_DEFAULT_CONFIG: dict[str, str] = {}
CHANGELOG_CONFIG = {
    "cleanup.policy": "compact",
    # Time to overwrite a stale record from an evicted worker before compaction makes it the only one.
    "min.compaction.lag.ms": str(3600 * 1000),
    # Only closed segments are compacted, and a forgotten device must leave the disk too.
    "segment.ms": str(24 * 3600 * 1000),
    "segment.bytes": str(256 * 2**20),
}


def client_options(kafka: KafkaSettings) -> dict[str, Any]:
    return {"bootstrap_servers": kafka.servers, "client_id": "nextcell"}


@asynccontextmanager
async def connected(client: Any, kafka: KafkaSettings) -> AsyncIterator[Any]:
    """Start any aiokafka client, and turn its failures into one line."""
    try:
        try:
            await asyncio.wait_for(client.start(), CONNECT_TIMEOUT_S)
        except (errors.KafkaError, OSError) as error:
            raise NextcellError(
                f"cannot reach Kafka at {kafka.brokers}; check that it runs, or pass --brokers HOST:PORT"
            ) from error
        yield client
    except errors.KafkaTimeoutError as error:
        raise NextcellError(f"Kafka at {kafka.brokers} stopped answering") from error
    except errors.KafkaError as error:
        raise NextcellError(f"Kafka at {kafka.brokers} failed: {error!r}") from error
    finally:
        # A producer waits for its unsent records, which is for ever when the broker is gone.
        closing = asyncio.ensure_future(client.stop() if hasattr(client, "stop") else client.close())
        await asyncio.wait([closing], timeout=CONNECT_TIMEOUT_S)


async def ensure_input_topic(kafka: KafkaSettings) -> int:
    """Return its number of partitions."""
    async with connected(AIOKafkaAdminClient(**client_options(kafka)), kafka) as admin:
        return (await _ensure(admin, {kafka.handovers: _DEFAULT_CONFIG}, kafka.partitions))[kafka.handovers]


async def ensure_worker_topics(kafka: KafkaSettings) -> dict[str, int]:
    """Create what is missing, sized like the input topic. Return each topic's number of partitions."""
    partitions = await ensure_input_topic(kafka)
    wanted = dict.fromkeys(kafka.outputs, _DEFAULT_CONFIG) | {kafka.changelog: CHANGELOG_CONFIG}
    async with connected(AIOKafkaAdminClient(**client_options(kafka)), kafka) as admin:
        sizes = await _ensure(admin, wanted, partitions)
    check_changelog_size(kafka, partitions, sizes[kafka.changelog])
    return {kafka.handovers: partitions, **sizes}


def check_changelog_size(kafka: KafkaSettings, inputs: int, changelogs: int) -> None:
    require(
        inputs == changelogs,
        f"{kafka.handovers} has {inputs} partitions but {kafka.changelog} has {changelogs}, so stored "
        f"windows would not meet their devices; stop all workers and delete {kafka.changelog} "
        "to start with empty windows",
    )


async def _ensure(admin: Any, configs: Mapping[str, dict[str, str]], partitions: int) -> dict[str, int]:
    sizes = await _sizes(admin, configs)
    missing = [NewTopic(name, partitions, 1, topic_configs=configs[name]) for name in configs.keys() - sizes]
    for topic in missing:
        topic.replication_factor = -1  # the broker's default, which NewTopic's constructor refuses
    if missing:
        for name, code, reason in (await admin.create_topics(missing)).topic_errors:
            if code not in (0, errors.TopicAlreadyExistsError.errno):
                raise NextcellError(f"cannot create topic {name}: {reason or errors.for_code(code).message}")
    # Brokers learn of a new topic a moment after the controller has made it.
    for _ in range(CONNECT_TIMEOUT_S * 10):
        if len(sizes := await _sizes(admin, configs)) == len(configs):
            return sizes
        await asyncio.sleep(0.1)
    raise NextcellError(f"Kafka does not show the topics {', '.join(configs.keys() - sizes)}; check rights")


async def _sizes(admin: Any, names: Iterable[str]) -> dict[str, int]:
    # Asking for all topics, since naming a missing one can make the broker create it with its own defaults.
    found = {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics()}
    return {name: found[name] for name in names if found.get(name)}
