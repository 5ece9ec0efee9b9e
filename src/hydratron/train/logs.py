"""Route the package's log to the console and, once the run may write there, to train.log."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path

from hydratron.metrics.console import ConsoleHandler

LogFile = Callable[[Path], None]  # opens it, and writes what was logged until then


@contextmanager
def logging_as(rank: int) -> Iterator[LogFile]:
    """Ranks other than 0 report only trouble. Yields a function that opens the log file."""
    logger = logging.getLogger("hydratron")
    prefix = f"[rank {rank}] " if rank else ""
    console, held = ConsoleHandler(logging.INFO), MemoryHandler(capacity=1)
    console.setFormatter(logging.Formatter(prefix + "%(message)s"))

    def open_file(path: Path) -> None:
        file = logging.FileHandler(path, encoding="utf-8", delay=True)
        file.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s"))
        held.setTarget(file)
        held.flush()

    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [console, held], False
    logger.setLevel(logging.WARNING if rank else logging.DEBUG)
    try:
        yield open_file
    finally:
        if held.target:
            held.target.close()
        held.close()
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
