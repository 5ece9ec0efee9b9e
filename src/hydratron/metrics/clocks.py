"""Clocks for the timers. Taking a mark never waits; only reading marks does."""

import time
from typing import Any, Protocol


class Clock(Protocol):
    """Takes marks now, and measures between them later."""

    def mark(self) -> Any: ...

    def wait(self, mark: Any) -> None:
        """Return once this mark, and so every earlier one, can be read."""

    def between(self, start: Any, end: Any) -> float:
        """Seconds."""


class HostClock:
    """The wall clock, for a CPU."""

    def mark(self) -> float:
        return time.perf_counter()

    def wait(self, mark: float) -> None:
        pass

    def between(self, start: float, end: float) -> float:
        return end - start


class CudaClock:
    """Time as the GPU's stream sees it: host work counts for as long as it leaves the GPU idle."""

    def mark(self) -> Any:
        import torch

        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def wait(self, mark: Any) -> None:
        mark.synchronize()

    def between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000
