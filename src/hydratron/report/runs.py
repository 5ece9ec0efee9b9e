"""Find the runs that the user named, and read them side by side."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratron.config.compose import differences, flatten
from hydratron.errors import UserError
from hydratron.report.history import History, read_history
from hydratron.run.folder import RunFolder

MAX_READERS = 8


@dataclass(frozen=True)
class Run:
    """What the report shows of one run."""

    name: str
    history: History
    config: dict[str, Any]  # of the last start, by dotted key
    changes: list[str]  # from one start to the next


def find_runs(folders: Sequence[Path]) -> list[Path]:
    """Each folder is a run, or a sweep whose subfolders are."""
    runs = []
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"{folder} is not a folder; name the run_dir of a run or of a sweep")
        found = [folder] if _is_run(folder) else sorted(filter(_is_run, folder.iterdir()))
        if not found:
            raise UserError(
                f"neither {folder} nor a folder in it has a metrics.jsonl; name a run's or a sweep's run_dir"
            )
        runs += [run.resolve() for run in found]
    return list(dict.fromkeys(runs))


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """The lowest validation loss comes first."""
    shared = os.path.commonpath([folder.parent for folder in folders])
    names = [str(folder.relative_to(shared)) for folder in folders]
    with ProcessPoolExecutor(min(len(folders), os.cpu_count() or 1, MAX_READERS)) as pool:
        runs = list(pool.map(read_run, folders, names))
    return sorted(runs, key=lambda run: run.history.last.get("val/loss", float("inf")))


def read_run(folder: Path, name: str) -> Run:
    config: dict[str, Any] = {}
    changes, has_own_keys = [], False
    for step, values in _starts(RunFolder(folder).record):
        changed = differences(config, values) if config else {}
        changes += [f"after step {step:,}, {key}: {change}" for key, change in changed.items()]
        config = values
        has_own_keys |= any(value and key.endswith(("_target_", "z_loss")) for key, value in values.items())
    return Run(name, read_history(RunFolder(folder).metrics, has_own_keys), config, changes)


def config_differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """For each key on which the runs disagree, each run's value."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    table = {key: [_shown(run.config, key) for run in runs] for key in keys}
    recorded = [number for number, run in enumerate(runs) if run.config]
    return {key: row for key, row in table.items() if len({row[number] for number in recorded}) > 1}


def _shown(config: dict[str, Any], key: str) -> str:
    value = config.get(key, "")
    return value if isinstance(value, str) else json.dumps(value)


def _is_run(folder: Path) -> bool:
    return RunFolder(folder).holds_run()


def _starts(record: Path) -> list[tuple[int, dict[str, Any]]]:
    if not record.exists():
        return []
    try:
        return [
            (start["step"], {key: value for key, value in flatten(start["config"]) if key != "run_dir"})
            for start in json.loads(record.read_bytes())["starts"]
        ]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{record} is damaged; move it away for a report without this run's config") from None
