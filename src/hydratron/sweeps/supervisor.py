"""The command's side of a sweep: check it before the first job, and rank the jobs after the last.

Hydra's sweepers choose the jobs and its launchers start them. sweep_job.py is each job's side.
"""

import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep
from hydra.core.singleton import Singleton
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from hydratron.config.compose import as_typed
from hydratron.config.redaction import redact
from hydratron.errors import UserError
from hydratron.launch import slurm
from hydratron.launch.failures import clean_errors
from hydratron.sweeps.folder import Record, SweepFolder
from hydratron.sweeps.names import folder_name, settings_of


class SweepStopped(BaseException):
    """Hydra would catch an `Exception`, and go on to the next job."""


class Sweep(metaclass=Singleton):
    """What the jobs share. Hydra's launchers carry its singletons to wherever a job runs."""

    def __init__(self) -> None:
        self.begun, self.stopping = False, False
        self.local = True  # the jobs run one after another, from this process
        self.command, self.started = secrets.token_hex(6), time.time()
        self.folder = SweepFolder(Path())
        self.swept: list[str] = []
        self.earlier: list[Record] = []
        self.stored_config = ""

    def records(self) -> list[Record]:
        return [record for record in self.folder.records() if record.command == self.command]


class BeginSweep(Callback):
    """Named in conf/config.yaml."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        with clean_errors():  # Hydra would turn an exception into a warning
            _begin(Sweep(), config)


@contextmanager
def supervised() -> Iterator[None]:
    """Around Hydra's main function. Does nothing for a single run."""
    OmegaConf.register_new_resolver("job_folder", _job_folder, replace=True)
    sweep = Sweep()
    try:
        yield
    except SweepStopped:
        pass
    except ValueError:
        # Optuna's way of saying that no trial gave a loss. The table says why.
        if not (sweep.begun and (records := sweep.records())) or any(map(_has_result, records)):
            raise
        raise UserError(
            "no job gave a validation loss with unchanged settings, so there is no best one"
        ) from None
    except Exception as error:
        if type(error).__module__.startswith("submitit."):  # the scheduler ended a job, or refused it
            raise UserError(str(error)) from None
        raise
    finally:
        records = _end(sweep) if sweep.begun else []
    if failed := [record for record in records if record.status in ("failed", "unfinished")]:
        raise UserError(f"{len(failed)} of {len(records)} jobs failed")


def _has_result(record: Record) -> bool:
    return record.val_loss is not None and not record.amendments


def _job_folder(*, _root_: DictConfig) -> str:
    return folder_name(settings_of(as_typed(_root_.hydra.overrides.task)), Sweep().swept, Sweep().earlier)


def _begin(sweep: Sweep, config: DictConfig) -> None:
    hydra = config.hydra
    if slurm.started_as_rank():
        raise UserError(
            "a sweep cannot run in ranks that torchrun or srun started: they could not outlive a failed job. "
            "Use distributed.nproc on one machine, and hydra/launcher=slurm on several."
        )
    slurm.check_resources(hydra.launcher)
    sweep.swept = _swept_keys(hydra)
    if "max_failure_rate" in hydra.sweeper:
        if 0 < hydra.sweeper.max_failure_rate < 1:
            raise UserError("a failed trial never ends the study; drop hydra.sweeper.max_failure_rate")
        with read_write(hydra.sweeper):
            hydra.sweeper.max_failure_rate = 1.0

    sweep.folder = SweepFolder(Path(hydra.sweep.dir).absolute())
    sweep.folder.create()
    sweep.earlier = sweep.folder.records()
    sweep.stored_config = redact(text := OmegaConf.to_yaml(config, sort_keys=False))
    sweep.folder.write_config(sweep.stored_config)
    if sweep.stored_config != text:
        sweep.folder.discard_config()
    sweep.begun, sweep.local = True, hydra.launcher._target_.endswith(".BasicLauncher")
    if not sweep.local:
        threading.Thread(target=_follow, args=(sweep,), name="sweep", daemon=True).start()


def _swept_keys(hydra: DictConfig) -> list[str]:
    params = OmegaConf.to_container(hydra.sweeper, resolve=False).get("params") or {}  # type: ignore[union-attr]
    typed = [f"{key!s}={value}" for key, value in params.items()] + as_typed(hydra.overrides.task)
    last = {one.get_key_element().lstrip("+"): one for one in OverridesParser.create().parse_overrides(typed)}
    swept = {key: override.value() for key, override in last.items() if override.is_sweep_override()}
    if "run_dir" in swept:
        raise UserError("run_dir cannot be swept: it is the sweep's folder, and each job gets one inside it")
    for key, values in swept.items():
        choices = (
            {str(getattr(one, "text", one)) for one in values.list} if isinstance(values, ChoiceSweep) else ()
        )
        if len({redact(f"{key}={choice}") for choice in choices}) < len(choices):
            raise UserError(
                f"values of {key} differ only in credentials or a URL's query, which are never written down, "
                "so their jobs would share a folder; give each its own run_dir"
            )
    return sorted(swept)


def _follow(sweep: Sweep) -> None:
    """Jobs that run elsewhere print to their own logs, so show their failures here too."""
    shown = set()
    while True:
        time.sleep(2)
        for record in sweep.records():
            if record.error and record.folder not in shown:
                shown.add(record.folder)
                print(f"error in {record.title}: {record.error}", file=sys.stderr, flush=True)


def _end(sweep: Sweep) -> list[Record]:
    sweep.folder.write_config(sweep.stored_config)
    if (best := sweep.folder.path / "optimization_results.yaml").exists():
        best.write_text(redact(best.read_text()))
    if records := sweep.records():
        print(f"\nsweep: {sweep.folder.path}\n{table(records)}", flush=True)
    cut_short = (r.status == "stopped" and "trainer.stop_at" not in r.settings for r in records)
    if sweep.stopping or any(cut_short):
        print(f"To continue the sweep, repeat the command with run_dir={sweep.folder.path}", flush=True)
    return records


def table(records: list[Record]) -> str:
    """Lowest loss first. A loss from the middle of a run gets no rank, nor one that cannot be compared."""
    complete = [record for record in records if record.status == "finished" and record.val_loss is not None]
    is_mixed = len({tuple(record.amendments) for record in complete}) > 1
    amended = [record for record in complete if record.amendments and is_mixed]

    def order(record: Record) -> tuple[bool, bool, bool, float]:
        return record.status != "finished", record.val_loss is None, record in amended, record.val_loss or 0.0

    rows = [["rank", "val/loss", "step", "status", "job", "folder"]]
    for rank, record in enumerate(sorted(records, key=order), 1):
        loss = "-" if record.val_loss is None else f"{record.val_loss:.4f}"
        place = str(rank) if record in complete and record not in amended else "-"
        step = "-" if record.step is None else str(record.step)
        rows.append([place, loss, step, record.status, record.title, record.folder])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    errors = [f"{record.title}: {_gist(record.error)}" for record in records if record.error]
    notes = [f"{each.title} has no rank, as it was changed: {'; '.join(each.amendments)}" for each in amended]
    return "\n".join(lines + notes + errors)


def _gist(error: str) -> str:
    return error.splitlines()[-1] if "Traceback" in error else error
