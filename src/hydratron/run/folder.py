"""A run's folder: the names in it, its lock, and the record of each start."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydratron.errors import JSON_ERRORS, UserError
from hydratron.run.checkpoints import CHECKSUMS, STATE, list_checkpoints
from hydratron.run.lock import LOCK, kernel_lock, lease
from hydratron.system import write_durably

FORMAT_VERSION = 1


class RunFolder:
    """The one place that knows what a run's folder holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.log = path / "train.log"
        self.trace = path / "trace.json"
        self.hydra = path / ".hydra"
        self.overrides = self.hydra / "overrides.yaml"
        self.wandb = path / "wandb"  # by wandb's own choice
        self.sweep_records = path / ".sweep"  # only in a sweep's folder, which holds a run's for each job

    def holds_run(self) -> bool:
        return self.record.is_file() or self.metrics.is_file()

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.read_record()  # refuses a folder that is not ours to write in
        with kernel_lock(self.path), lease(self.path):
            try:
                yield
            finally:
                if not self.record.exists():  # refused before it began
                    (self.path / LOCK).unlink()

    def read_record(self) -> dict[str, Any]:
        """`id` is also the wandb run's. Each of `starts` holds the step, config and data position."""
        if not self.record.exists():
            self._refuse_foreign_files()
            return {"format": FORMAT_VERSION, "id": _new_id(), "starts": []}
        try:
            record = json.loads(self.record.read_bytes())
            version = record["format"]
        except (*JSON_ERRORS, KeyError, TypeError):
            raise UserError(
                f"{self.record} is damaged, or another program's. Move it away to go on from the "
                "checkpoints, or name another run_dir."
            ) from None
        if version != FORMAT_VERSION:
            raise UserError(f"{self.path} has format {version}, which needs a newer Hydratron")
        return record

    def _refuse_foreign_files(self) -> None:
        """Other trainers use these names too, and a start would replace or add to their files."""
        if any((folder / STATE).exists() for folder in list_checkpoints(self.checkpoints)):
            return
        steps = self.checkpoints.glob("step_*")
        for path in self.metrics, self.log, self.trace, self.hydra, *steps:
            if path.exists():
                raise UserError(f"{path} was not written by Hydratron; name another run_dir")

    def record_start(
        self, record: dict[str, Any], start: dict[str, Any], hydra_files: dict[str, str]
    ) -> None:
        starts = [earlier for earlier in record["starts"] if earlier["step"] < start["step"]] + [start]
        write_durably(self.record, json.dumps(record | {"starts": starts}, indent=1).encode())
        for name, text in hydra_files.items():
            write_durably(self.hydra / name, text.encode())


def find_checkpoint(path: Path) -> Path:
    """`path` is a checkpoint, or a run whose newest checkpoint is meant."""
    if (path / STATE).exists() or (path / CHECKSUMS).exists():
        return path
    if not path.is_dir():
        raise UserError(f"{path} is not a folder; name a run's folder or one of its checkpoints")
    if not (found := list_checkpoints(RunFolder(path).checkpoints) or list_checkpoints(path)):
        if runs := sorted(str(each) for each in path.iterdir() if RunFolder(each).checkpoints.exists()):
            raise UserError("\n  ".join([f"{path} holds runs, as a sweep does; name one of them:", *runs]))
        raise UserError(f"{path} holds no checkpoint; name a run's folder or one of its checkpoints")
    return found[0]


def _new_id() -> str:
    """`wandb agent` decides the id of each run that it starts."""
    return ("WANDB_SWEEP_ID" in os.environ and os.environ.get("WANDB_RUN_ID")) or secrets.token_hex(6)
