"""`nextcell compare`."""

from pathlib import Path
from typing import Annotated

from nextcell.events.settings import LogSettings, RetentionSettings
from nextcell.models.settings import ComputeSettings, TrainSettings
from nextcell.options import Logs, NeighboursFile, option, with_settings
from nextcell.reports.settings import CompareSettings


@with_settings
def compare(
    logs: Logs,
    out: Annotated[Path, option("out", "Folder for comparison.html, comparison.json and scores.parquet.")],
    settings: CompareSettings,
    reading: LogSettings,
    retention: RetentionSettings,
    compute: ComputeSettings,
    neighbours: NeighboursFile = None,
    until: Annotated[
        str | None,
        option("until", "Train before this time and test from it. By default, the last fifth is tested."),
    ] = None,
) -> None:
    """Compare backbones and selectors on a log."""
    import orjson

    from nextcell import display
    from nextcell.arguments import moment, recipe_from
    from nextcell.events.logs import read_logs
    from nextcell.reports import comparison, comparison_tables
    from nextcell.reports.comparison_page import comparison_page
    from nextcell.reports.comparison_results import figures_of, per_example
    from nextcell.reports.tasks import make_task

    planned, cut = comparison.plan(settings), moment(until, "--until", reading)
    recipe = recipe_from(TrainSettings(), reading, retention, compute, neighbours)
    out.mkdir(parents=True, exist_ok=True)
    with display.progress_bar() as progress:
        log = read_logs(logs, reading)
        task = make_task(log.events, recipe, settings, cut)
        runs, refusals = comparison.compare(task, planned, recipe.device, progress)
    figures = figures_of(task, settings, runs, refusals)
    (out / "comparison.json").write_bytes(orjson.dumps(figures, option=orjson.OPT_INDENT_2))
    per_example(task, runs, log.events).write_parquet(out / "scores.parquet")
    (out / "comparison.html").write_text(comparison_page(figures, runs), encoding="utf-8")

    display.dead_letters(log.dead_letters)
    display.say("\n".join(comparison_tables.notes(figures)))
    for table in (comparison_tables.backbones, comparison_tables.selectors):
        display.say()
        display.table(*table(figures))
    display.say(f"\n{comparison_tables.headline(figures)} Curves are in {out / 'comparison.html'}")
