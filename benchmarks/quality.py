"""Train before a cut, replay the whole log, and score from the cut: fixed threshold, then live ones.

Give each log as FILE:CUT, with the cut in Unix seconds. Times are of whole commands, start-up included.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import orjson

from nextcell.reports.wording import percent
from tests.cluster import NEXTCELL

TARGETS = (0.1, 0.2, 0.3)


def timed(*arguments):
    started = time.monotonic()
    command = [NEXTCELL, *map(str, arguments), "--retention", "none"]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, command
    return f"{time.monotonic() - started:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB"


def evaluate(log, cut, folder):
    def replay(models, *options):
        cost = timed("replay", log, "--models", models, "--out", folder, "--score-from", cut, *options)
        return orjson.loads((folder / "summary.json").read_bytes()), cost

    def accuracy(summary):
        return f"{summary['accuracy']:.3f} / {summary['aurc']:.3f}"

    def outcome(summary):
        return (
            f"{percent(summary['coverage'])} at {percent(summary['error'])}"
            if summary["accepted"]
            else "none"
        )

    training = timed("train", log, "--models", folder / "ranker", "--until", cut)
    timed("train", log, "--models", folder / "markov", "--until", cut, "--backbone", "markov")
    fixed, replaying = replay(folder / "ranker", "--fixed-threshold")
    markov, _ = replay(folder / "markov")
    live = [replay(folder / "ranker", "--target-error", target)[0] for target in TARGETS]
    return {
        "Scored | Markov | Ranker | Certified for 20%": [
            f"{fixed['scored']:,}",
            accuracy(markov),
            accuracy(fixed),
            outcome(fixed),
        ],
        " | ".join(f"Target {target:.0%}" for target in TARGETS): [
            f"{outcome(summary)} ({summary['accepted']:,}; best {percent(summary['best_coverage'])})"
            for summary in live
        ],
        "Events | train | replay": [f"{fixed['read']:,}", training, replaying],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", metavar="FILE:CUT")
    tables = {}
    for log, _, cut in (entry.rpartition(":") for entry in parser.parse_args().logs):
        with tempfile.TemporaryDirectory() as folder:
            for header, row in evaluate(log, cut, Path(folder)).items():
                tables.setdefault(header, []).append([Path(log).name.partition(".")[0], *row])
    for header, rows in tables.items():
        print(f"\n| Log | {header} |\n{'|---' * len(rows[0])}|")
        print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
