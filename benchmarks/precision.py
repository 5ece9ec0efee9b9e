"""Which precisions a peer tries. Each is reported in its faster one, and Hydratron in its default."""

import functools
import time

import torch

from hydratron.engine.devices import choose_precision


@functools.cache
def peer_precisions():
    """Those worth a peer's try. Emulated bf16 would take hours, and a GPU's real bf16 always wins."""
    if torch.cuda.is_available():
        return [default_precision()]
    return ["fp32", "bf16"] if product_flops("bf16", 512) > product_flops("fp32", 512) else ["fp32"]


def product_flops(precision, size, products=(torch.mm,)):
    """The best rate at which this machine multiplies square matrices."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size *= 4 if device == "cuda" else 1
    matrix = torch.randn(size, size, device=device).to(
        torch.bfloat16 if precision == "bf16" else torch.float32
    )
    times = []
    for product in list(products) * 8:
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def default_precision():
    """What Hydratron takes here."""
    return choose_precision("auto", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
