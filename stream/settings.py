"""Settings of the engine and of the worker."""

from dataclasses import dataclass

from nextcell.events.settings import RetentionSettings, require, setting
from nextcell.models.settings import check_target_error

USUAL_METRICS_PORT = 9464


@dataclass(frozen=True)
class EngineSettings(RetentionSettings):
    target_error: float | None = setting(
        None, "Share of accepted predictions that may be wrong. By default, what the model was trained for."
    )
    fixed_threshold: bool = setting(False, "Use the threshold certified in training, and ignore live labels.")
    batch_size: int = setting(4096, "Most events in one micro-batch.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.target_error is not None:
            check_target_error(self.target_error)
        require(1 <= self.batch_size <= 1_000_000, "--batch-size must be from 1 to 1000000")


@dataclass(frozen=True)
class WorkerSettings:
    batch_wait_ms: float = setting(2.0, "Longest that an event waits for its micro-batch to fill.")
    checkpoint_s: float = setting(1.0, "Longest between two checkpoints. A crash repeats this much output.")
    session_timeout_s: float = setting(
        15.0, "Silence after which the group takes a worker's partitions away."
    )
    metrics_host: str = setting("127.0.0.1", "Address of the Prometheus endpoint.")
    metrics_port: int | None = setting(
        None, f"Its port; 0 takes any free one. By default {USUAL_METRICS_PORT}, or any if that is in use."
    )

    def __post_init__(self) -> None:
        require(0 <= self.batch_wait_ms <= 5000, "--batch-wait-ms must be from 0 to 5000")
        require(0 < self.checkpoint_s <= 60, "--checkpoint-s must be above 0 and at most 60")
        require(1 <= self.session_timeout_s <= 60, "--session-timeout-s must be from 1 to 60")
        require(0 <= (self.metrics_port or 0) < 2**16, "--metrics-port must be from 0 to 65535")
