"""One job to a run's folder.

The kernel's lock refuses a second job at once and dies with its holder, but on GPFS and some Lustre mounts it
holds only within a machine. So the job also holds a lease: a file that it keeps touching.
"""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from filelock import SoftFileLease, Timeout

from hydratron.errors import UserError
from hydratron.system import exit_now
from hydratron.waiting import announced

log = logging.getLogger(__name__)

LOCK = ".lock"
LEASE_SECONDS, HEARTBEAT_SECONDS = 30.0, 1.0


@contextmanager
def kernel_lock(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK).open("a")
    except OSError as error:
        raise UserError(f"run_dir={folder} cannot be written: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError as error:
            raise UserError(
                f"run_dir={folder} cannot be locked against a second job ({error.strerror}). "
                "Choose a file system that supports flock; Lustre does when mounted with `-o flock`."
            ) from None
        yield


@contextmanager
def lease(folder: Path) -> Iterator[None]:
    def on_loss(loss: Any) -> None:
        if loss.reason != "refresh-failed":  # a file system that stalls has given the folder to nobody
            log.error("another job took over %s, or it was deleted; this one stops without writing", folder)
            exit_now(1)

    path = folder / ".lease"
    held = SoftFileLease(
        path, lease_duration=LEASE_SECONDS, heartbeat_interval=HEARTBEAT_SECONDS, on_compromise=on_loss
    )
    first_seen = _touched(path)

    def holder_is_alive() -> bool:
        return _touched(path) not in (None, first_seen)

    waiting = f"waiting up to {LEASE_SECONDS:.0f} s to be sure that no other machine uses {folder}"
    try:
        with announced(waiting) if first_seen else nullcontext():
            held.acquire(timeout=2 * LEASE_SECONDS, cancel_check=holder_is_alive)
    except Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        held.release()


def _touched(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


def _in_use(folder: Path) -> UserError:
    return UserError(f"another job is using {folder}; wait for it, or name another run_dir")
