"""FP8 and MXFP4 tensors in full precision, one at a time.

transformers can only dequantise a whole model, and not a matrix whose last block is short, as DeepSeek's are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hydratron.errors import UserError
from hydratron.model.pretrained.files import FileTensor

_SCALES = (".weight_scale_inv", ".qscale_weight", ".scale")  # in place of ".weight"
_ACTIVATION_SCALES = (".activation_scale", ".input_scale", ".qscale_act", "_activation_scale")
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_BYTES = ("U8", "I8")


def dequantized(stored: dict[str, FileTensor], block: Sequence[int] | None) -> dict[str, FileTensor]:
    """`block` is the shape of the values that share a scale in FP8."""
    tensors = {name: each for name, each in stored.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, values in stored.items():
        if name.endswith("_blocks") and (scale := name.removesuffix("blocks") + "scales") in tensors:
            tensors[name.removesuffix("_blocks")] = _mxfp4_experts(tensors.pop(name), tensors.pop(scale))
        elif values.dtype.startswith("F8_E4") or values.dtype in (*_BYTES, "F8_E5M2"):
            names = f"{name}_scale_inv", *(name.removesuffix(".weight") + ending for ending in _SCALES)
            if found := next((each for each in names if each in tensors), None):
                tensors[name] = _scaled(values, tensors.pop(found), block)
    return tensors


def check_full_precision(tensors: dict[str, FileTensor]) -> None:
    for name in (name for name, each in tensors.items() if each.dtype.startswith("F8")):
        raise UserError(f"{name} is stored in FP8 without a scale that we know; use the full-precision model")


def _scaled(values: FileTensor, scales: FileTensor, block: Sequence[int] | None) -> FileTensor:
    is_packed = values.dtype in _BYTES

    def read(*index: int) -> Tensor:
        matrix = _unpacked(values.read(*index)) if is_packed else values.read(*index).float()
        factors = _factors(scales.read(*index) if scales.shape[:1] == values.shape[:1] else scales.read())
        factors = factors.view(*factors.shape, *[1] * (matrix.dim() - factors.dim()))
        for axis in -2, -1:
            length, count = matrix.shape[axis], factors.shape[axis]
            size = block[axis] if block and -(-length // block[axis]) == count else length // count
            factors = factors.repeat_interleave(size, axis).narrow(axis, 0, length) if count > 1 else factors
        return matrix * factors

    return FileTensor((*values.shape[:-1], values.shape[-1] * (1 + is_packed)), "quantized", read)


def _mxfp4_experts(blocks: FileTensor, scales: FileTensor) -> FileTensor:
    """They are stored as [experts, outputs, blocks, bytes], and used as [experts, inputs, outputs]."""
    experts, outputs, count, size = blocks.shape

    def read(*index: int) -> Tensor:
        return (_unpacked(blocks.read(*index)) * _factors(scales.read(*index))[..., None]).flatten(-2).mT

    return FileTensor((experts, 2 * count * size, outputs), "quantized", read)


def _unpacked(pairs: Tensor) -> Tensor:
    """Each byte holds two 4-bit floats, the first in its low half."""
    signed = torch.cat([_FP4, -_FP4])
    table = torch.stack([signed.repeat(16), signed.repeat_interleave(16)], -1)
    return table[pairs.view(torch.uint8).int()].flatten(-2)


def _factors(scales: Tensor) -> Tensor:
    """A scale of one byte is an exponent."""
    return (scales.view(torch.uint8).float() - 127).exp2() if scales.element_size() == 1 else scales.float()
