"""Where ranks that torchrun or Slurm started find each other.

torchrun keeps its store through a restart, with the dead ranks' addresses in it, and its count of restarts
differs from machine to machine. So rank 0 opens a new part of the store for each attempt.
"""

import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from hydratron.errors import UserError


def rendezvous(rank: int, world: int, timeout: timedelta) -> dist.Store:
    store, *_ = next(dist.rendezvous("env://", rank, world, timeout=timeout))
    if rank == 0:
        store.set("hydratron/attempt", secrets.token_hex(8))
    deadline, known, is_over = time.monotonic() + timeout.total_seconds(), None, False
    while time.monotonic() < deadline:
        name = store.get("hydratron/attempt").decode()
        attempt = dist.PrefixStore(name, store)
        if name != known:
            known, is_over = name, attempt.check(["complete"])  # without this rank, so an earlier one
            attempt.add("arrived", 1)
        if rank == 0 and attempt.add("arrived", 0) >= world:
            attempt.set("complete", "")
        if not is_over and attempt.check(["complete"]):
            return attempt
        time.sleep(0.05)
    raise UserError(f"not all {world} ranks arrived within distributed.timeout; see the other machines' logs")
