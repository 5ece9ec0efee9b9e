"""A process that converts shards, so that the training process's interpreter never does.

It is a fresh interpreter, not a fork, and imports neither torch nor the user's script. Jobs arrive pickled on
standard input, and each is answered on standard output with its error or None.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress

from hydratron.data.cache.entry import write_entry
from hydratron.data.formats import Chunk, Job, formats
from hydratron.data.shard import open_shard
from hydratron.errors import UserError
from hydratron.system import STOP_SIGNALS


class Worker:
    """The parent's end. Make it in a background thread, whose signal mask it changes."""

    def __init__(self) -> None:
        # A scheduler sends these to every process of a job, and it is the trainer that decides when to stop.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # inherited, so blocked from the start
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def convert(self, job: Job) -> Exception | None:
        """Returns what went wrong, if anything did."""
        assert self._process.stdin and self._process.stdout
        try:
            pickle.dump(job, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError):
            return UserError(
                f"The process converting {job.shard.label} ended with status {self._process.wait()}. "
                "If it ran out of memory (-9), lower data.workers or split the file."
            )

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        with suppress(BrokenPipeError):
            self._process.__exit__(None, None, None)  # closes the pipes


def _chunks(job: Job) -> Iterator[Chunk]:
    with open_shard(job.shard, job.folder) as file:
        yield from formats()[job.shard.format].read(file, job)
    job.shard.check_unchanged()


def _follow(parent: int) -> None:
    """End with the parent, also when that was killed and in the middle of a conversion."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _convert(job: Job) -> Exception | None:
    try:
        write_entry(job, _chunks(job))
    except UserError as error:
        return error
    except Exception:
        return RuntimeError(f"Converting {job.shard.label} failed:\n{traceback.format_exc()}")
    return None


def _serve(parent: int) -> None:
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not end up among the replies
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            pickle.dump(_convert(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
