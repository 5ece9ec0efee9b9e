"""Context parallelism: ranks trade positions for heads. Tensors are [positions, rows, heads, size]."""

from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor


def heads_for_positions(x: Tensor) -> Tensor:
    """From all heads of some positions to some heads of all positions."""
    if (cp := mpu.get_context_parallel_world_size()) == 1:
        return x
    by_receiver = x.unflatten(2, (cp, -1)).movedim(2, 0).contiguous()
    return all_to_all(mpu.get_context_parallel_group(), by_receiver).flatten(0, 1)


def positions_for_heads(x: Tensor) -> Tensor:
    if (cp := mpu.get_context_parallel_world_size()) == 1:
        return x
    by_sender = all_to_all(mpu.get_context_parallel_group(), x.unflatten(0, (cp, -1)).contiguous())
    return by_sender.movedim(0, 2).flatten(2, 3)


def of_own_heads(param: Tensor) -> Tensor:
    """The rows of a parameter that belong to the heads that this rank is given."""
    return param.chunk(mpu.get_context_parallel_world_size())[mpu.get_context_parallel_rank()]
