"""The views as plotly figures. They are plain dicts: plotly's classes take longer to build than to draw."""

import html
from collections.abc import Sequence
from typing import Any

from plotly.colors import qualitative

from hydratron.report.advice import OTHER_PARTS, phase_shares
from hydratron.report.history import Points
from hydratron.report.runs import Run
from hydratron.report.views import PHASE_KEYS, View

Figure = dict[str, Any]

RUN_COLORS = qualitative.D3 + qualitative.Dark24
PHASE_NAMES = [key.removeprefix("time/") for key in PHASE_KEYS] + list(OTHER_PARTS)
_COLORS = "#e45756 #4c78a8 #9ecae9 #f58518 #54a24b #b279a2 #eeca3b #bab0ac #9d755d #72b7b2"
PHASE_COLORS = dict(zip(PHASE_NAMES, _COLORS.split(), strict=True))
LEGEND_ABOVE = {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}


def run_color(number: int) -> str:
    return RUN_COLORS[number % len(RUN_COLORS)]


def across_runs(view: View, runs: Sequence[Run]) -> Figure | None:
    """None where no run has logged the key."""
    key = view.keys[0]
    if view.kind == "final":
        finals = {number: run.history.last[key] for number, run in enumerate(runs) if key in run.history.last}
        marker = {"color": list(map(run_color, finals)), "size": 10}
        dots = {"x": list(finals.values()), "y": list(finals), "mode": "markers", "marker": marker}
        return _figure([dots] if finals else [], key, **_row_per_run(runs))
    lines = [
        _line(run.name, points, color=run_color(number))
        for number, run in enumerate(runs)
        if (points := run.history.curves.get((view.x, key)))
    ]
    return _figure(lines, view.x)  # the table of runs is the legend


def within_run(view: View, run: Run) -> Figure | None:
    lines = []
    for key in filter(run.history.means.__contains__, view.keys):
        prefix, phase = key.split("/")
        points, color = run.history.means[key], PHASE_COLORS[phase]
        if view.kind == "stack":
            lines.append(_line(phase, points, color=color, width=0) | {"stackgroup": "1", "fillcolor": color})
        else:
            rank, dash = ("slowest", "solid") if prefix == "time_max" else ("fastest", "dot")
            lines.append(_line(f"{phase}, {rank}", points, color=color, dash=dash))
    return _figure(lines, view.x, showlegend=True, legend=LEGEND_ABOVE, hovermode="x unified")


def time_shares(runs: Sequence[Run]) -> Figure | None:
    shares = [phase_shares(run) for run in runs]
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "x": [100 * each.get(phase, 0) for each in shares],
            "marker": {"color": color},
            "hovertemplate": "%{x:.1f}%",
        }
        for phase, color in PHASE_COLORS.items()
        if any(each.get(phase) for each in shares)
    ]
    layout = _row_per_run(runs) | {"barmode": "stack", "showlegend": True, "legend": LEGEND_ABOVE}
    return _figure(bars, "% of the steps' time", **layout)


def _label(text: str) -> str:
    """plotly reads labels as a kind of HTML."""
    return html.escape(text, quote=False)


def _row_per_run(runs: Sequence[Run]) -> dict[str, Any]:
    axis = {
        "tickvals": list(range(len(runs))),
        "ticktext": [_label(run.name) for run in runs],
        "range": [len(runs) - 0.5, -0.5],
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 6,
    }
    return {"yaxis": axis, "height": max(240, 90 + 20 * len(runs))}


def _line(name: str, points: Points, **style: Any) -> dict[str, Any]:
    return {
        "name": _label(name),
        "x": [x for x, _ in points],
        "y": [float(f"{y:.6g}") for _, y in points],  # more digits would only make the page larger
        "mode": "lines" if len(points) > 10 else "lines+markers",
        "line": {"width": 1.5, **style},
    }


def _figure(traces: list[dict[str, Any]], x_title: str, **layout: Any) -> Figure | None:
    common = {
        "height": 240,
        "margin": {"l": 48, "r": 12, "t": 8, "b": 40},
        "font": {"family": "system-ui, sans-serif", "size": 11},
        "showlegend": False,
        "hoverlabel": {"namelength": -1},
        "xaxis": {"title": {"text": x_title}, "zeroline": False},
    }
    return {"data": traces, "layout": common | layout} if traces else None
