"""A sweep's folder: one folder for each job, and in .sweep/ a record of how each job last ended.

The records are files because jobs may run on other machines. They lie outside the jobs' folders, which a
repeated command must leave untouched.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from hydratron.errors import UserError
from hydratron.run.folder import RunFolder
from hydratron.system import write_durably

# Of the records, and of how sweep_names.py names a job's folder. Format 1 lacks only `amendments`.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Record:
    """How one job last ended."""

    folder: str
    title: str
    settings: dict[str, str]
    swept: list[str]
    command: str  # the id of the command that ran it last
    status: Literal["unfinished", "finished", "stopped", "failed"] = "unfinished"
    step: int | None = None
    val_loss: float | None = None
    error: str | None = None
    amendments: Sequence[str] = ()  # settings that changed in the middle of the job


class SweepFolder:
    """Reads and writes the records."""

    def __init__(self, path: Path) -> None:
        self.path, self._records, self._config = path, RunFolder(path).sweep_records, path / "multirun.yaml"

    def exists(self) -> bool:
        return self._records.is_dir()

    def create(self) -> None:
        if (run := RunFolder(self.path)).holds_run() or run.checkpoints.exists():
            raise UserError(
                f"{self.path} holds a single run; drop -m to continue it, or name another run_dir"
            )
        try:
            self._records.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"run_dir={self.path} cannot be written: {error.strerror}") from None

    def records(self) -> list[Record]:
        return [self._read(path) for path in sorted(self._records.glob("*.json"))]

    def write(self, record: Record) -> None:
        fields = {"format": FORMAT_VERSION, **asdict(record)}
        write_durably(self._records / f"{record.folder}.json", json.dumps(fields, indent=1).encode())

    def discard_config(self) -> None:
        """Hydra writes multirun.yaml, credentials and all, with no hook before it. Let that go nowhere."""
        self._config.unlink(missing_ok=True)
        self._config.symlink_to(os.devnull)

    def write_config(self, text: str) -> None:
        write_durably(self._config, text.encode())

    @staticmethod
    def _read(path: Path) -> Record:
        try:
            fields = dict(json.loads(path.read_bytes()))
            if (version := fields.pop("format")) not in (1, FORMAT_VERSION):
                raise UserError(f"{path} has format {version}, which needs a newer Hydratron")
            return Record(**fields)
        except (ValueError, TypeError, KeyError):
            raise UserError(
                f"{path} is damaged; delete it, and the job goes on from its checkpoints"
            ) from None
