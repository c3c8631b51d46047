"""What a worker is told to do, and what it has opened to do it."""

from dataclasses import dataclass

from nextcell.events.control import Forgotten
from nextcell.events.decode import Decoder
from nextcell.events.kafka_settings import KafkaSettings
from nextcell.events.sender import Sender
from nextcell.stream.engine import Engine
from nextcell.stream.settings import InputSettings, WorkerSettings
from nextcell.stream.worker.faust_internals import BatchConsumer
from nextcell.stream.worker.health import Health
from nextcell.stream.worker.metrics import Metrics
from nextcell.stream.worker.starting import Start
from nextcell.stream.worker.store import WindowStore


@dataclass(frozen=True)
class Orders:
    engine: Engine
    kafka: KafkaSettings
    settings: WorkerSettings
    inputs: InputSettings
    start: Start
    decoder: Decoder  # of the user's topic

    @property
    def source(self) -> str:
        """The topic that feeds the windows."""
        return self.kafka.rekeyed if self.inputs.rekey else self.kafka.handovers


@dataclass(frozen=True)
class Wiring:
    partitions: dict[str, int]  # of each topic
    consumer: BatchConsumer
    store: WindowStore
    sender: Sender
    forgotten: Forgotten
    metrics: Metrics
    health: Health
