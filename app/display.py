"""What the commands print: results on standard output, progress on standard error."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from nextcell.events.batch import DeadLetter
from nextcell.models.manifest import Manifest

_MOSTLY = 0.1  # well above the share of strangers that a model's fingerprint lets through


def say(line: str = "") -> None:
    print(line, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    shown = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        shown.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 240
    console.print(shown)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading")
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total)


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.getLogger("nextcell").addHandler(handler)
    logging.getLogger("nextcell").setLevel(logging.INFO)


class _OneLine(logging.Formatter):
    def formatException(self, ei: Any) -> str:  # noqa: N802
        return ""


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def dead_letters(letters: Sequence[DeadLetter]) -> None:
    if letters:
        first = letters[0]
        say(f"Left out {len(letters):,} bad rows ({_counts(Counter(letter.cause for letter in letters))}).")
        say(f"  The first is {first.source['file']} line {first.source['line']}: {first.detail}")


def trained(name: str, manifest: Manifest) -> None:
    data, figures = manifest.data, manifest.figures
    say(
        f"Model {name}: {manifest.settings['backbone']} and {manifest.settings['selector']}, from "
        f"{data['events']:,} events of {data['devices']:,} devices in {data['cells']:,} cells."
    )
    say(f"On the newest {data['calibration_examples']:,} handovers, held out from fitting:\n")
    table(
        ["Target error", "Coverage", "Error", "Threshold"],
        [
            [f"{c.target_error * 100:g}%", percent(c.coverage), percent(c.error), _threshold(c.threshold)]
            for c in manifest.certificates
        ],
    )
    baselines = figures["baselines"]
    say(
        f"\nAccuracy without abstaining: {percent(figures['accuracy'])} "
        f"(ping-pong {percent(figures['ping_pong_accuracy'])}, "
        f"other moves {percent(figures['onward_accuracy'])})."
    )
    say(
        f"Baselines: previous cell {percent(baselines['previous_cell'])}, shared Markov "
        f"{percent(baselines['shared_markov'])}, per-device Markov {percent(baselines['device_markov'])}."
    )
    if obstacle := manifest.certificates[0].obstacle:
        say(f"\nNot certified for {manifest.target_error * 100:g}% error: {obstacle}.")
        say("With --fixed-threshold this model accepts nothing. By default, live labels decide.")


def replayed(summary: Mapping[str, Any], out: Path) -> None:
    say(
        f"Read {summary['read']:,} events: {summary['predictions']:,} predictions, "
        f"{summary['abstentions']:,} abstentions, {summary['repeats']:,} repeats, "
        f"{summary['dead_letters']:,} dead letters."
    )
    if summary["abstentions"]:
        say(f"Abstentions: {_counts(summary['abstention_reasons'])}.")
    if attempts := summary["retraining"]:
        say(f"Retraining: {sum(bool(a['model']) for a in attempts)} of {len(attempts)} rounds changed model.")
    say(
        f"Scored {summary['scored']:,} decisions. Left out: {summary['before_score_from']:,} before "
        f"--score-from, and {summary['never_labelled']:,} whose device never moved again "
        f"({summary['predictions_never_labelled']:,} of them predictions)."
    )
    if summary["scored"]:
        say()
        groups = {"All": summary, "Ping-pong": summary["ping_pong"], "Other": summary["onward"]}
        table(
            ["Moves", "Scored", "Coverage", "Error", "Accuracy without abstaining"],
            [
                [
                    name,
                    f"{group['scored']:,}",
                    *(percent(group[k]) for k in ("coverage", "error", "accuracy")),
                ]
                for name, group in groups.items()
            ],
        )
        say(f"\n{_verdict(summary)}")
        if summary["trained_on"] > _MOSTLY:
            say(
                f"The model was trained on about {summary['trained_on']:.0%} of the scored moves, so these "
                "figures flatter it. Use train --until and replay --score-from with the same time."
            )
    say(f"Messages and summary.json are in {out}")


def _verdict(summary: Mapping[str, Any]) -> str:
    if not summary["accepted"]:
        return (
            "Nothing was accepted: no predictions were shown to meet the target. Try a higher --target-error."
        )
    return (
        f"Predicted {percent(summary['coverage'])} of handovers with {percent(summary['error'])} error, "
        f"for a target of {summary['target_error'] * 100:g}%. AURC {summary['aurc']:.4f}."
    )


def _threshold(threshold: float | None) -> str:
    return "not certified" if threshold is None else f"{threshold:.3f}"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
