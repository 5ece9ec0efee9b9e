"""The views as a wandb workspace. Building one needs no server; saving it does."""

from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from hydratron.report.views import SECTIONS, View

SWEPT_SETTINGS = ("optim.lr", "optim.weight_decay", "trainer.global_batch")
SWEEP_RESULT = "val/loss"


def build_workspace(entity: str, project: str, name: str) -> Any:
    contents = {title: [_panel(view) for view in views] for title, views in SECTIONS.items()}
    axes: list[Any] = [*map(panels.Config, SWEPT_SETTINGS), panels.SummaryMetric(SWEEP_RESULT)]
    columns = [panels.ParallelCoordinatesPlotColumn(metric=axis) for axis in axes]
    contents["Sweep"] += [
        panels.ParallelCoordinatesPlot(title="Settings and validation loss", columns=columns),
        panels.RunComparer(diff_only=True),
    ]
    sections = [workspaces.Section(name=title, panels=each, is_open=True) for title, each in contents.items()]
    return workspaces.Workspace(entity=entity, project=project, name=name, sections=sections)


def _panel(view: View) -> Any:
    if view.kind == "final":
        return panels.BarPlot(title=view.title, metrics=list(view.keys))
    if view.kind == "stack":  # the phases of several runs would pile up on each other
        return panels.LinePlot(
            title=view.title, x=view.x, y=list(view.keys), plot_type="stacked-area", max_runs_to_show=1
        )
    return panels.LinePlot(title=view.title, x=view.x, y=list(view.keys))
