"""The charts that the wandb workspace and the HTML report both show."""

import re
from typing import Literal, NamedTuple

from hydratron.metrics.timers import PHASES

PHASE_KEYS = tuple(f"time/{phase}" for phase in (*PHASES, "other"))


class View(NamedTuple):
    """One chart."""

    title: str
    keys: tuple[str, ...]
    x: str = "step"
    # curve: one key, with a line per run. final: that key's last value in each run.
    # stack, spread: several keys of one run, piled up or side by side.
    kind: Literal["curve", "final", "stack", "spread"] = "curve"


SECTIONS = {
    "Loss": (
        View("Training loss by step", ("train/loss",)),
        View("Training loss by tokens", ("train/loss",), x="train/tokens"),
        View("Validation loss by step", ("val/loss",)),
        View("Gradient norm", ("train/grad_norm",)),
    ),
    "Speed": (
        View("Tokens per second", ("perf/tokens_per_s",)),
        View("TFLOP/s per device", ("perf/tflops",)),
        View("Model FLOPs utilisation (MFU)", ("perf/mfu",)),
        View("Goodput: share of the elapsed time spent training", ("perf/goodput",)),
    ),
    "Time": (
        View("Seconds per step, by phase", PHASE_KEYS, kind="stack"),
        View(
            "Rank imbalance: seconds of the slowest and the fastest rank",
            tuple(f"time_{end}/{phase}" for phase in ("forward", "backward") for end in ("max", "min")),
            kind="spread",
        ),
    ),
    "Sweep": (
        View("Final validation loss", ("val/loss",), kind="final"),
        View("Validation loss by elapsed seconds", ("val/loss",), x="perf/elapsed"),
    ),
}
VIEWS = tuple(view for views in SECTIONS.values() for view in views)
_BUILT_IN = re.compile(
    r"step|(time|time_min|time_max|slowest_rank)/.*|data/(batch_hash|epoch)|val/(loss|tokens)"
    r"|train/(loss|grad_norm|lr|tokens|skipped)"
    r"|perf/(tokens_per_s|tflops|mfu|wait_ratio|goodput|elapsed|gpu_memory_gb)"
)


def is_built_in(key: str) -> bool:
    """Any other metric gets a chart of its own in the report."""
    return bool(_BUILT_IN.fullmatch(key))
