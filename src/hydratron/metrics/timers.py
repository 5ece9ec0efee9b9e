"""Nestable phase timers that also serve as Megatron's `config.timers`.

    with timers.phase("data"): ...

    @timers.phase("eval")
    def evaluate(): ...

    @timers.gaps("wait")    # times what passes between calls
    def train_step(): ...

A phase inside another is recorded as "outer/inner", so the outermost phases never overlap.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from hydratron.config.schema import TimersConfig
from hydratron.metrics.clocks import Clock, CudaClock, HostClock

log = logging.getLogger(__name__)

PHASES = ("data", "forward", "backward", "grad_sync", "optimizer", "eval", "checkpoint")
CALLBACKS = "callbacks"  # a part of `other`, with a part for each of the user's


class Span(NamedTuple):
    """One bar of the trace."""

    path: str
    start: float  # seconds since the epoch
    seconds: float


@dataclass(frozen=True)
class Interval:
    """What one rank timed between two calls of `Timers.collect`."""

    seconds: float
    phases: dict[str, float]
    gaps: dict[str, float]
    spans: list[Span]  # only at the level "trace"


class Timers:
    """One rank's timers."""

    def __init__(self, level: str = "phases", clock: Clock | None = None, sections: bool = False) -> None:
        self._level, self._clock, self._sections = level, clock or HostClock(), sections
        self._depth = {"minimal": 0, "phases": 1}.get(level, 1000)
        self._open: list[tuple[str, Any]] = []
        self._closed: list[tuple[str, Any, Any]] = []
        self._open_gaps: dict[str, Any] = {}
        self._closed_gaps: list[tuple[str, Any, Any]] = []
        self._origin = self._clock.mark()
        self.last_change = time.monotonic()

    @classmethod
    def of(cls, cfg: TimersConfig, device_type: str, rank: int) -> Self:
        return cls(
            cfg.level, CudaClock() if device_type == "cuda" else HostClock(), cfg.sections and rank == 0
        )

    @property
    def current(self) -> str:
        """The phase that is running now, at any level. Another thread may ask."""
        return next((path for path, _ in self._open[-1:]), "other")

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        depth = len(self._open)
        self._start(name)
        try:
            yield
        finally:
            # An exception may have skipped the `stop` of a timer that Megatron started in here.
            while len(self._open) > depth:
                self._stop()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Time the user's own code as "phase/name", also at the level that leaves out other parts."""
        start = self._clock.mark() if self._depth else None
        try:
            yield
        finally:
            if start is not None:
                path = f"{self._open[0][0]}/{name}" if self._open else name
                self._closed.append((path, start, self._clock.mark()))

    @contextmanager
    def gaps(self, name: str) -> Iterator[None]:
        if name in self._open_gaps:
            self._closed_gaps.append((name, self._open_gaps.pop(name), self._clock.mark()))
        try:
            yield
        finally:
            self._open_gaps[name] = self._clock.mark()

    def collect(self) -> Interval:
        """Read and forget what was timed. On CUDA this waits for the device, so call it only to log."""
        now = self._clock.mark()
        self._clock.wait(now)
        epoch, between = time.time(), self._clock.between
        # What is still running is cut here, so that each interval holds its own share.
        phases = self._closed + [(path, start, now) for path, start in self._open if start is not None]
        gaps = self._closed_gaps + [(name, start, now) for name, start in self._open_gaps.items()]
        spans = [
            Span(path, epoch - between(start, now), between(start, end))
            for path, start, end in (phases if self._level == "trace" else ())
        ]
        interval = Interval(between(self._origin, now), self._totals(phases), self._totals(gaps), spans)
        self._open = [(path, None if start is None else now) for path, start in self._open]
        self._open_gaps = dict.fromkeys(self._open_gaps, now)
        self._closed, self._closed_gaps, self._origin = [], [], now
        return interval

    def __call__(self, name: str, log_level: int | None = None) -> "_MegatronTimer":
        return _MegatronTimer(self, _megatron_phases(name))

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # Megatron copies its configs

    def _start(self, name: str) -> None:
        path = f"{self._open[-1][0]}/{name}" if self._open else name
        recorded = len(self._open) < self._depth
        self._open.append((path, self._clock.mark() if recorded else None))
        self.last_change = time.monotonic()
        if self._sections and recorded:
            log.info("---- start %s", path)

    def _stop(self) -> None:
        path, start = self._open.pop()
        self.last_change = time.monotonic()
        if start is not None:
            self._closed.append((path, start, self._clock.mark()))
            if self._sections:
                log.info("---- end %s", path)

    def _totals(self, records: list[tuple[str, Any, Any]]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for name, start, end in records:
            totals[name] += self._clock.between(start, end)
        return dict(totals)


class _MegatronTimer(NamedTuple):
    """What Megatron's schedules start and stop. Their requests for a barrier are not followed."""

    timers: Timers
    names: tuple[str, ...]

    def start(self, barrier: bool = False) -> None:
        for name in self.names:
            self.timers._start(name)

    def stop(self, barrier: bool = False) -> None:
        for _ in self.names:
            self.timers._stop()


def _megatron_phases(name: str) -> tuple[str, ...]:
    """One of Megatron's timers as nested phases: ours, then its own name."""
    if name == "forward-backward":  # spans all of the others
        return ()
    if name in ("forward-compute", "backward-compute"):
        return name.removesuffix("-compute"), name
    if "grads" in name:
        return "grad_sync", name
    if "send" in name or "recv" in name:
        return "pipeline", name
    return (name,)
