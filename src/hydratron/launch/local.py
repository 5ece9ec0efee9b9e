"""Start ranks on this machine through torch's elastic agent.

Ranks are forked from a server process that has done the slow imports and nothing else, so they start at
once, also for a restart or a sweep's next job. They meet through a file: no port is opened for it.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from hydratron.engine.env import set_variables
from hydratron.errors import UserError
from hydratron.run.job import RankFailed
from hydratron.run.stopping import STUCK, StopRequest, catching_signals
from hydratron.system import STOP_SIGNALS, exit_now


def warm_up() -> None:
    """Start the fork server, which imports while this process goes on."""
    set_variables()
    # The tracker frees the semaphores that an abrupt exit leaves, and need not warn of it.
    if (quiet := "ignore:resource_tracker") not in sys.warnoptions:
        sys.warnoptions.append(quiet)
    multiprocessing.forkserver.set_forkserver_preload(["hydratron.launch.preload"])
    # These helpers must survive a signal to the whole group, and a new rank must hold it until it can save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # that call lifts a part of the mask
        multiprocessing.forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def run_ranks[T](
    work: Callable[[StopRequest, Any], T], nproc: int, max_restarts: int, stop: StopRequest
) -> list[T]:
    """Call `work(stop, store)` in `nproc` ranks. The first failure ends them all, and is raised here."""
    warm_up()
    from hydratron.launch.agent import run_agent

    with tempfile.TemporaryDirectory(prefix="hydratron-") as scratch:
        failures = _Failures(Path(scratch))
        arguments = pickle.dumps(work), dict(os.environ), Path(scratch)
        return run_agent(_rank_main, arguments, nproc, max_restarts, stop, Path(scratch), failures.first)


class _Failures:
    """A failing rank leaves its error in a file, and exits without waiting for anything."""

    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def report(self, error: BaseException) -> None:
        rank = os.environ["RANK"]
        if isinstance(error, UserError | KeyboardInterrupt):
            summary: BaseException = type(error)(str(error))
        else:
            summary = RankFailed(f"rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        (draft := self._scratch / f"draft-{rank}").write_bytes(pickle.dumps(summary))
        draft.rename(self._scratch / f"failure-{time.monotonic_ns():030d}")

    def first(self, exit_codes: dict[int, int]) -> BaseException:
        """The cause: later errors only say that a peer went away."""
        files = sorted(self._scratch.glob("failure-*"))
        reported = [pickle.loads(path.read_bytes()) for path in files]
        for path in files:
            path.unlink()
        rank, code = min(exit_codes.items(), key=lambda item: item[1])
        if code < 0:
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return RankFailed(f"rank {rank} was killed by {signal.Signals(-code).name}{hint}")
        if stuck := [rank for rank, code in exit_codes.items() if code == STUCK]:
            return RankFailed(f"rank {stuck[0]} was stuck; each rank's phase and stacks are above")
        return reported[0] if reported else RankFailed(f"rank {rank} exited with status {code}")


def _rank_main(work: bytes, environment: dict[str, str], scratch: Path) -> Any:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    # The fork server's environment is the launcher's at some earlier time.
    own = {name: value for name, value in os.environ.items() if name.endswith(("RANK", "WORLD_SIZE"))}
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    os.environ.clear()
    os.environ.update(environment | own | {"TORCHELASTIC_RESTART_COUNT": attempt})
    try:
        with catching_signals() as stop:
            from torch.distributed import FileStore

            return pickle.loads(work)(stop, FileStore(str(scratch / f"store-{attempt}"), -1))
    except BaseException as error:
        with suppress(OSError):
            _Failures(scratch).report(error)
        exit_now(1)


def _end_with_launcher() -> None:
    if launcher := multiprocessing.parent_process():
        launcher.join()
        os._exit(1)
