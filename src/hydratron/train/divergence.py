"""Tell the user of updates that were skipped, and fail a run whose numbers are not finite."""

import logging
import math
from pathlib import Path

from hydratron.errors import UserError
from hydratron.run.checkpoints import list_checkpoints
from hydratron.run.folder import RunFolder

log = logging.getLogger(__name__)

Guard = dict[str, float]  # the state of `UpdateGuard`
_FIX = "Lower optim.lr, or look at the data with `hydratron batch`."


def is_healthy(guard: Guard, val_loss: float | None) -> bool:
    """Whether the newest weights gave a finite loss, as far as is known."""
    return not guard["nonfinite_run"] if val_loss is None else math.isfinite(val_loss)


def report_skips(count: int, first_step: int, last_step: int, skips_spikes: bool) -> None:
    steps = f"step {last_step}" if first_step == last_step else f"steps {first_step} to {last_step}"
    cause = "was not finite" + ", or the loss spiked" * skips_spikes
    log.warning("skipped %d update(s) in %s: the loss or gradient %s", count, steps, cause)


def streak_error(run_dir: Path, step: int, guard: Guard) -> UserError:
    count = int(guard["longest_nonfinite_run"])
    return UserError(
        f"the loss or gradient was not finite {count} times in a row by step {step}, and those updates were "
        f"skipped. {_FIX}{_way_back(run_dir)}"
    )


def check_result(run_dir: Path, step: int, val_loss: float | None, guard: Guard) -> None:
    """For a run that has reached its last step."""
    if not is_healthy(guard, val_loss):
        what = "the last update's loss or gradient" if val_loss is None else "the validation loss"
        raise UserError(f"the run ended at step {step}, but {what} is not finite. {_FIX}{_way_back(run_dir)}")
    if guard["skipped"] and not guard["updates"]:
        raise UserError(f"the run ended at step {step}, but every update was skipped. {_FIX}")


def _way_back(run_dir: Path) -> str:
    names = [folder.name for folder in list_checkpoints(RunFolder(run_dir).checkpoints)]
    if len(names) < 2:
        return f" Its only checkpoint is {names[0]}." if names else ""
    shown = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
    return f" Its checkpoints are kept ({shown}); to go on from an older one, move the newer ones away."
