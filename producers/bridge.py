"""An HTTP server that takes a 5G core's notifications, and answers once Kafka has their events."""

import asyncio
import hmac
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiokafka import AIOKafkaProducer, errors
from hypercorn.asyncio import serve
from hypercorn.config import Config
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest

from nextcell.events.batch import EventBatch
from nextcell.events.decode import encode
from nextcell.events.errors import NextcellError
from nextcell.events.kafka import client_options, connected
from nextcell.events.kafka_settings import KafkaSettings
from nextcell.events.settings import require
from nextcell.events.topics import ensure_input_topic
from nextcell.producers.amf import read_notification
from nextcell.producers.settings import BridgeSettings

logger = logging.getLogger(__name__)

Receive = Callable[[], Awaitable[dict[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]

_KAFKA_WAIT_S = 5
_BODY_WAIT_S = 10
_RECONNECT_S = 1
_MOST_AT_ONCE = 256  # requests; with the size limit, this bounds memory
_MOST_DISCARDED = 2**26  # bytes of a refused body


class _RefusalError(Exception):
    """Its arguments are a status and the cause."""


class Bridge:
    def __init__(self, kafka: KafkaSettings, settings: BridgeSettings) -> None:
        self._kafka, self._settings, self._in_progress = kafka, settings, 0
        self._producer: asyncio.Future[AIOKafkaProducer] = asyncio.get_running_loop().create_future()
        self._metrics = CollectorRegistry()
        self._requests = Counter("nextcell_bridge_requests", "By status.", ["status"], registry=self._metrics)
        self._reports = Counter("nextcell_bridge_reports", "By fate.", ["fate"], registry=self._metrics)
        self._complaint = ""

    async def stay_connected(self) -> None:
        """Until the first success. After that, aiokafka reconnects by itself."""
        while True:
            try:
                await ensure_input_topic(self._kafka)
                producer = AIOKafkaProducer(**client_options(self._kafka), enable_idempotence=True)
                async with connected(producer, self._kafka):
                    self._producer.set_result(producer)
                    logger.info("publishing to %s", self._kafka.handovers)
                    await asyncio.Event().wait()
            except NextcellError as error:
                self._complain(str(error))
                await asyncio.sleep(_RECONNECT_S)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        body, headers = _Body(receive), list[tuple[str, str]]()
        self._in_progress += 1
        try:
            status, content = await self._answer(scope, body)
            headers += [("content-type", CONTENT_TYPE_LATEST)] * bool(content)
        except _RefusalError as refusal:
            status, cause = refusal.args
            content = orjson.dumps({"status": status, "detail": cause})
            headers += [("content-type", "application/problem+json"), *_EXTRA_HEADERS.get(status, ())]
            self._complain(f"answered {status}: {cause}")
        finally:
            self._in_progress -= 1
        await body.discard()
        self._requests.labels(status).inc()
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": status, "headers": encoded})
        await send({"type": "http.response.body", "body": content})

    async def _answer(self, scope: dict[str, Any], body: "_Body") -> tuple[int, bytes]:
        headers, limit = dict(scope["headers"]), self._settings.max_body_bytes
        self._authorise(headers, scope["path"])
        if (scope["method"], scope["path"]) == ("GET", "/metrics"):
            return 200, generate_latest(self._metrics)
        if scope["method"] != "POST":
            raise _RefusalError(405, "notifications are sent by POST")
        if headers.get(b"content-encoding", b"identity") != b"identity":
            raise _RefusalError(415, "the body must not be compressed")
        if self._in_progress > _MOST_AT_ONCE:
            raise _RefusalError(503, f"more than {_MOST_AT_ONCE} notifications are waiting")
        try:
            notification = read_notification(await body.read(limit))
        except NextcellError as error:
            raise _RefusalError(400, str(error)) from None
        await self._publish(notification.events)
        for fate, count in {"published": len(notification.events), **notification.skipped}.items():
            self._reports.labels(fate).inc(count)
        return 204, b""

    def _authorise(self, headers: dict[bytes, bytes], path: str) -> None:
        if b"origin" in headers:  # or any web page could post to a bridge on the visitor's loopback
            raise _RefusalError(403, "requests from browsers are not taken")
        if token := self._settings.token:
            # A subscription can name a URI, but no header.
            offered = (
                headers.get(b"authorization", b"").partition(b" ")[2],
                path.encode()[-len(token.encode()) :],
            )
            if not any(hmac.compare_digest(candidate, token.encode()) for candidate in offered):
                raise _RefusalError(401, "the token is missing or wrong")

    async def _publish(self, events: EventBatch) -> None:
        if len(events) == 0:
            return
        try:
            async with asyncio.timeout(_KAFKA_WAIT_S):
                producer = await asyncio.shield(self._producer)
                pairs = zip(events.device_id.tolist(), encode(events), strict=True)
                sent = [
                    await producer.send(self._kafka.handovers, value, device.encode())
                    for device, value in pairs
                ]
                await asyncio.shield(asyncio.gather(*sent))
        except (TimeoutError, errors.KafkaError) as error:
            cause = (
                "did not answer" if isinstance(error, TimeoutError) else f"failed with {type(error).__name__}"
            )
            raise _RefusalError(503, f"Kafka {cause}; send the notification again") from None

    def _complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            logger.warning("%s", complaint)
        self._complaint = complaint


_EXTRA_HEADERS = {
    401: [("www-authenticate", "Bearer")],
    405: [("allow", "POST")],
    503: [("retry-after", "5")],
}


class _Body:
    def __init__(self, receive: Receive) -> None:
        self._receive, self._more = receive, True

    async def read(self, limit: int) -> bytes:
        content = bytearray()
        try:
            async with asyncio.timeout(_BODY_WAIT_S):
                while self._more:
                    content += await self._next()
                    if len(content) > limit:
                        raise _RefusalError(413, f"the body is over {limit} bytes; see --max-body-bytes")
        except TimeoutError:
            self._more = False
            raise _RefusalError(408, f"the body took more than {_BODY_WAIT_S} s") from None
        return bytes(content)

    async def discard(self) -> None:
        """Most clients read no answer until they have sent everything."""
        try:
            async with asyncio.timeout(1):
                left = _MOST_DISCARDED
                while self._more and left > 0:
                    left -= len(await self._next())
        except TimeoutError:
            pass

    async def _next(self) -> bytes:
        message = await self._receive()
        self._more = message.get("more_body", False)
        return bytes(message.get("body", b""))


def run(kafka: KafkaSettings, settings: BridgeSettings) -> None:
    """Returns after SIGINT or SIGTERM, once the requests in progress have their answers."""
    client_options(kafka)  # mistakes in the settings end the command; an absent broker does not
    asyncio.run(_run(kafka, settings, _configure(settings)))


async def _run(kafka: KafkaSettings, settings: BridgeSettings, config: Config) -> None:
    stopped, bridge = asyncio.Event(), Bridge(kafka, settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    connection = asyncio.create_task(bridge.stay_connected())
    try:
        await serve(bridge, config, shutdown_trigger=stopped.wait)  # type: ignore[arg-type]
    finally:
        connection.cancel()
        await asyncio.wait([connection])


def _configure(settings: BridgeSettings) -> Config:
    config = Config()
    config.errorlog = logging.getLogger("hypercorn")
    config.graceful_timeout, config.keep_alive_timeout = _KAFKA_WAIT_S + 1, 3600
    config.keep_alive_max_requests, config.include_server_header = 2**31, False
    config.certfile, config.keyfile, config.ca_certs = (
        settings.server_cert,
        settings.server_key or settings.server_cert,
        settings.client_ca,
    )
    config.verify_mode = ssl.CERT_REQUIRED if settings.client_ca else None
    try:
        config.create_ssl_context()
    except OSError as error:
        raise NextcellError(f"cannot use --server-cert, --server-key or --client-ca: {error}") from error
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        require(
            bool(ipaddress.ip_address(address[0]).is_loopback or settings.token or settings.client_ca),
            f"anyone who reaches {settings.host} could send locations; "
            "set NEXTCELL_TOKEN, or --client-ca for mutual TLS",
        )
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise NextcellError(f"cannot listen on {settings.host}:{settings.port}: {error.strerror}") from error
    host, port = listener.getsockname()[:2]
    logger.info(
        "listening at %s://%s:%d",
        "https" if config.ssl_enabled else "http",
        f"[{host}]" if ":" in host else host,
        port,
    )
    config.bind = [f"fd://{listener.detach()}"]
    return config
