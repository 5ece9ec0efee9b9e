"""The step loop."""

import logging
import time
import traceback
from dataclasses import asdict, dataclass
from typing import Any

from hydratron.checkpoint.save import Saver
from hydratron.config.data import redact
from hydratron.config.schema import Config
from hydratron.data import Batch, Stream
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.metrics.timers import Timers
from hydratron.optim.schedule import learning_rate
from hydratron.run.folder import RunFolder
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.stopping import TIME_LIMIT, StopRequest, reason_name
from hydratron.system import sync
from hydratron.train import divergence
from hydratron.train.monitor import WAIT, Monitor, Progress
from hydratron.train.step import TrainStep

log = logging.getLogger(__name__)


@dataclass
class Trainer:
    job: TrainingJob
    ranks: Ranks
    timers: Timers
    stream: Stream
    validation: list[Batch]
    learner: TrainStep
    saver: Saver
    monitor: Monitor
    progress: Progress
    stop: StopRequest
    fixed_state: dict[str, Any]  # the part of a checkpoint's state that no step changes

    def __post_init__(self) -> None:
        self._saved_step = self._closed_step = self.progress.step
        self._proven_step = -1  # the last whose weights are known to have given a finite loss
        self._guard = self.learner.optimizer.guard.state_dict()  # as of `_closed_step`

    def fit(self) -> Outcome:
        cfg, progress, timers = self.job.cfg, self.progress, self.timers
        steps, last, reason = cfg.trainer.steps, cfg.trainer.last_step, 0
        if cfg.checkpoint.background and count_saves(cfg, progress.step) > 1:
            self.saver.reserve()
        if steps == 0:
            self._close_step(self._evaluate(), digest=0, logs=True, ends=True)
        while progress.step < last and not reason:
            step = progress.step + 1
            lr = learning_rate(cfg.optim, step, steps)
            batch = self._next_batch()
            with timers.phase("data"):
                micro_batches = self.learner.prepare(batch)
            with timers.gaps(WAIT):
                values: dict[str, Any] = self.learner.train_step(micro_batches, lr)
            values |= {"train/lr": lr, "data/epoch": self.stream.epoch}
            progress.step = step
            progress.tokens += cfg.trainer.global_batch * self.stream.seq_len
            self.monitor.advance()
            self.saver.check()

            evaluates = step == steps or _due(step, cfg.trainer.eval_every)
            if evaluates:
                values |= self._evaluate()
            reason = self._agree_on_stopping()
            self._close_step(
                values,
                digest=batch.digest if self.learner.counts_rows else 0,
                logs=evaluates or _due(step, cfg.trainer.log_every),
                ends=step == last or bool(reason),
            )
        return self._finish(reason)

    def _next_batch(self) -> Batch:
        """If any rank cannot read it, all save the steps so far before they stop."""
        batch, problem = None, None
        try:
            with self.timers.phase("data"):
                batch = next(self.stream)
        except Exception as error:
            problem = str(error) if isinstance(error, UserError) else redact(traceback.format_exc().rstrip())
        with self.timers.phase("grad_sync"):  # where waiting for a slower rank shows
            failed = self.ranks.largest(batch is None)
        if batch and not failed:
            return batch
        if batch:
            self.stream.put_back()
        if (step := self.progress.step) > self._saved_step:
            self._close_step({}, digest=0, logs=False, ends=True)
        self.saver.wait()
        saved = f"\nStep {step} is saved. Once that is put right, repeat the command{self._same_folder()}."
        raise UserError(next(filter(None, self.ranks.gather(problem))) + saved * (step > 0))

    def _evaluate(self) -> dict[str, float]:
        with self.timers.phase("eval"):
            values = self.learner.evaluate(self.validation)
        self.progress.val_loss = values.get("val/loss")
        return values

    def _agree_on_stopping(self) -> int:
        limit = self.job.cfg.trainer.time_limit
        late = limit and self.job.spent + time.time() - self.job.started > limit
        return self.ranks.largest(self.stop.reason or (TIME_LIMIT if late else 0))

    def _close_step(self, values: dict[str, Any], digest: int, logs: bool, ends: bool) -> None:
        """The row is on disk before the checkpoint is, so a resumed run never lacks one."""
        cfg, step = self.job.cfg, self.progress.step
        saves = ends or _due(step, cfg.checkpoint.every)
        background = cfg.checkpoint.background and not ends
        if not logs and not saves:
            return
        guard = self._read_guard()
        diverged = guard["longest_nonfinite_run"] >= cfg.trainer.max_nonfinite
        if self._saved_step > self._proven_step and not diverged:
            # An update can ruin the weights, and only the next step's loss shows it.
            self._proven_step = step - 1 - int(guard["nonfinite_run"])
            self.saver.prune(self._proven_step)
        if saves and not diverged:
            with self.timers.phase("checkpoint"):
                self.saver.begin(step, background)
        if logs:
            values = {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}
            self.monitor.log(values | {"train/skipped": int(guard["skipped"])}, digest)
        if diverged:
            self.saver.wait()
            raise divergence.streak_error(self.job.run_dir, step, guard)
        if saves:
            with self.timers.phase("checkpoint"):
                self._commit_checkpoint(guard)
                if ends and divergence.is_healthy(guard, values.get("val/loss")):
                    self.saver.prune(step)
                if not background:
                    self.saver.wait()

    def _read_guard(self) -> dict[str, float]:
        guard, step = self.learner.optimizer.guard.state_dict(), self.progress.step
        if (skipped := int(guard["skipped"] - self._guard["skipped"])) and self.ranks.rank == 0:
            divergence.report_skips(
                skipped, self._closed_step + 1, step, bool(self.job.cfg.trainer.skip_spikes)
            )
        self._guard, self._closed_step = guard, step
        return guard

    def _commit_checkpoint(self, guard: dict[str, float]) -> None:
        if self.ranks.rank == 0 and (metrics := RunFolder(self.job.run_dir).metrics).exists():
            sync(metrics)
        moving = {"progress": asdict(self.progress), "guard": guard, "data": self.stream.state_dict()}
        self.saver.commit({"step": self.progress.step, **self.fixed_state, **moving})
        self._saved_step = self.progress.step

    def _same_folder(self) -> str:
        return "" if self.job.group else f" with run_dir={self.job.run_dir}"

    def _finish(self, reason: int) -> Outcome:
        self.monitor.summarise()
        step, run_dir = self.progress.step, self.job.run_dir
        finished = step == self.job.cfg.trainer.steps
        if (skipped := self._guard["skipped"]) and self.ranks.rank == 0:
            log.warning("%d of the %d updates were skipped", skipped, step)
        if finished:
            divergence.check_result(run_dir, step, self.progress.val_loss, self._guard)
            log.info("finished at step %d: %s", step, run_dir)
        else:
            cause = reason_name(reason) if reason else "trainer.stop_at"
            advice = "" if self.job.group else f" To continue, repeat the command{self._same_folder()}"
            log.info("%s: saved step %d and stopped.%s", cause, step, advice)
        return Outcome(step, self.progress.val_loss, finished, interrupted=bool(reason) and not finished)


def count_saves(cfg: Config, step: int) -> int:
    """Of a start that goes on from `step`, and is not interrupted."""
    every, last = cfg.checkpoint.every, cfg.trainer.last_step
    return 1 + (max(0, (last - 1) // every - step // every) if every else 0)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
