"""End a rank that is stuck, and show where."""

import logging
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hydratron.metrics.timers import Timers
from hydratron.run.stopping import STUCK
from hydratron.system import exit_now

log = logging.getLogger(__name__)


@contextmanager
def watchdog(timers: Timers, timeout: float, rank: int) -> Iterator[None]:
    """End this process, with every thread's stack, when no phase starts or ends for `timeout` seconds."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(min(timeout / 10, 1.0)):
            if time.monotonic() - timers.last_change > timeout:
                log.error(
                    "rank %d is stuck: %g s in the phase %r (distributed.timeout). Its stacks:\n%s",
                    *(rank, timeout, timers.current, _stacks()),
                )
                time.sleep(3)  # the other ranks report too, before this exit ends them
                exit_now(STUCK)

    timers.last_change = time.monotonic()
    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _stacks() -> str:
    frames = sys._current_frames()
    threads = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return "".join(
        f"thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident], limit=12))}"
        for thread in threads
        if thread.ident in frames
    )
