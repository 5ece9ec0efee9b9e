"""Keep Megatron-Core from picking up Transformer Engine and Apex, neither of which Hydratron uses.

Wherever Megatron can import them it takes their optimizers, which work only on CUDA, and it fails with them
where they are half installed or find no driver. Hidden, they leave every machine with the tested code.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def hide_libraries() -> None:
    for name in ("transformer_engine", "apex", "amp_C"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # importing it now raises ImportError


@contextmanager
def hidden_variables() -> Iterator[None]:
    """`GPTModel`'s constructor refuses settings such as NVTE_FUSED_ATTN=0, even without their library."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("NVTE_")}
    try:
        yield
    finally:
        os.environ.update(hidden)
