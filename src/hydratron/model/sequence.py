"""Between a rank's share of the positions and whole rows. Tensors are [positions, rows, ...]."""

from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch import Tensor


def own_positions(seq_len: int, sequence_parallel: bool = False) -> slice:
    """This context-parallel rank's, and with `sequence_parallel` this tensor-parallel rank's among those."""
    rank, ranks = mpu.get_context_parallel_rank(), mpu.get_context_parallel_world_size()
    if sequence_parallel:
        tp = mpu.get_tensor_model_parallel_world_size()
        rank, ranks = rank * tp + mpu.get_tensor_model_parallel_rank(), ranks * tp
    return slice(rank * seq_len // ranks, (rank + 1) * seq_len // ranks)


def whole_rows(x: Tensor, sequence_parallel: bool = False) -> Tensor:
    """The opposite. Going backward, the ranks' gradients are summed."""
    if sequence_parallel:
        x = gather_from_sequence_parallel_region(x)
    if mpu.get_context_parallel_world_size() > 1:
        x = gather_from_sequence_parallel_region(x, group=mpu.get_context_parallel_group())
    return x
