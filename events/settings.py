"""How a setting is declared, and the settings for reading logs and reaching Kafka.

Settings modules import nothing heavy, because `--help` reads them.
"""

import re
from dataclasses import dataclass, field
from typing import TypeVar
from zoneinfo import ZoneInfo

from nextcell.events.errors import NextcellError

T = TypeVar("T")

SECOND = 1_000_000  # times are whole microseconds everywhere inside nextcell
FOREVER = 2**62
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_KAFKA_NAME = re.compile(r"[A-Za-z0-9._-]{1,249}")


def setting(default: T, description: str) -> T:
    """Declare a dataclass field that is also an option, an environment variable and a row in the docs."""
    return field(default=default, metadata={"help": description})


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise NextcellError(problem)


def parse_duration(text: str, option: str) -> int:
    """Microseconds in a span such as `90s`, `1.5h` or `30d`; `none` is for ever."""
    if text.strip().lower() == "none":
        return FOREVER
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhd])", text.strip().lower())
    span = round(float(match[1]) * _UNIT_SECONDS[match[2]] * SECOND) if match else 0
    require(span > 0, f'{option} "{text}" is not a span of time; write it like 90s, 15m, 12h or 30d')
    return min(span, FOREVER)


@dataclass(frozen=True)
class RetentionSettings:
    retention: str = setting("30d", "Forget a device after this much event time without an event, or none.")

    def __post_init__(self) -> None:
        parse_duration(self.retention, "--retention")

    @property
    def retention_span(self) -> int:
        return parse_duration(self.retention, "--retention")


@dataclass(frozen=True)
class LogSettings:
    encoding: str = setting("utf-8", "Text encoding of the log files.")
    timezone: str = setting(
        "UTC", "Zone of times that name none. A model trained here also takes its hour of day from it."
    )

    def __post_init__(self) -> None:
        try:
            b"    ".decode(self.encoding, "replace")
        except (LookupError, UnicodeError):
            raise NextcellError(f'--encoding "{self.encoding}" is unknown; try utf-16 or cp1252') from None
        try:
            ZoneInfo(self.timezone)
            require(self.timezone != "localtime", "--timezone must be the same on every machine; name a zone")
        except (KeyError, ValueError, OSError):
            raise NextcellError(f'--timezone "{self.timezone}" is unknown; try Europe/Dublin') from None


@dataclass(frozen=True)
class KafkaSettings:
    brokers: str = setting("127.0.0.1:9092", "Kafka brokers as HOST:PORT, separated by commas.")
    prefix: str = setting("nextcell", "Start of every topic name, and the consumer group's id.")
    handovers_topic: str | None = setting(None, "Input topic, in place of PREFIX.handovers.")
    predictions_topic: str | None = setting(None, "Topic in place of PREFIX.predictions.")
    abstentions_topic: str | None = setting(None, "Topic in place of PREFIX.abstentions.")
    dead_letters_topic: str | None = setting(None, "Topic in place of PREFIX.dead-letters.")
    partitions: int = setting(4, "Partitions of the input topic, if it has to be created.")

    def __post_init__(self) -> None:
        require(1 <= self.partitions <= 10_000, "--partitions must be from 1 to 10000")
        for server in self.servers:
            address = re.fullmatch(r"(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", server)
            require(bool(address and int(address[1]) < 2**16), f'--brokers "{server}" is not HOST:PORT')
        for name in (self.handovers, *self.outputs, self.changelog):
            require(
                bool(_KAFKA_NAME.fullmatch(name)),
                f'"{name}" cannot name a topic; use up to 249 letters, digits, dots, dashes and underscores',
            )
        require(
            self.handovers not in self.outputs and self.changelog not in (self.handovers, *self.outputs),
            f"nextcell would read its own output from {self.handovers}; give each topic its own name",
        )

    @property
    def servers(self) -> list[str]:
        return [server.strip() for server in self.brokers.split(",")]

    @property
    def handovers(self) -> str:
        return self.handovers_topic or f"{self.prefix}.handovers"

    @property
    def predictions(self) -> str:
        return self.predictions_topic or f"{self.prefix}.predictions"

    @property
    def abstentions(self) -> str:
        return self.abstentions_topic or f"{self.prefix}.abstentions"

    @property
    def dead_letters(self) -> str:
        return self.dead_letters_topic or f"{self.prefix}.dead-letters"

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.predictions, self.abstentions, self.dead_letters

    @property
    def changelog(self) -> str:
        return f"{self.prefix}.windows-changelog"
