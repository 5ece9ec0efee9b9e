"""Has each shard converted once, in the background, whichever rank or job asks for it first.

A few threads take jobs in the order asked. A thread locks the entry, and starts a worker process only if the
entry is still missing then. All ranks ask in the same order and wait at the same locks, so conversions and
their memory do not multiply by the ranks. The kernel releases a lock when its holder dies. Where a lock holds
only within one machine, each machine writes its own draft, and they are the same.
"""

import os
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from hydratron.config.redaction import redact
from hydratron.data.cache.entry import VERSION, Entry, read_entry, read_footer
from hydratron.data.cache.storage import key_of, lock, writing_in
from hydratron.data.cache.worker import Worker
from hydratron.data.formats import Job, Reader, formats
from hydratron.data.retrying import retrying
from hydratron.data.shard import Shard
from hydratron.system import remove_abandoned_drafts
from hydratron.waiting import announced

_MAX_WORKERS = 16  # by default; the tokenizer has threads of its own
_IDLE_SECONDS = 5.0  # after which a thread ends and its worker's memory is given back


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Cache:
    """Gives a shard's entry, and has it converted first if need be."""

    def __init__(self, root: Path, workers: int | None, window: int) -> None:
        self.root = root
        self._workers = workers or min(cores(), window)
        self._most_workers = workers or min(cores(), _MAX_WORKERS)
        self._changed = threading.Condition()  # guards all that follows
        self._queue: deque[tuple[Job, Future[None]]] = deque()
        self._pending: dict[Path, Future[None]] = {}
        self._threads: dict[threading.Thread, Worker | None] = {}
        self._closed = False

    def job(
        self,
        shard: Shard,
        field: str | None,
        tokenizer: Path | None,
        ignore_keys: list[str],
        legacy: bool,
        reader: Reader | None,
    ) -> Job:
        format = formats()[shard.format]
        if format.tokenized:
            field = tokenizer = None
        # A query may be all that tells two URLs apart, and only its hash is kept.
        source = (
            shard.label,
            shard.url.partition("?")[2],
            shard.stamp,
            shard.companion and shard.companion.stamp,
        )
        reading = tokenizer and (tokenizer.name, ignore_keys, legacy)
        own = (reader.plugin.model_dump(), reader.digest) if reader else ()
        key = key_of(VERSION, shard.format, format.version, source, field, reading, *own)
        return Job(
            shard,
            self.root / "shards" / key[:2] / key[2:],
            field,
            tokenizer,
            tuple(ignore_keys),
            legacy,
            reader,
        )

    def request(self, job: Job, hurry: bool = False) -> Future[None]:
        """Start on an entry that will be needed. If that fails, `get` tries again and raises.

        `hurry` takes all cores, for when no training runs beside the conversion.
        """
        with self._changed:
            if self._closed:
                raise RuntimeError("The corpus is closed.")
            if (future := self._pending.get(job.folder)) is None:
                future = self._pending[job.folder] = Future()
                self._queue.append((job, future))
                self._changed.notify()
                if len(self._threads) < (self._most_workers if hurry else self._workers):
                    thread = threading.Thread(target=self._serve, name="hydratron-data", daemon=True)
                    self._threads[thread] = None
                    thread.start()
            return future

    def get(self, job: Job) -> Entry:
        while (entry := read_entry(job)) is None:
            with announced(f"converting {job.shard.label} into the cache"):
                self.wait(job)
        return entry

    def wait(self, job: Job) -> None:
        """The pauses between tries are outside the entry's lock, so that ranks do not wait in turn."""
        retrying(lambda: self.request(job).result())

    def close(self) -> None:
        with self._changed:
            self._closed = True
            threads = dict(self._threads)
            for _, future in self._queue:
                future.cancel()
            self._queue.clear()
            self._changed.notify_all()
        for worker in filter(None, threads.values()):
            worker.kill()
        for thread in threads:
            thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed, _IDLE_SECONDS)
                if not self._queue:
                    worker = self._threads.pop(threading.current_thread())
                    break
                job, future = self._queue.popleft()
            try:
                try:
                    self._convert(job)
                finally:
                    with self._changed:
                        del self._pending[job.folder]
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
        if worker:
            worker.close()

    def _convert(self, job: Job) -> None:
        while read_footer(job) is None:
            if self._closed:
                raise RuntimeError("The corpus is closed.")
            with writing_in(job.folder), suppress(Timeout), lock(job.folder / "lock", timeout=0.1):
                if read_footer(job) is None:
                    error = self._run(job)
                    if error or read_footer(job) is None:
                        error = error or RuntimeError(f"{job.folder} was written but cannot be read.")
                        raise type(error)(redact(str(error)))

    def _run(self, job: Job) -> Exception | None:
        with self._changed:
            if self._closed:
                raise RuntimeError("The corpus is closed.")
            worker = self._threads[threading.current_thread()]
            if worker is None or not worker.alive:
                worker = self._threads[threading.current_thread()] = Worker()
        error = worker.convert(job)
        remove_abandoned_drafts(job.folder)  # of a killed worker, now or in an earlier run
        return error
