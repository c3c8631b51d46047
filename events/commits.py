"""A group's committed offsets, where "none" can be trusted.

Kafka answers with an error for the whole group while its coordinator loads or moves, as after a restart.
aiokafka 0.14 ignores that error and reports no commits, which would pass for a new group or a deleted topic.
"""

import asyncio
from collections.abc import Callable
from functools import wraps
from typing import Any

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.structs import OffsetAndMetadata

_RETRY_S, _ATTEMPTS = 0.2, 300


async def commits_of(admin: Any, group: str) -> dict[TopicPartition, OffsetAndMetadata]:
    for _ in range(_ATTEMPTS):
        try:
            found = await admin.list_consumer_group_offsets(group)
        except errors.KafkaError as error:
            if not error.retriable:
                raise
            await asyncio.sleep(_RETRY_S)
        else:
            return {partition: commit for partition, commit in found.items() if commit.offset >= 0}
    raise errors.KafkaTimeoutError


def raise_group_errors() -> None:
    """In every client of this process. A consumer then finds its coordinator anew, and asks again."""
    AIOKafkaClient.send = _checked(AIOKafkaClient.send)


def _checked(send: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(send)
    async def checked(client: AIOKafkaClient, node_id: int, request: Any, **options: Any) -> Any:
        reply = await send(client, node_id, request, **options)
        if isinstance(request, OffsetFetchRequest) and reply.error_code:
            raise errors.for_code(reply.error_code)()
        return reply

    return checked
