"""hydratron plan: a job's size and memory, and the layouts that fit on given GPUs. Nothing is allocated."""

import argparse
import sys
import tempfile

import torch
from omegaconf import DictConfig

from hydratron.cli.app import clean_errors, run_hydra
from hydratron.cli.commands.plan_inputs import PlanInputs, read_inputs
from hydratron.config.layout import Layout, choose_layout
from hydratron.engine.devices import choose_precision
from hydratron.errors import UserError
from hydratron.metrics.devices import GPUS, Gpu, find_gpu
from hydratron.plan.memory import Footprint, Memory, choose_micro_batch, stage_memory, usable_bytes
from hydratron.plan.ranking import Cluster, Option, ranked_options


def run() -> None:
    with clean_errors(), tempfile.TemporaryDirectory() as scratch:
        flags, rest = _parse(sys.argv[1:])
        sys.argv[1:] = [*rest, f"hydra.run.dir='{scratch}'", "hydra.mode=RUN"]  # Hydra makes a job's folder
        run_hydra(lambda composed: plan(composed, flags))


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        "hydratron plan",
        description=__doc__,
        epilog="All else goes to Hydra, as for train.",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", metavar="TYPE", help=f"one of {', '.join(GPUS)}")
    parser.add_argument("--gpus", type=int, metavar="N", help="in all; default: the config's ranks")
    parser.add_argument("--gpus-per-node", type=int, metavar="N", help="default: 8")
    parser.add_argument("--top", type=int, metavar="N", help="how many layouts to list; default: 5")
    flags, rest = parser.parse_known_args(arguments)
    if {"-m", "--multirun"} & set(rest):
        raise UserError("plan takes one job at a time; drop -m, and give each key one value")
    for name in ("gpus", "gpus_per_node", "top"):
        flag, value = "--" + name.replace("_", "-"), getattr(flags, name)
        if value is not None and not flags.gpu:
            raise UserError(f"{flag} needs the type of GPU as well, such as --gpu H100")
        if value is not None and value < 1:
            raise UserError(f"{flag} must be at least 1")
    if flags.gpu is not None and not find_gpu(flags.gpu):
        raise UserError(f"--gpu {flags.gpu} is not a known type; these are: {', '.join(GPUS)}")
    return flags, rest


@clean_errors()  # before Hydra adds a line of its own
def plan(composed: DictConfig, flags: argparse.Namespace) -> None:
    job, gpu = read_inputs(composed), find_gpu(flags.gpu or "")
    cfg, asked = job.cfg, job.cfg.distributed
    precision = cfg.trainer.precision
    bf16 = precision != "fp32" if gpu else choose_precision(precision, torch.device("cpu")) == "bf16"
    footprint = Footprint.of(cfg, job.seq_len, "bf16" if bf16 else "fp32")
    world = flags.gpus or asked.nproc or asked.fewest_ranks

    _print_size(job)
    if not gpu:
        print("Assumed: a CPU like this one. Add --gpu TYPE --gpus N for GPUs, and the layouts that fit.")
    try:
        _print_memory(job, choose_layout(cfg, job.model.shape, world, job.seq_len), footprint, gpu)
    except UserError as error:
        if not gpu:
            raise
        print(f"\nThe config's own layout does not work on {world} GPUs: {str(error).splitlines()[0]}")
    if gpu:
        cluster = Cluster(gpu, world, flags.gpus_per_node or 8)
        _print_options(job, footprint, cluster, f"{world} x {flags.gpu}", flags.top or 5)


def _print_size(job: PlanInputs) -> None:
    arch, batch = job.model.arch, job.cfg.trainer.global_batch
    parameters, flops = arch.parameter_count, arch.flops_per_token(job.seq_len)
    print(f"parameters  {parameters:,} ({job.model.hf_config.model_type}, vocabulary {arch.vocab:,})")
    print(f"batch       {batch:,} rows of {job.seq_len:,} tokens, {batch * job.seq_len * flops:.3g} FLOPs")
    if job.steps is None:
        print("steps       unknown: trainer.epochs needs the data (data.path) and its tokenizer")
    else:
        tokens = job.steps * batch * job.seq_len
        print(f"steps       {job.steps:,}")
        print(f"tokens      {tokens:,} ({tokens / parameters:,.2f} per parameter)")
        print(f"FLOPs       {tokens * flops:.3g} ({flops:.3g} per token)")
    for assumption in job.assumptions:
        print(f"Assumed: {assumption}.")


