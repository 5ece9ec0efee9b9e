"""What a run is about to do: in words for the user, and in FLOPs for the throughput figures."""

import logging
import math

import torch

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.engine.ranks import Ranks
from hydratron.metrics.devices import find_gpu
from hydratron.model.description import dropout_fields
from hydratron.train.monitor import Workload
from hydratron.train.start import Start

log = logging.getLogger(__name__)

FEW_STEPS = 10


def log_overview(start: Start, cfg: Config, layout: Layout, ranks: Ranks) -> None:
    model, trainer = start.inputs.model, cfg.trainer
    tensors = model.arch.named_tensors.values()
    frozen = sum(math.prod(named.shape) for named in tensors if named.name in named.spec.frozen_names)
    log.info("run_dir: %s", start.job.run_dir)
    log.info(
        f"{model.hf_config.model_type} with {model.arch.parameter_count:,} parameters"
        f"{f' ({frozen:,} frozen)' if frozen else ''}, vocabulary {model.arch.vocab:,}; "
        f"{cfg.optim.kind}, {trainer.precision} on {ranks.device.type}, {layout}\n"
        f"{trainer.steps:,} steps of {trainer.global_batch} rows of {start.corpus.seq_len} tokens, "
        f"{trainer.micro_batch} rows at a time"
    )
    for key, plugin in cfg.plugins().items():
        log.info("%s: %s", key, plugin.target)
    if unused := dropout_fields(model.hf_config):
        log.info("training without dropout, which would depend on the layout (%s)", ", ".join(unused))
    if cfg.trainer.epochs and cfg.trainer.steps < FEW_STEPS:
        log.warning(
            f"{cfg.trainer.epochs:g} epoch(s) of this data make only {cfg.trainer.steps} update(s), "
            "too few to learn much. Lower data.seq_len or trainer.global_batch, or raise trainer.epochs."
        )
    if cfg.optim.warmup > cfg.trainer.steps > 0:
        log.warning(f"optim.warmup={cfg.optim.warmup:g} outlasts the run, which never reaches optim.lr")


def workload(start: Start, device: torch.device) -> Workload:
    gpu = find_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    peak = None if gpu is None else gpu.bf16_tflops if start.precision == "bf16" else gpu.fp32_tflops
    batch, seq_len = start.job.cfg.trainer.global_batch, start.corpus.seq_len
    return Workload(batch * seq_len, start.inputs.model.arch.flops_per_token(seq_len), peak)
