"""Settings of the simulator and of publishing."""

import math
from dataclasses import dataclass

from nextcell.events.settings import parse_duration, require, setting


@dataclass(frozen=True)
class CitySettings:
    devices: int = setting(500, "Devices in the city.")
    cells: int = setting(400, "Cells in the city.")
    duration: str = setting("1d", "Event time to simulate, or none to go on up to the present and beyond.")
    start: str = setting("2024-06-10T06:00:00Z", "Event time at which it starts.")
    change_after: str = setting("none", "Event time after which roads and routines change, such as 12h.")
    seed: int = setting(0, "The same seed gives the same city and the same events.")

    def __post_init__(self) -> None:
        require(1 <= self.devices <= 10**8, "--devices must be from 1 to 100000000")
        require(2 <= self.cells <= 10**8, "--cells must be from 2 to 100000000")
        require(0 <= self.seed < 2**63, "--seed must be from 0 to 2^63 - 1")
        parse_duration(self.duration, "--duration")
        parse_duration(self.change_after, "--change-after")


@dataclass(frozen=True)
class PaceSettings:
    speed: float | None = setting(None, "Publish at this multiple of real time. By default, at full speed.")

    def __post_init__(self) -> None:
        require(self.speed is None or 0 < self.speed < math.inf, "--speed must be above 0")
