"""Tell the user what is taking long, and say nothing about what does not."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

FIRST_SECONDS, LATER_SECONDS = 3.0, 60.0


@contextmanager
def announced(activity: str) -> Iterator[None]:
    done, started = threading.Event(), time.monotonic()

    def announce() -> None:
        if not done.wait(FIRST_SECONDS):
            log.info("%s ...", activity)
            while not done.wait(LATER_SECONDS):
                log.info("%s: %.0f min so far", activity, (time.monotonic() - started) / 60)

    threading.Thread(target=announce, name="announcer", daemon=True).start()
    try:
        yield
    finally:
        done.set()
