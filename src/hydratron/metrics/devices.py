"""Published figures of the GPUs for which MFU can be given and a job can be planned."""

from typing import NamedTuple


class Gpu(NamedTuple):
    """One type of GPU."""

    bf16_tflops: float  # dense
    fp32_tflops: float  # without TF32, which Hydratron leaves off
    memory_gb: float
    link_gb_per_s: float  # to the other GPUs of a node, one way: NVLink where all have it, else PCIe


# The first name whose words are all in the device's name wins, so the more specific come first.
GPUS = {
    "B200": Gpu(2250, 75, 180, 900),
    "H200 NVL": Gpu(835, 60, 141, 64),
    "H200": Gpu(989, 67, 141, 450),
    "H100 PCIe": Gpu(756, 51, 80, 64),
    "H100 NVL": Gpu(835, 60, 94, 64),
    "H100": Gpu(989, 67, 80, 450),
    "A100 40GB": Gpu(312, 19.5, 40, 300),
    "A100": Gpu(312, 19.5, 80, 300),
    "L40S": Gpu(362, 91.6, 48, 32),
    "L4": Gpu(121, 30.3, 24, 32),
    "RTX 4090": Gpu(165, 82.6, 24, 32),
}


def find_gpu(device_name: str) -> Gpu | None:
    words = set(device_name.upper().replace("-", " ").split())
    if "MIG" in words:  # a slice of a GPU has a slice of its peak
        return None
    return next((gpu for name, gpu in GPUS.items() if set(name.upper().split()) <= words), None)
