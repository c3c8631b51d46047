"""Starting Python programs from a process that has imported torch already, which saves seconds on each."""

import multiprocessing
import os
import runpy
import subprocess
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
# Not polars, whose threads do not survive a fork.
_CONTEXT.set_forkserver_preload(
    ["torch", "numba", "scipy.optimize", "faust", "aiokafka", "typer", "fsspec", __name__]
)


def _run(arguments, log, environment, folder):
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, command, log):
        log.touch()
        arguments = command[1:] if command[0] == sys.executable else command
        self._process = _CONTEXT.Process(target=_run, args=(arguments, log, dict(os.environ), os.getcwd()))  # noqa: PTH109
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)
