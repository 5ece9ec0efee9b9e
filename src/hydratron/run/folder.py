"""A run's folder: its lock, its identity, and the record of each start."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydratron.errors import JSON_ERRORS, UserError
from hydratron.run.checkpoints import STATE, list_checkpoints
from hydratron.run.lock import LOCK, kernel_lock, lease
from hydratron.system import write_durably

FORMAT_VERSION = 1


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints, self.metrics = path / "checkpoints", path / "metrics.jsonl"
        self.log, self.trace, self._record = path / "train.log", path / "trace.json", path / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.read_record()  # refuses a folder that is not ours to write in
        with kernel_lock(self.path), lease(self.path):
            try:
                yield
            finally:
                if not self._record.exists():  # refused before it began
                    (self.path / LOCK).unlink()

    def read_record(self) -> dict[str, Any]:
        """`id` is also the wandb run's. Each of `starts` holds the step, config and data position."""
        if not self._record.exists():
            self._refuse_foreign_files()
            return {"format": FORMAT_VERSION, "id": secrets.token_hex(6), "starts": []}
        try:
            record = json.loads(self._record.read_bytes())
            version = record["format"]
        except (*JSON_ERRORS, KeyError, TypeError):
            raise UserError(
                f"{self._record} is damaged, or another program's. Move it away to go on from the "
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
        for path in self.metrics, self.log, self.trace, self.path / ".hydra", *steps:
            if path.exists():
                raise UserError(f"{path} was not written by Hydratron; name another run_dir")

    def record_start(
        self, record: dict[str, Any], start: dict[str, Any], hydra_files: dict[str, str]
    ) -> None:
        starts = [earlier for earlier in record["starts"] if earlier["step"] < start["step"]] + [start]
        write_durably(self._record, json.dumps(record | {"starts": starts}, indent=1).encode())
        for name, text in hydra_files.items():
            write_durably(self.path / ".hydra" / name, text.encode())
