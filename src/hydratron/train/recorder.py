"""What follows a step: its row of metrics, its checkpoint, and the check for divergence."""

from dataclasses import asdict

from hydratron.checkpoint.save import Saver
from hydratron.data import Stream
from hydratron.run.folder import RunFolder
from hydratron.system import sync
from hydratron.train import divergence
from hydratron.train.monitor import Monitor, StepMetrics
from hydratron.train.start import Start
from hydratron.train.step import TrainStep


def is_due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


class Recorder:
    """The row is on disk before the checkpoint is, so a resumed run never lacks one. All ranks call it."""

    def __init__(
        self, start: Start, stream: Stream, train_step: TrainStep, saver: Saver, monitor: Monitor, rank: int
    ) -> None:
        self._start, self._cfg, self._progress = start, start.job.cfg, start.progress
        self._stream, self._saver, self._monitor, self._rank = stream, saver, monitor, rank
        self._timers, self._live_guard = train_step.timers, train_step.optimizer.guard
        self._saved_step = self._closed_step = start.progress.step
        self._proven_step = -1  # the last whose weights are known to have given a finite loss
        self.guard = self._live_guard.state_dict()  # as of `_closed_step`

    def close_step(self, metrics: StepMetrics | None, ends: bool) -> None:
        """Without `metrics` no row is logged."""
        cfg, step, saver = self._cfg, self._progress.step, self._saver
        saves = ends or is_due(step, cfg.checkpoint.every)
        background = cfg.checkpoint.background and not ends
        if not metrics and not saves:
            return
        guard, val_loss = self._read_guard(), metrics.values.get("val/loss") if metrics else None
        diverged = guard["longest_nonfinite_run"] >= cfg.trainer.max_nonfinite
        if self._saved_step > self._proven_step and not diverged:
            # An update can ruin the weights, and only the next step's loss shows it.
            self._proven_step = step - 1 - int(guard["nonfinite_run"])
            saver.prune(self._proven_step)
        if saves and not diverged:
            with self._timers.phase("checkpoint"):
                saver.begin(step, background)
        if metrics:
            self._monitor.log(
                metrics._replace(values=metrics.values | {"train/skipped": int(guard["skipped"])})
            )
        if diverged:
            saver.wait()
            raise divergence.streak_error(self._start.job.run_dir, step, guard)
        if saves:
            with self._timers.phase("checkpoint"):
                self._commit_checkpoint()
                if ends and divergence.is_healthy(guard, val_loss):
                    saver.prune(step)
                if not background:
                    saver.wait()

    def save_now(self) -> None:
        if self._progress.step > self._saved_step:
            self.close_step(None, ends=True)
        self._saver.wait()

    def _read_guard(self) -> dict[str, float]:
        guard, step = self._live_guard.state_dict(), self._progress.step
        if (skipped := int(guard["skipped"] - self.guard["skipped"])) and self._rank == 0:
            divergence.report_skips(skipped, self._closed_step + 1, step, bool(self._cfg.trainer.skip_spikes))
        self.guard, self._closed_step = guard, step
        return guard

    def _commit_checkpoint(self) -> None:
        if self._rank == 0 and (metrics := RunFolder(self._start.job.run_dir).metrics).exists():
            sync(metrics)
        self._saver.commit(
            {
                "step": self._progress.step,
                "run_id": self._start.record["id"],
                "config": self._cfg.stored(),
                "precision": self._start.precision,
                "backend": self._start.inputs.model.backend,
                "progress": asdict(self._progress),
                "guard": self.guard,
                "data": self._stream.state_dict(),
            }
        )
        self._saved_step = self._progress.step
