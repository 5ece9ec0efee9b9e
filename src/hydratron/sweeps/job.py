"""One job of a sweep. It keeps its failure to itself, and passes a request to stop on to the sweep."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from hydratron.launch import slurm
from hydratron.launch.failures import report
from hydratron.launch.launcher import launch
from hydratron.run.job import TrainingJob
from hydratron.run.stopping import StopRequest, catching_signals
from hydratron.sweeps.folder import Record
from hydratron.sweeps.names import are_siblings, settings_of, title
from hydratron.sweeps.supervisor import Sweep, SweepStopped


def run(make_job: Callable[[], TrainingJob], run_dir: Path, overrides: list[str]) -> float | None:
    """The validation loss. None, which Optuna books as a failed trial, if there is none to compare."""
    sweep, settings = Sweep(), settings_of(overrides)
    if sweep.stopping:
        raise SweepStopped
    name = title(settings, sweep.swept) or run_dir.name
    record = Record(run_dir.name, name, settings, sweep.swept, sweep.command)
    with catching_signals() as stop:
        try:
            slurm.export_ranks()
            _write(sweep, record)
            record, interrupted = _train(sweep, make_job(), record, stop)
        except KeyboardInterrupt:
            sweep.stopping = True
            raise
        except Exception as error:
            record, interrupted = replace(record, status="failed", error=report(error)), False
        _write(sweep, record)

    if sweep.local:
        sweep.stopping |= interrupted or bool(stop.reason)
        if interrupted:
            raise SweepStopped
    elif interrupted:
        slurm.requeue_if_due(stop.reason)
    elif record.error:
        slurm.exit_as_failed()
    return None if interrupted or record.amendments else record.val_loss


def _train(sweep: Sweep, job: TrainingJob, record: Record, stop: StopRequest) -> tuple[Record, bool]:
    spent = job.started - sweep.started if sweep.local else 0.0
    siblings = tuple(sweep.folder.path / old.folder for old in sweep.earlier if are_siblings(old, record))
    job = replace(job, name=record.title, group=sweep.folder.path.name, spent=spent, siblings=siblings)
    outcome = launch(job, stop)
    # Looking over jobs that were done already must not use up the limit, or the sweep could never go on.
    trained = not any((old.folder, old.step) == (record.folder, outcome.step) for old in sweep.earlier)
    if trained and (limit := job.cfg.trainer.time_limit) and sweep.local:
        sweep.stopping = time.time() - sweep.started > limit
    loss = outcome.val_loss if outcome.val_loss is not None and math.isfinite(outcome.val_loss) else None
    record = replace(record, status="finished" if outcome.finished else "stopped")
    record = replace(record, step=outcome.step, val_loss=loss, amendments=outcome.amendments)
    return record, outcome.interrupted


def _write(sweep: Sweep, record: Record) -> None:
    """Rank 0 speaks for the job, but the first rank to fail knows the cause."""
    if record.error and "RANK" in os.environ:
        if not any(other.folder == record.folder and other.error for other in sweep.records()):
            sweep.folder.write(record)
    elif os.environ.get("RANK", "0") == "0":
        sweep.folder.write(record)
