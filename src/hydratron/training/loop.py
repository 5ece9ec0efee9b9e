"""The step loop."""

import logging
import time
from dataclasses import asdict, dataclass
from typing import Any

from megatron.core import parallel_state as mpu

from hydratron.checkpoint.save import Saver
from hydratron.data import Corpus, Stream
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.metrics.timers import Timers
from hydratron.optim.schedule import learning_rate
from hydratron.system import sync
from hydratron.training.job import Job, Outcome
from hydratron.training.learner import Learner
from hydratron.training.monitor import WAIT, Monitor, Progress
from hydratron.training.run_folder import RunFolder
from hydratron.training.stopping import TIME_LIMIT, StopRequest, reason_name

log = logging.getLogger(__name__)


@dataclass
class Loop:
    job: Job
    ranks: Ranks
    timers: Timers
    corpus: Corpus
    stream: Stream
    learner: Learner
    saver: Saver
    monitor: Monitor
    progress: Progress
    stop: StopRequest
    fixed_state: dict[str, Any]  # the part of a checkpoint's state that no step changes

    def fit(self) -> Outcome:
        cfg, progress, timers = self.job.cfg, self.progress, self.timers
        steps, last, reason = cfg.trainer.steps, cfg.trainer.last_step, 0
        every = cfg.checkpoint.every
        if cfg.checkpoint.background and every and (last - 1) // every > progress.step // every:
            self.saver.reserve()
        if steps == 0:
            self._close_step(self._evaluate(), digest=0, logs=True, ends=True)
        while progress.step < last and not reason:
            step = progress.step + 1
            lr = learning_rate(cfg.optim, step, steps)
            with timers.phase("data"):
                batch = next(self.stream)
                micro_batches = self.learner.prepare(batch)
            with timers.gaps(WAIT):
                values: dict[str, Any] = self.learner.train_step(micro_batches, lr)
            values |= {"train/lr": lr, "data/epoch": self.stream.epoch}
            progress.step = step
            progress.tokens += cfg.trainer.global_batch * self.corpus.seq_len
            self.monitor.advance()
            self.saver.check()

            evaluates = step == steps or _due(step, cfg.trainer.eval_every)
            if evaluates:
                values |= self._evaluate()
            reason = self._agree_on_stopping()
            self._close_step(
                values,
                digest=batch.digest if self.learner.speaks_for_rows else 0,
                logs=evaluates or _due(step, cfg.trainer.log_every),
                ends=step == last or bool(reason),
            )
        return self._finish(reason)

    def _evaluate(self) -> dict[str, float]:
        trainer = self.job.cfg.trainer
        place = mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()
        with self.timers.phase("eval"):
            loss = self.learner.evaluate(
                self.corpus.validation(trainer.global_batch, *place, trainer.eval_batches)
            )
        self.progress.val_loss = loss
        return {} if loss is None else {"val/loss": loss}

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
        guard = self.learner.optimizer.guard.state_dict()
        diverged = guard["longest_nonfinite_run"] >= cfg.trainer.max_nonfinite
        if saves and not diverged:
            with self.timers.phase("checkpoint"):
                self.saver.begin(step, background)
        if logs:
            values = {key: value.item() if hasattr(value, "item") else value for key, value in values.items()}
            self.monitor.log(values | {"train/skipped": int(guard["skipped"])}, digest)
        if diverged:
            raise UserError(
                f"the loss or gradient was not finite {guard['longest_nonfinite_run']:.0f} times in a row "
                f"by step {step}. Those updates were skipped, and earlier checkpoints are kept. "
                "Lower optim.lr, or look at the data with `hydratron batch`."
            )
        if saves:
            with self.timers.phase("checkpoint"):
                self._commit_checkpoint(guard)
                if not background:
                    self.saver.wait()

    def _commit_checkpoint(self, guard: dict[str, float]) -> None:
        if self.ranks.rank == 0 and (metrics := RunFolder(self.job.run_dir).metrics).exists():
            sync(metrics)
        moving = {"progress": asdict(self.progress), "guard": guard, "data": self.stream.state_dict()}
        self.saver.commit({"step": self.progress.step, **self.fixed_state, **moving})

    def _finish(self, reason: int) -> Outcome:
        self.monitor.summarise()
        step, run_dir = self.progress.step, self.job.run_dir
        finished = step == self.job.cfg.trainer.steps
        if finished:
            log.info("finished at step %d: %s", step, run_dir)
        else:
            cause = reason_name(reason) if reason else "trainer.stop_at"
            advice = "" if self.job.group else f" To continue, repeat the command with run_dir={run_dir}"
            log.info("%s: saved step %d and stopped.%s", cause, step, advice)
        return Outcome(step, self.progress.val_loss, finished, interrupted=bool(reason) and not finished)


def _due(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0
