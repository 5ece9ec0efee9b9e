"""What several packages need from the operating system: files that appear whole, signals and limits."""

import os
import resource
import secrets
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)
DRAFT = ".tmp"
ABANDONED_SECONDS = 24 * 3600


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Readers see the old file or the whole new one, also after a power cut and with several writers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.{os.getpid()}.{socket.gethostname()}{DRAFT}")
    try:
        with draft.open("wb") as file:
            yield file
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_durably(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def remove_abandoned_drafts(folder: Path) -> None:
    """A lock cannot tell that nobody is writing one, as some file systems lock only within a machine."""
    for draft in folder.glob(f".*{DRAFT}"):
        pid, _, host = draft.stem[1:].partition(".")[2].partition(".")
        with suppress(FileNotFoundError):
            ended = host == socket.gethostname() and not _is_running(int(pid))
            if ended or time.time() - draft.stat().st_mtime > ABANDONED_SECONDS:
                draft.unlink()


def _is_running(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def allow_more_open_files() -> None:
    """Each mapped file holds a descriptor, and the usual soft limit is only 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # macOS refuses its own unlimited one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def exit_now(status: int) -> NoReturn:
    """An ordinary exit would wait for threads that are waiting for other ranks."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
