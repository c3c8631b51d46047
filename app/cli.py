"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import logging
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from nextcell.compare_command import compare
from nextcell.events.errors import NextcellError
from nextcell.events.settings import (
    FOREVER,
    SECOND,
    KafkaSettings,
    LogSettings,
    RetentionSettings,
    parse_duration,
    require,
)
from nextcell.models.settings import (
    ComputeSettings,
    RegistrySettings,
    RetrainSettings,
    TrainSettings,
    TrustSettings,
)
from nextcell.options import Logs, Models, NeighboursFile, chosen, option, with_settings
from nextcell.producers.settings import CitySettings, PaceSettings
from nextcell.registry_commands import models_app
from nextcell.stream.settings import EngineSettings, WorkerSettings

app = typer.Typer(
    help="Predict each device's next cell from its handovers, and abstain when unsure. "
    "Any option can also be set as NEXTCELL_<OPTION>.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.add_typer(models_app, name="models")
app.command()(compare)


def main() -> None:
    # Libraries log each failed attempt; what the user needs is the one line in which it ends.
    logging.getLogger().addHandler(logging.NullHandler())
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except NextcellError as error:
        sys.exit(f"nextcell: {' '.join(str(error).split())}")
    except OSError as error:
        sys.exit(f"nextcell: {error.filename}: {error.strerror}" if error.filename else f"nextcell: {error}")


@app.command()
@with_settings
def demo(
    compute: ComputeSettings,
    out: Annotated[Path, option("out", "Folder for the log, the model and the outputs.")] = Path("demo"),
) -> None:
    """Simulate a city, train on its first two days, and replay the third."""
    from nextcell import display, jobs
    from nextcell.arguments import recipe_from
    from nextcell.events.logs import read_logs, write_log
    from nextcell.models.registry import Registry
    from nextcell.producers.simulator import simulate as simulate_city
    from nextcell.stream.engine import Engine

    city, path = CitySettings(devices=120, cells=200, duration="3d"), out / "handovers.csv"
    recipe = recipe_from(TrainSettings(set=("steps=1000",)), LogSettings(), RetentionSettings(), compute)
    out.mkdir(parents=True, exist_ok=True)
    display.say(f"Simulated {write_log(path, simulate_city(city)):,} events into {path}.\n")
    log = read_logs([path], LogSettings())
    cut = int(log.events.time[0]) + parse_duration("2d", "")
    with display.progress_bar() as progress:
        registry = Registry(str(out / "registry"))
        model = jobs.train(
            jobs.before(log.events, cut), registry, recipe, RegistrySettings(), progress=progress
        )
        summary = jobs.replay(log, Engine(EngineSettings(), model), out / "replay", cut, progress=progress)
    display.trained(model.name, model.manifest)
    display.say()
    display.replayed(summary, out / "replay")


@app.command()
@with_settings
def train(
    logs: Logs,
    models: Models,
    training: TrainSettings,
    reading: LogSettings,
    retention: RetentionSettings,
    compute: ComputeSettings,
    storage: RegistrySettings,
    neighbours: NeighboursFile = None,
    until: Annotated[str | None, option("until", "Train only on events before this time.")] = None,
    no_promote: Annotated[bool, option("no_promote", "Add the version without making it current.")] = False,
) -> None:
    """Train a model on a log, certify its threshold, and make it the current version."""
    from nextcell import display, jobs
    from nextcell.arguments import moment, recipe_from
    from nextcell.events.logs import read_logs
    from nextcell.models.registry import Registry

    recipe = recipe_from(training, reading, retention, compute, neighbours)
    recipe.check()
    cut, registry = moment(until, "--until", reading), Registry(models)
    with display.progress_bar() as progress:
        log = read_logs(logs, reading)
        model = jobs.train(jobs.before(log.events, cut), registry, recipe, storage, not no_promote, progress)
    display.dead_letters(log.dead_letters)
    display.trained(model.name, model.manifest)
    display.say(
        f"\nSaved in {registry.location}{', but not made current' if no_promote else ', and now current'}."
    )


@app.command()
@with_settings
def replay(
    logs: Logs,
    models: Models,
    out: Annotated[Path, option("out", "Folder for the messages and summary.json.")],
    engine: EngineSettings,
    reading: LogSettings,
    compute: ComputeSettings,
    trust: TrustSettings,
    recent: RetrainSettings,
    score_from: Annotated[str | None, option("score_from", "Score only decisions from this time on.")] = None,
    retrain_every: Annotated[
        str | None, option("retrain_every", "Retrain after each such span of event time, as retrain would.")
    ] = None,
) -> None:
    """Run a log through the engine, and score the decisions. The registry is never changed."""
    from nextcell import display, jobs
    from nextcell.arguments import moment, recipe_from, torch_device
    from nextcell.events.logs import read_logs
    from nextcell.models.registry import Registry
    from nextcell.stream.engine import Engine
    from nextcell.stream.replay import Retraining

    device, registry = torch_device(compute), Registry(models, trust.names)
    cut, model = moment(score_from, "--score-from", reading), registry.load_current(device)
    retraining = None
    if retrain_every:
        target = {"target_error": engine.target_error} if engine.target_error else {}
        recipe = recipe_from(TrainSettings(**target), reading, engine, compute)  # type: ignore[arg-type]
        recipe = recipe.resuming(model, {"retention", *target}) if model else recipe
        every = parse_duration(retrain_every, "--retrain-every")
        retraining = Retraining(every, recipe, recent, max(registry.versions(), default=0) + 1)
    require(bool(model or retraining), f"{registry.location} has no current model; run nextcell train first")
    running = Engine(engine, model)
    with display.progress_bar() as progress:
        log = read_logs(logs, reading)
        summary = jobs.replay(log, running, out, cut, retraining, progress)
    display.dead_letters(log.dead_letters)
    display.replayed(summary, out)


@app.command()
@with_settings
def serve(
    models: Models,
    engine: EngineSettings,
    kafka: KafkaSettings,
    worker: WorkerSettings,
    compute: ComputeSettings,
    trust: TrustSettings,
) -> None:
    """Run a worker on Kafka. Start more to share the partitions."""
    from nextcell import display
    from nextcell.arguments import torch_device
    from nextcell.models.registry import Registry
    from nextcell.stream.engine import Engine
    from nextcell.stream.worker import service

    display.start_logging()
    service.serve(Registry(models, trust.names), Engine(engine), torch_device(compute), kafka, worker)


@app.command()
@with_settings
def retrain(
    context: typer.Context,
    models: Models,
    recent: RetrainSettings,
    training: TrainSettings,
    reading: LogSettings,
    retention: RetentionSettings,
    kafka: KafkaSettings,
    compute: ComputeSettings,
    storage: RegistrySettings,
    logs: Annotated[
        list[Path] | None, typer.Argument(metavar="[LOG...]", help="Files to read in place of the topic.")
    ] = None,
    neighbours: NeighboursFile = None,
    every: Annotated[str | None, option("every", "Keep running, and retrain this often, such as 1h.")] = None,
) -> None:
    """Train on recent events, and promote the new model if it does at least as well as the current one.

    Training options that are not given are taken from the current model.
    """
    from nextcell import display, jobs, retrain_loop
    from nextcell.arguments import recipe_from
    from nextcell.models.registry import Registry

    span = parse_duration(every or "none", "--every")
    period = None if span == FOREVER else span / SECOND
    recipe = recipe_from(training, reading, retention, compute, neighbours)
    registry = Registry(models, (training.backbone, training.selector))
    retrainer = jobs.Retrainer(registry, recipe, chosen(context), recent, storage)
    display.start_logging()
    retrain_loop.run(retrainer, retrain_loop.Source(logs or [], reading, kafka), period)


@app.command()
@with_settings
def publish(logs: Logs, pace: PaceSettings, kafka: KafkaSettings, reading: LogSettings) -> None:
    """Send a log to the input topic, in time order and keyed by device."""
    from nextcell import display
    from nextcell.events.logs import read_logs
    from nextcell.producers import publisher

    with display.progress_bar() as progress:
        log = read_logs(logs, reading)
        sent = publisher.publish(
            [log.events], kafka, pace, lambda n: progress("Publishing", n, len(log.events))
        )
    display.dead_letters(log.dead_letters)
    display.say(f"Published {sent:,} events to {kafka.handovers}.")


@app.command()
@with_settings
def simulate(
    city: CitySettings,
    pace: PaceSettings,
    kafka: KafkaSettings,
    out: Annotated[
        Path | None, option("out", "A .csv or .jsonl file, perhaps .gz, in place of Kafka.")
    ] = None,
) -> None:
    """Make up a city's handovers, and send them to Kafka or to a file."""
    from nextcell import display
    from nextcell.events import times
    from nextcell.events.logs import write_log
    from nextcell.producers import publisher, simulator

    end = times.parse_option(city.start, "--start", "UTC") + parse_duration(city.duration, "--duration")
    if out is None:
        sent = publisher.publish(simulator.simulate(city), kafka, pace, lambda sent: None)
        display.say(f"Published {sent:,} events to {kafka.handovers}.")
        return
    require(
        end <= time.time() * SECOND,
        "the log would end in the future; shorten --duration or move --start back",
    )
    display.say(f"Wrote {write_log(out, simulator.simulate(city)):,} events to {out}.")