def _print_memory(job: PlanInputs, layout: Layout, footprint: Footprint, gpu: Gpu | None) -> None:
    arch, trainer = job.model.arch, job.cfg.trainer
    gpu_bytes = int(gpu.memory_gb * 1e9) if gpu else None
    size = trainer.micro_batch or choose_micro_batch(arch, layout, footprint, trainer.global_batch, gpu_bytes)
    stages = stage_memory(arch, layout, footprint, trainer.global_batch, size, "cuda" if gpu else "cpu")
    settings = ["bf16" if footprint.bf16 else "fp32", job.cfg.optim.kind, f"micro-batch {size}"]
    settings += [name for name in ("zero", "recompute") if getattr(footprint, name)]
    print(f"\nMemory per rank in bytes, as configured: {', '.join([str(layout), *settings])}")
    print("stage" + "".join(f"{name:>18}" for name in (*Memory._fields, "total")))
    for number, stage in enumerate(stages):
        print(f"{number:>5}" + "".join(f"{part:>18,}" for part in (*stage, sum(stage))))
    peak = f"The fullest rank needs {max(map(sum, stages)) / 1e9:,.2f} GB"
    if gpu_bytes:
        verdict = "fits" if all(stage.fits(gpu_bytes) for stage in stages) else "does not fit"
        peak += f", which {verdict} in the {usable_bytes(gpu_bytes) / 1e9:.1f} GB that this GPU can use"
    print(f"{peak}.")


def _print_options(job: PlanInputs, footprint: Footprint, cluster: Cluster, name: str, top: int) -> None:
    batch = job.cfg.trainer.global_batch
    options = ranked_options(job.model.arch, job.model.shape, footprint, batch, cluster)
    if not options and job.model.shape.indivisible:
        raise UserError(
            f"no layout of this job fits on {name}, as each GPU holds all weights and gradients of a model "
            "without native layers. Try larger GPUs, a shorter data.seq_len, or model.freeze."
        )
    if not options:
        raise UserError(
            f"no layout of this job fits on {name}. Try more or larger GPUs, a shorter data.seq_len, or a "
            f"number of GPUs that suits trainer.global_batch={batch}."
        )
    print(f"\nLayouts that fit on {name}, best first ({min(top, len(options))} of {len(options)}).")
    print("The times come from a rough cost model that has not been checked on GPUs.")
    for number, option in enumerate(options[:top], 1):
        hours = f", {job.steps * option.seconds / 3600:,.1f} hours in all" if job.steps else ""
        cost = f"{option.peak_bytes / 1e9:.1f} GB, about {option.seconds:.3g} s a step{hours}"
        print(f"{number}. {option.layout}: {cost}\n   {_overrides(option, cluster)}")
    if cluster.count > cluster.per_node:
        print(f"On several nodes, torchrun or Slurm starts the {cluster.count} ranks.")


def _overrides(option: Option, cluster: Cluster) -> str:
    """Every key is named, so that none of the experiment's own is left standing."""
    settings = {
        "distributed.sequence_parallel": option.layout.sequence_parallel,
        "distributed.zero": option.footprint.zero,
        "distributed.overlap": option.footprint.zero,
        "trainer.micro_batch": option.micro_batch,
        "trainer.recompute": option.footprint.recompute,
    }
    nproc = cluster.count if cluster.count <= cluster.per_node else "null"
    rest = " ".join(f"{key}={value}".lower() for key, value in settings.items())
    return f"distributed.nproc={nproc} {option.layout.overrides()} {rest}"
