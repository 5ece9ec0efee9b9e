"""Turn the ranks' timings into the `time/`, `time_min/`, `time_max/` and `slowest_rank/` keys."""

from collections.abc import Sequence

from hydratron.metrics.timers import CALLBACKS, PHASES, Interval


def time_keys(intervals: Sequence[Interval], steps: int, with_phases: bool = True) -> dict[str, float]:
    """Seconds per step, over ranks. A rank that never ran a phase spent zero seconds in it."""
    per_rank = [_by_key(interval) if with_phases else {"step": interval.seconds} for interval in intervals]
    keys: dict[str, float] = {}
    for name in dict.fromkeys(name for seconds in per_rank for name in seconds):
        values = [seconds.get(name, 0.0) / steps for seconds in per_rank]
        keys[f"time/{name}"] = sum(values) / len(values)
        keys[f"time_min/{name}"] = min(values)
        keys[f"time_max/{name}"] = max(values)
        keys[f"slowest_rank/{name}"] = values.index(max(values))
    return keys


def _by_key(interval: Interval) -> dict[str, float]:
    """The main phases and `other` add up to `step`; anything else is a part of one of them."""
    main = {phase: interval.phases.get(phase, 0.0) for phase in PHASES}
    parts = {
        path if path.split("/")[0] in PHASES else f"other/{path}": seconds
        for path, seconds in interval.phases.items()
        if path not in PHASES
    }
    if each := [seconds for path, seconds in interval.phases.items() if _is_callback(path)]:
        parts[f"other/{CALLBACKS}"] = sum(each)
    return {"step": interval.seconds, **main, "other": interval.seconds - sum(main.values()), **parts}


def _is_callback(path: str) -> bool:
    return path.rpartition("/")[0] == CALLBACKS
