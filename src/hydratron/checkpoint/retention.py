"""Which of a run's checkpoints are deleted. Nothing here needs torch."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydratron.errors import UserError
from hydratron.run.checkpoints import list_checkpoints, partial_folder, read_state


@dataclass(frozen=True)
class Retention:
    """One start's rule for its run's checkpoints."""

    root: Path
    run_id: str
    keep: int | None
    # `keep` was typed for this start. Else a lower one may be an override that was left out.
    is_deliberate: bool = False

    def apply(self, proven_step: int) -> None:
        """Weights up to `proven_step` gave a finite loss. Later checkpoints never take the place of those."""
        ours = self._ours()
        for proven in (True, False):
            group = [folder for folder, state in ours.items() if (state["step"] <= proven_step) == proven]
            for newer, folder in enumerate(group):
                if newer >= self._limit(ours[folder]):
                    shutil.rmtree(
                        folder.rename(partial_folder(folder))
                    )  # a kill must not leave half in sight

    def most_added(self, saves: int) -> int:
        """How many more checkpoints than now the disk holds at the fullest moment of so many saves."""
        if self.keep is None:
            return saves
        replaceable = sum(self._limit(state) <= self.keep for state in self._ours().values())
        return min(saves, max(1, self.keep + 1 - replaceable))

    def _limit(self, state: dict[str, Any]) -> int:
        """The number of newer checkpoints at which this one goes."""
        config = state["config"]
        at_last_step = state["step"] == config["trainer"]["steps"] > 0
        is_finished_model = at_last_step or state["progress"].get("ended_early")
        limits = [self.keep] if self.is_deliberate else [self.keep, config["checkpoint"]["keep"]]
        return sys.maxsize if is_finished_model else max(limit or sys.maxsize for limit in limits)

    def _ours(self) -> dict[Path, dict[str, Any]]:
        """Newest first."""
        found = {}
        for folder in list_checkpoints(self.root):
            try:
                if not folder.is_symlink() and (state := read_state(folder))["run_id"] == self.run_id:
                    found[folder] = state
            except (OSError, ValueError, KeyError, UserError):
                continue
        return found
