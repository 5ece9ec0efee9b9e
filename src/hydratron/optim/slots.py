"""The part of each parameter that this rank updates: all of it, or with `zero` a range of its elements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor

from hydratron.model.shards import ParamShard


@dataclass
class Slot:
    shard: ParamShard
    start: int
    stop: int
    main: Tensor  # these elements in fp32: the parameter's own, or under bf16 its master copy
    grad: Tensor
    is_owner: bool  # of all ranks that hold these elements, this one counts them in the norm and saves them
    moments: dict[str, Tensor] = field(default_factory=dict)

    @property
    def weights(self) -> Tensor:
        return self.shard.param.detach().view(-1)[self.start : self.stop]

    @property
    def has_master(self) -> bool:
        return self.shard.param.dtype != torch.float32


def find_slots(shards: Sequence[ParamShard], wrappers: Sequence[Any]) -> list[Slot]:
    sharded = [wrapper for wrapper in wrappers if isinstance(wrapper, DistributedOptimizer)]
    slots = []
    for number, shard in enumerate(shards):
        param: Any = shard.param
        if sharded:
            owner = next(
                (each for each in sharded if param in getattr(each, "model_param_gbuf_map", ())), None
            )
            span = owner and owner._get_model_param_range_map(param)["param"]
            start, stop = (span.start, span.end) if span else (0, 0)
            is_owner = True
        else:
            start, stop = 0, param.numel()
            dense_replicas = mpu.get_data_parallel_group(with_context_parallel=True)
            replicas = mpu.get_expert_data_parallel_group() if shard.spec.is_expert else dense_replicas
            is_owner = number % replicas.size() == replicas.rank()  # the replicas take turns
        main = param.detach().view(-1)[start:stop].float()
        if param.dtype != torch.float32 and stop:
            main = param.main_param.detach().view(-1)
        grad = param.main_grad.view(-1)[start:stop]
        slots.append(Slot(shard, start, stop, main, grad, is_owner and not shard.is_copy))
    return slots
