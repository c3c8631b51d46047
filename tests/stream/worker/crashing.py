"""The nextcell command, with a fault at the point named by its first argument."""

import os
import signal
import sys

from nextcell.cli import main
from nextcell.models.model import Model
from nextcell.stream.worker.pipeline import Pipeline
from nextcell.stream.worker.store import Shard

point = sys.argv.pop(1)
write_windows, commit, due, predict = Pipeline._write_windows, Pipeline._commit, Shard.due, Model.predict


async def faulty_write(self):
    if self.unwritten_windows and point == "before the windows":
        os.kill(os.getpid(), signal.SIGKILL)
    if self.unwritten_windows and point == "frozen before the windows" and not hasattr(self, "thawed"):
        self.thawed = True
        print("freezing", flush=True)
        os.kill(os.getpid(), signal.SIGSTOP)
    await write_windows(self)


def half_of_what_is_due(self, end):
    change = due(self, end)
    if change and point == "among the windows":
        change.devices = dict(list(change.devices.items())[::2])
    return change


async def faulty_commit(self):
    moved = any(at.next != at.committed for at in self._positions.values())
    if moved and point in ("among the windows", "before the commit"):
        os.kill(os.getpid(), signal.SIGKILL)
    return await commit(self)


def faulty_predict(self, windows):
    if point == "in the model" and len(windows) > 100:
        raise RuntimeError("the model broke")
    return predict(self, windows)


Pipeline._write_windows, Pipeline._commit = faulty_write, faulty_commit
Shard.due, Model.predict = half_of_what_is_due, faulty_predict
main()
