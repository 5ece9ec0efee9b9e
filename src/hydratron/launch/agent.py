"""torch's elastic agent for one machine, made to pass signals on and to end a failed job at once."""

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.distributed import HashStore
from torch.distributed.elastic.agent.server import WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from hydratron.errors import UserError
from hydratron.run.stopping import StopRequest

Diagnose = Callable[[dict[int, int]], BaseException]


class _OnlyNode(StaticTCPRendezvous):
    """An agent that has nobody to meet needs no server."""

    def __init__(self) -> None:
        super().__init__("127.0.0.1", 0, rank=0, world_size=1, run_id="hydratron", timeout=60)

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo("127.0.0.1", 0))


class _Agent(LocalElasticAgent):
    def __init__(self, spec: WorkerSpec, scratch: Path, stop: StopRequest, diagnose: Diagnose) -> None:
        super().__init__(spec, DefaultLogsSpecs(str(scratch)), start_method="forkserver")
        self._stop, self._diagnose, self._forwarded = stop, diagnose, False
        self.ranks: dict[int, Any] = {}
        self.failure: BaseException | None = None

    def _start_workers(self, worker_group: Any) -> dict[int, Any]:
        pids = super()._start_workers(worker_group)
        children = {child.pid: child for child in multiprocessing.active_children()}
        self.ranks = {rank: children[pid] for rank, pid in pids.items() if pid in children}
        self.failure = None
        self._stop.waits_for_step = self._stop.has_ranks = True
        return pids

    def _monitor_workers(self, worker_group: Any) -> Any:
        if self._stop.abandoned:  # perhaps before the ranks had started
            self._remaining_restarts = 0
            self.send(signal.SIGKILL)
            return super()._monitor_workers(worker_group)
        if self._stop.reason and not self._forwarded:
            self._forwarded = True
            # Never SIGINT: a rank may have had that one from the terminal too.
            self.send(signal.SIGUSR1 if self._stop.reason == signal.SIGINT else self._stop.reason)
        if failed := {rank: process.exitcode for rank, process in self.ranks.items() if process.exitcode}:
            self.send(signal.SIGKILL)  # the agent's SIGTERM would ask them to save, which they cannot
            self.failure = self._diagnose(failed)
            if isinstance(self.failure, UserError | KeyboardInterrupt) or self._stop.reason:
                self._remaining_restarts = 0  # it would only happen again
            elif self._remaining_restarts:
                print(f"{self.failure}\nrestarting from the last checkpoint", file=sys.stderr, flush=True)
        return super()._monitor_workers(worker_group)

    def send(self, number: int) -> None:
        for process in self.ranks.values():
            if process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)


def run_agent(
    main: Callable[..., Any],
    arguments: tuple[Any, ...],
    nproc: int,
    max_restarts: int,
    stop: StopRequest,
    scratch: Path,
    diagnose: Diagnose,
) -> list[Any]:
    for name in ("torch.distributed.elastic", "torch.multiprocessing"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # their reports bury the failing rank's own
    spec = WorkerSpec(
        "trainer",
        nproc,
        _OnlyNode(),
        entrypoint=main,
        args=arguments,
        max_restarts=max_restarts,
        monitor_interval=0.05,
    )
    agent = _Agent(spec, scratch, stop, diagnose)
    # Off the main thread, the agent leaves the signal handlers alone.
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(agent.run).result()
    if result.is_failed():
        raise agent.failure or diagnose({rank: failure.exitcode for rank, failure in result.failures.items()})
    return [value for _, value in sorted(result.return_values.items())]
