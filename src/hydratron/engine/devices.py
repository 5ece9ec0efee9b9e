"""What this machine offers: its GPUs, and the precision in which it multiplies fastest."""

import warnings

import torch

from hydratron.errors import UserError


def gpu_count() -> int:
    """GPUs that are there but cannot be used are an error, as training on the CPU would waste the node."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives the reason only as a warning
        warnings.simplefilter("always")
        usable, count = torch.cuda.is_available(), torch.cuda.device_count()
    if count and not usable:
        reason = str(caught[0].message) if caught else "usually the driver is too old"
        raise UserError(
            f"this machine has {count} GPU(s), but torch {torch.__version__} cannot start CUDA: {reason}\n"
            "Update the NVIDIA driver, or install a torch that was built for the CUDA version that "
            "`nvidia-smi` shows. To train on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
        )
    return count


def choose_precision(asked: str, device: torch.device) -> str:
    """`auto` is bf16 where the hardware multiplies it. Emulated, it is many times slower than fp32."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    features = torch.cpu.get_capabilities()
    native = features.get("amx_bf16") or features.get("avx512_bf16")
    return "bf16" if native and torch.backends.mkldnn.is_available() else "fp32"
