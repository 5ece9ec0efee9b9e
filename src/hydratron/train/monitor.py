"""Collect a logged step's numbers from all ranks, and hand them to metrics.jsonl, wandb and the console."""

import time
from collections import ChainMap, Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hydratron.data import DIGEST_MODULUS
from hydratron.engine.ranks import Ranks
from hydratron.metrics import jsonl
from hydratron.metrics.console import ProgressBar, print_time_table
from hydratron.metrics.summary import time_keys
from hydratron.metrics.timers import CALLBACKS, PHASES, Timers
from hydratron.metrics.trace import append_trace
from hydratron.metrics.wandb_sink import WandbSink
from hydratron.run.folder import RunFolder
from hydratron.run.job import TrainingJob

WAIT = "wait"  # the gaps between training steps


class StepMetrics(NamedTuple):
    """One rank's part of a row. Numbers may still be on the device."""

    values: dict[str, Any]  # the first rank that has one gives it
    shares: Mapping[str, Any] = {}  # added up over the ranks
    digest: int = 0  # of the rank's rows


@dataclass(frozen=True)
class Workload:
    """What turns seconds into throughput."""

    tokens_per_step: int
    flops_per_token: float
    peak_tflops: float | None  # of one device


@dataclass
class Progress:
    """The counters that a checkpoint carries."""

    step: int = 0
    tokens: int = 0
    val_loss: float | None = None
    training_seconds: float = 0.0  # in steps whose results were kept
    elapsed_seconds: float = 0.0  # of all starts, with start-up and the steps that were lost
    ended_early: bool = False  # by a callback


class Monitor:
    """All ranks call it; rank 0 writes."""

    def __init__(
        self,
        job: TrainingJob,
        run_id: str,
        ranks: Ranks,
        timers: Timers,
        workload: Workload,
        progress: Progress,
    ) -> None:
        self._ranks, self._timers, self._workload, self._progress = ranks, timers, workload, progress
        self._folder, self._level = RunFolder(job.run_dir), job.cfg.timers.level
        self._origin = job.started - progress.elapsed_seconds
        self._logged_step = progress.step
        self._totals: dict[str, Any] = Counter({"start-up": time.time() - job.started})
        self._sinks: tuple[ProgressBar, WandbSink] | None = None
        if ranks.rank == 0:
            config = job.cfg.stored() | {"run_dir": str(job.run_dir)}
            wandb = WandbSink(job.cfg.wandb, job.run_dir, run_id, job.name, job.group, config)
            self._sinks = ProgressBar(progress.step, job.cfg.trainer.steps), wandb
        timers.collect()  # start-up is no part of the first step

    def advance(self) -> None:
        self._progress.elapsed_seconds = time.time() - self._origin
        if self._sinks:
            self._sinks[0].advance_to(self._progress.step)

    def log(self, metrics: StepMetrics) -> None:
        progress, work = self._progress, self._workload
        steps, self._logged_step = progress.step - self._logged_step, progress.step
        values, digest, gpu_bytes = self._merged(metrics)
        times, waited = self._collect(max(steps, 1))
        progress.val_loss = values.get("val/loss", progress.val_loss)
        row = {"step": 0, **values} | {"step": progress.step}
        if steps:
            tokens_per_s = work.tokens_per_step / times["time/step"]
            tflops = tokens_per_s * work.flops_per_token / self._ranks.world / 1e12
            row |= {"train/tokens": progress.tokens, "data/batch_hash": digest}
            row |= {"perf/tokens_per_s": tokens_per_s, "perf/tflops": tflops}
            row |= {"perf/mfu": tflops / work.peak_tflops} if work.peak_tflops else {}
            row |= {"perf/gpu_memory_gb": gpu_bytes / 1e9} if gpu_bytes else {}
            row["perf/wait_ratio"] = waited / (steps * times["time/step"])
            row["perf/goodput"] = progress.training_seconds / progress.elapsed_seconds
        row |= {"perf/elapsed": progress.elapsed_seconds, **times}
        if self._sinks:
            jsonl.append(self._folder.metrics, row)
            self._sinks[0].show(row)
            self._sinks[1].log(row)

    def summarise(self) -> None:
        self._collect(max(self._progress.step - self._logged_step, 1))
        if self._sinks:
            self._sinks[0].close()
            print_time_table(self._totals)

    def close(self, failed: bool) -> None:
        if self._sinks:
            self._sinks[0].close()
            self._sinks[1].close(failed)

    def _merged(self, metrics: StepMetrics) -> tuple[dict[str, Any], int, int]:
        """The row's values, the batch's hash, and the most GPU memory on any rank."""
        numbers = (
            {k: v.item() if hasattr(v, "item") else v for k, v in each.items()} for each in metrics[:2]
        )
        gpu_bytes = torch.cuda.max_memory_allocated() if self._ranks.device.type == "cuda" else 0
        values, shares, digests, peaks = zip(
            *self._ranks.gather((*numbers, metrics.digest, gpu_bytes)), strict=True
        )
        row = {key: sum(each.get(key, 0.0) for each in shares) for rank in shares for key in rank}
        return row | dict(ChainMap(*values)), sum(digests) % DIGEST_MODULUS, max(peaks)

    def _collect(self, steps: int) -> tuple[dict[str, float], float]:
        """Times per step, and the seconds spent waiting between steps."""
        intervals = self._ranks.gather(self._timers.collect())
        with_phases = self._level != "minimal"
        times = time_keys(intervals, steps, with_phases)
        waited = sum(interval.gaps.get(WAIT, 0.0) for interval in intervals) / len(intervals)
        self._progress.training_seconds += steps * times["time/step"] - waited
        self.advance()
        for phase in (*PHASES, "other") if with_phases else ("step",):
            self._totals[phase] += steps * times[f"time/{phase}"]
        if callbacks := steps * times.get(f"time/other/{CALLBACKS}", 0.0):
            self._totals.update({"other": -callbacks, CALLBACKS: callbacks})
        if self._level == "trace" and self._sinks:
            append_trace(self._folder.trace, [interval.spans for interval in intervals])
        return times, waited
