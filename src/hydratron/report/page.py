"""One HTML file that holds its data and its plotting library, and asks the network for nothing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from hydratron.report import advice, figures
from hydratron.report.runs import Run, config_differences
from hydratron.report.views import SECTIONS, VIEWS, View

SIGNATURE = '<!DOCTYPE html>\n<meta name="generator" content="Hydratron report">\n'
ACROSS_RUNS = ("curve", "final")


def is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(SIGNATURE)) == SIGNATURE.encode()


def render(runs: Sequence[Run]) -> str:
    sections = {
        title: {view.title: figures.across_runs(view, runs) for view in views if view.kind in ACROSS_RUNS}
        for title, views in SECTIONS.items()
        if title != "Sweep" or len(runs) > 1
    }
    if own_keys := sorted({key for run in runs for key in run.history.own_keys}):
        sections["Your metrics"] = {key: figures.across_runs(View(key, (key,)), runs) for key in own_keys}
    sections["Time"]["Where the time went"] = figures.time_shares(runs)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return SIGNATURE + templates.get_template("page.html").render(
        runs=[_describe(run, number) for number, run in enumerate(runs)],
        sections=sections,
        differences=config_differences(runs),
        plotly=get_plotlyjs(),
    )


def _describe(run: Run, number: int) -> dict[str, Any]:
    history, last = run.history, run.history.last
    seconds = history.seconds.get("time/step")
    speed = last["train/tokens"] / seconds if seconds and "train/tokens" in last else None
    numbers = {
        "step": _number(last.get("step"), ",.0f"),
        "tokens": _number(last.get("train/tokens"), ",.0f"),
        "training loss": _number(last.get("train/loss"), ".4f"),
        "validation loss": _number(last.get("val/loss"), ".4f"),
        "tokens/s": _number(speed, ",.0f"),
        "goodput": _number(last.get("perf/goodput"), ".0%"),
    }
    warnings = [f"The loss was not finite, first at step {step:,}." for step in history.nonfinite[:1]]
    if skipped := last.get("train/skipped"):
        warnings.append(f"Updates skipped: {skipped:,.0f}.")
    return {
        "name": run.name,
        "color": figures.run_color(number),
        "numbers": numbers,
        "warnings": warnings,
        "changes": run.changes,
        "summary": advice.summary(run),
        "findings": advice.findings(run),
        "charts": {
            view.title: figures.within_run(view, run) for view in VIEWS if view.kind not in ACROSS_RUNS
        },
    }


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
