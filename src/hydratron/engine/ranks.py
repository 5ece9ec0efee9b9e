"""This process's place in the job: its device, its process groups, and talk between hosts."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import random

from hydratron.config.layout import Layout
from hydratron.engine.devices import gpu_count
from hydratron.engine.rendezvous import rendezvous
from hydratron.errors import UserError


@dataclass(frozen=True)
class Ranks:
    """This process among the job's. Every rank must make the same calls, in the same order."""

    rank: int
    world: int
    device: torch.device
    timeout: timedelta
    hosts: Any  # a gloo group of all ranks: using it never waits for a GPU

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.world == 1:
            return [value]
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=self.hosts)
        return values

    def add_up(self, shares: dict[str, float]) -> dict[str, float]:
        """Sums by name. A rank may lack some of the names."""
        totals: dict[str, float] = {}
        for each in self.gather(shares):
            totals |= {name: totals.get(name, 0.0) + share for name, share in each.items()}
        return totals

    def largest(self, *numbers: int) -> list[int]:
        """The maximum of each over all ranks."""
        values = torch.tensor(numbers, dtype=torch.int64)
        if self.world > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self.hosts)
        return values.tolist()

    def together[T](self, action: Callable[[], T]) -> list[T]:
        """Run `action` everywhere and return all results. One rank's `UserError` is raised on all."""
        outcome: T | UserError
        try:
            outcome = action()
        except UserError as error:
            outcome = UserError(str(error))
        results = []
        for result in self.gather(outcome):
            if isinstance(result, UserError):
                raise result
            results.append(result)
        return results

    def patiently[T](self, action: Callable[[], T]) -> list[T]:
        """As `together`, for an action that may take longer than a collective would wait."""
        outcome = Future[T]()

        def run() -> None:
            try:
                outcome.set_result(action())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not all(self.gather(bool(wait([outcome], timeout=1).done))):
            pass
        return self.together(outcome.result)

    def from_first[T](self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give everyone its result."""
        return self.together(lambda: action() if self.rank == 0 else None)[0]  # type: ignore[return-value]


@contextmanager
def joined(timeout: float, store: dist.Store | None = None) -> Iterator[Ranks]:
    """Join the ranks that the environment describes, through `store` or else at MASTER_ADDR."""
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = _claim_device(int(os.environ.get("LOCAL_RANK", 0)))
    _share_cores(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == world and sys.platform == "linux":
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")  # one machine needs no port open to the network
    # Longer than the watchdog's limit, whose report says more than a collective's.
    patience = timedelta(seconds=timeout + 60)
    backend = "nccl" if device.type == "cuda" else "gloo"
    store = store or (dist.HashStore() if world == 1 else rendezvous(rank, world, patience))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=patience)
    try:
        yield Ranks(rank, world, device, patience, dist.new_group(backend="gloo", timeout=patience))
    except BaseException:
        if world == 1:  # with peers, tearing down could wait for ever; the process is about to end anyway
            _leave()
        raise
    _leave()


def split_into_groups(layout: Layout, ranks: Ranks) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=int(ranks.timeout.total_seconds() // 60) + 1,
    )
    # Megatron switches random generators around dropout. There is none, so this tracker does nothing.
    random.initialize_rng_tracker(inference_rng_tracker=True)


def _leave() -> None:
    parallel_state.destroy_model_parallel()
    dist.destroy_process_group()


def _claim_device(local_rank: int) -> torch.device:
    if not (count := gpu_count()):
        return torch.device("cpu")
    if local_rank >= count:
        raise UserError(
            f"this machine has more ranks than the {count} GPU(s) that they see. Lower distributed.nproc, "
            "or let each rank see all of the machine's GPUs: under Slurm, ask for them with --gpus-per-node."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def _share_cores(local_ranks: int) -> None:
    if local_ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks))
