"""What the user sees: log lines, the progress bar and the closing table."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit, before the save that follows a Ctrl-C to `train.py | tee`."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

log = logging.getLogger(__name__)


class ConsoleHandler(logging.Handler):
    """Prints above the progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(self.format(record), style="yellow" if record.levelno >= logging.WARNING else None)


class ProgressBar:
    """The run's steps, with its latest loss."""

    def __init__(self, first_step: int, last_step: int) -> None:
        columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._progress = Progress(*columns, console=console, refresh_per_second=2)
        self._task = self._progress.add_task("", total=last_step, completed=first_step)
        self._rate: list[str] = []
        self._progress.start()

    def advance_to(self, step: int) -> None:
        self._progress.update(self._task, completed=step)

    def show(self, row: Mapping[str, Any]) -> None:
        """On a terminal the bar carries the training loss, and only evaluations get a line."""
        parts = []
        if "train/loss" in row:
            if "val/loss" not in row:  # such a row's rate includes the evaluation
                self._rate = [f"{row['perf/tokens_per_s']:,.0f} tokens/s"]
            parts += [f"loss {row['train/loss']:.4f}", *self._rate]
            parts += [f"epoch {row['data/epoch']} done"] if row["data/epoch"] else []
            self._progress.update(self._task, description="  ".join(parts))
        if "val/loss" in row:
            parts.append(
                f"val loss {row['val/loss']:.4f} (perplexity {math.exp(min(row['val/loss'], 50)):,.1f})"
            )
        level = logging.INFO if "val/loss" in row or not console.is_terminal else logging.DEBUG
        log.log(level, "step %d  %s", row["step"], "  ".join(parts))

    def close(self) -> None:
        self._progress.stop()


def print_time_table(seconds: Mapping[str, float]) -> None:
    table = Table("phase", "seconds", "share", title="Where the time went")
    for column in table.columns[1:]:
        column.justify = "right"
    total = sum(seconds.values())
    for phase, spent in seconds.items():
        table.add_row(phase, f"{spent:.2f}", f"{spent / total:.1%}")
    table.add_section()
    table.add_row("total", f"{total:.2f}", "")
    console.print(table)
