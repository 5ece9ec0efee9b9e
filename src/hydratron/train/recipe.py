"""What each rank does, in order. Start reading here.

Everything that can refuse the job comes before `claim_folder`, the first lasting write to the run's folder.
"""

from contextlib import ExitStack
from typing import Any

from hydratron.checkpoint.state import TrainState
from hydratron.engine.env import init_env
from hydratron.engine.hooks import register_hooks
from hydratron.metrics.timers import Timers
from hydratron.model.parallel import ParallelModel
from hydratron.objectives.loss import Loss
from hydratron.optim.optimizer import Optimizer
from hydratron.run.job import Outcome, TrainingJob
from hydratron.run.stopping import StopRequest
from hydratron.train.building import build_saver, open_data, seed_plugins, split_ranks, stateful_plugins
from hydratron.train.callbacks.runner import Callbacks
from hydratron.train.first_weights import set_weights
from hydratron.train.overview import log_overview
from hydratron.train.rank import enter_run
from hydratron.train.start import already_done, claim_folder, find_start
from hydratron.train.step import TrainStep
from hydratron.train.trainer import Trainer


def train(job: TrainingJob, stop: StopRequest, store: Any = None) -> Outcome:
    """`store` is where the ranks meet, if Hydratron started them."""
    init_env()
    with ExitStack() as stack:
        job, ranks, log_file = enter_run(job, store, stack)
        start = find_start(job, ranks, stack)
        if outcome := already_done(start):
            return outcome

        # Build.
        cfg, layout = split_ranks(start, ranks)
        stream, validation = open_data(start, layout)
        timers = Timers.of(cfg.timers, ranks.device.type, ranks.rank)
        seed_plugins(cfg, step=0)
        model = ParallelModel(cfg, start.inputs.model, layout, stream.seq_len, ranks, timers)
        loss = Loss(cfg.objective, model, timers)
        optimizer = Optimizer(cfg.optim, model, cfg.trainer.skip_spikes)
        callbacks = Callbacks(cfg, timers)
        register_hooks(model.chunks, optimizer.megatron, timers)
        log_overview(start, cfg, layout, ranks)

        # Fill in the weights, or all state if the run continues.
        state = TrainState(
            model.weights, optimizer, stateful_plugins(cfg, loss, callbacks, model), layout, ranks
        )
        carried = set_weights(start, state)
        ranks.together(lambda: loss.check(model))
        saver = build_saver(start, state, carried)
        step = TrainStep(cfg.optim, model, loss, optimizer, timers)

        # Fit.
        claim_folder(start, stream, ranks, log_file)
        return Trainer(start, ranks, stream, validation, step, callbacks, saver, stop).fit()
