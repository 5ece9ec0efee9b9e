"""The step loop."""

import logging
import time
import traceback
from contextlib import suppress

from hydratron.checkpoint.save import Saver
from hydratron.config.redaction import redact
from hydratron.data import Batch, Stream
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.evaluation.validation import validate
from hydratron.run.job import Outcome
from hydratron.run.stopping import TIME_LIMIT, StopRequest, reason_name
from hydratron.train import divergence
from hydratron.train.building import seed_plugins
from hydratron.train.callbacks.runner import Callbacks
from hydratron.train.monitor import WAIT, Monitor, StepMetrics
from hydratron.train.overview import workload
from hydratron.train.recorder import Recorder, is_due
from hydratron.train.start import Start
from hydratron.train.step import TrainStep
from hydratron.train.watchdog import watchdog

log = logging.getLogger(__name__)


class Trainer:
    """Runs the steps. Its public attributes and methods are what a callback works with."""

    def __init__(
        self,
        start: Start,
        ranks: Ranks,
        stream: Stream,
        validation: list[Batch],
        train_step: TrainStep,
        callbacks: Callbacks,
        saver: Saver,
        stop: StopRequest,
    ) -> None:
        self.cfg, self.run_dir, self.tokenizer = start.job.cfg, start.job.run_dir, start.corpus.tokenizer
        self.rank, self.world_size, self.device = ranks.rank, ranks.world, ranks.device
        self.weights, self.timers = train_step.model.weights, train_step.timers
        self._start, self._progress, self._ranks, self._stop = start, start.progress, ranks, stop
        self._stream, self._validation, self._train_step = stream, validation, train_step
        self._callbacks, self._saver, self._asked_to_end = callbacks, saver, False
        self._monitor = Monitor(
            start.job, start.record["id"], ranks, self.timers, workload(start, ranks.device), start.progress
        )
        self._recorder = Recorder(start, stream, train_step, saver, self._monitor, ranks.rank)

    @property
    def step(self) -> int:
        """The steps that the run has done."""
        return self._progress.step

    @property
    def is_evaluated(self) -> bool:
        """Whether this step has the validation metrics."""
        return self.step == self.cfg.trainer.steps or is_due(self.step, self.cfg.trainer.eval_every)

    @property
    def is_logged(self) -> bool:
        """Whether this step gets a row of metrics even if no callback adds to it."""
        return self.is_evaluated or is_due(self.step, self.cfg.trainer.log_every)

    @property
    def finished(self) -> bool:
        return self.step == self.cfg.trainer.steps or self._progress.ended_early

    def evaluate(self) -> dict[str, float]:
        """The validation metrics of the weights as they are now. Every rank must call it."""
        with self.timers.phase("eval"):
            return validate(self._train_step.model, self._train_step.loss, self._validation, self._ranks)

    def gather[T](self, value: T) -> list[T]:
        """Each rank's value. Every rank must call it."""
        return self._ranks.gather(value)

    def end(self) -> None:
        """Evaluate and save this step, and count the run as finished. Any one rank may call it."""
        self._asked_to_end = True

    def fit(self) -> Outcome:
        self._stop.waits_for_step, failed = True, True
        try:
            with watchdog(self.timers, self.cfg.distributed.timeout, self.rank):
                outcome = self._finish(self._loop())
            failed = False
            return outcome
        except UserError:
            with suppress(Exception):
                self._saver.wait()  # a checkpoint on its way is still good
            raise
        finally:
            self._monitor.close(failed)

    def _loop(self) -> int:
        """Returns the reason for which it was interrupted, or 0."""
        trainer, progress, model = self.cfg.trainer, self._progress, self._train_step.model
        progress.ended_early, reason = False, 0
        self._callbacks.call("on_start", self)
        if trainer.steps == 0:
            self._recorder.close_step(StepMetrics(self.evaluate()), ends=True)
        while progress.step < trainer.last_step and not (reason or progress.ended_early):
            seed_plugins(self.cfg, progress.step + 1)
            batch = self._next_batch()
            with self.timers.phase("data"):
                micro_batches = model.split(batch)
            with self.timers.gaps(WAIT):
                metrics, shares = self._train_step.run(micro_batches, progress.step + 1, trainer.steps)
            metrics["data/epoch"] = self._stream.epoch
            progress.step += 1
            progress.tokens += trainer.global_batch * self._stream.seq_len
            self._monitor.advance()
            self._saver.check()

            version = self.weights.version
            added = self._callbacks.after_step(self, metrics)
            reason, has_added, asked_to_end = self._ranks.largest(
                self._reason(), bool(added), self._asked_to_end
            )
            progress.ended_early = bool(asked_to_end)
            # The validation loss is that of the weights that are saved, also if a callback changed them.
            is_current = self.is_evaluated and self.weights.version == version
            if (self.is_evaluated or progress.ended_early) and not is_current:
                added |= self.evaluate()
            row = StepMetrics(metrics | added, shares, digest=batch.digest if model.counts_rows else 0)
            logs = self.is_logged or has_added or progress.ended_early
            ends = progress.step == trainer.last_step or bool(reason) or progress.ended_early
            self._recorder.close_step(row if logs else None, ends)
        return reason

    def _next_batch(self) -> Batch:
        """If any rank cannot read it, all save the steps so far before they stop."""
        batch, problem = None, None
        try:
            with self.timers.phase("data"):
                batch = next(self._stream)
        except Exception as error:
            problem = str(error) if isinstance(error, UserError) else redact(traceback.format_exc().rstrip())
        with self.timers.phase("grad_sync"):  # where waiting for a slower rank shows
            (failed,) = self._ranks.largest(batch is None)
        if batch and not failed:
            return batch
        if batch:
            self._stream.put_back()
        self._recorder.save_now()
        saved = (
            f"\nStep {self.step} is saved. Once that is put right, repeat the command{self._same_folder()}."
        )
        raise UserError(next(filter(None, self.gather(problem))) + saved * (self.step > 0))

    def _reason(self) -> int:
        job, limit = self._start.job, self.cfg.trainer.time_limit
        late = limit and job.spent + time.time() - job.started > limit
        return self._stop.reason or (TIME_LIMIT if late else 0)

    def _same_folder(self) -> str:
        return "" if self._start.job.group else f" with run_dir={self.run_dir}"

    def _finish(self, reason: int) -> Outcome:
        self._callbacks.call("on_end", self)
        self._monitor.summarise()
        step, val_loss, guard = self.step, self._progress.val_loss, self._recorder.guard
        if (skipped := guard["skipped"]) and self.rank == 0:
            log.warning("%d of the %d updates were skipped", skipped, step)
        if self.finished:
            divergence.check_result(self.run_dir, step, val_loss, guard)
            log.info("finished at step %d: %s", step, self.run_dir)
        else:
            cause = reason_name(reason) if reason else "trainer.stop_at"
            advice = "" if self._start.job.group else f" To continue, repeat the command{self._same_folder()}"
            log.info("%s: saved step %d and stopped.%s", cause, step, advice)
        interrupted = bool(reason) and not self.finished
        return Outcome(self.run_dir, step, val_loss, self.finished, interrupted, self._start.amendments)
