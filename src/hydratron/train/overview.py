"""What a run is about to do: in words for the user, and in FLOPs for the throughput figures."""

import logging

import torch

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.engine.ranks import Ranks
from hydratron.metrics.devices import find_gpu
from hydratron.model.description import dropout_fields
from hydratron.model.tensors import parameter_count
from hydratron.run.job import TrainingJob
from hydratron.train.inputs import RunInputs
from hydratron.train.monitor import Workload
from hydratron.train.step import TrainStep

log = logging.getLogger(__name__)

FEW_STEPS = 10


def log_overview(
    job: TrainingJob, inputs: RunInputs, layout: Layout, learner: TrainStep, seq_len: int, ranks: Ranks
) -> None:
    arch, cfg = inputs.model.arch, job.cfg
    log.info("run_dir: %s", job.run_dir)
    log.info(
        f"{inputs.model.config.model_type} with {parameter_count(arch):,} parameters, "
        f"vocabulary {arch.vocab:,}; {cfg.optim.kind}, {learner.precision} on {ranks.device.type}, {layout}\n"
        f"{cfg.trainer.steps:,} steps of {cfg.trainer.global_batch} rows of {seq_len} tokens, "
        f"{learner.micro_batch} rows at a time"
    )
    if unused := dropout_fields(inputs.model.config):
        log.info("training without dropout, which would depend on the layout (%s)", ", ".join(unused))
    if cfg.trainer.epochs and cfg.trainer.steps < FEW_STEPS:
        log.warning(
            f"{cfg.trainer.epochs:g} epoch(s) of this data make only {cfg.trainer.steps} update(s), "
            "too few to learn much. Lower data.seq_len or trainer.global_batch, or raise trainer.epochs."
        )
    if cfg.optim.warmup > cfg.trainer.steps > 0:
        log.warning(f"optim.warmup={cfg.optim.warmup:g} outlasts the run, which never reaches optim.lr")


def workload(cfg: Config, inputs: RunInputs, seq_len: int, precision: str, device: torch.device) -> Workload:
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    peak = None if gpu is None else gpu.bf16_tflops if precision == "bf16" else gpu.fp32_tflops
    return Workload(cfg.trainer.global_batch * seq_len, inputs.model.arch.flops_per_token(seq_len), peak)
