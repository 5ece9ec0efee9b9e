"""The model and its optimizer on this rank, and what they do with a batch."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.data import Batch
from hydratron.engine.devices import choose_precision
from hydratron.engine.hooks import register_hooks
from hydratron.engine.ranks import Ranks
from hydratron.metrics.timers import Timers
from hydratron.model.description import Description, balance_coefficient
from hydratron.model.gpt import build_chunks
from hydratron.model.inputs import MicroBatch, to_micro_batch
from hydratron.model.kernels.elementwise import choose_kernels
from hydratron.model.modules.blocks import Blueprint
from hydratron.model.shards import find_shards
from hydratron.optim.optimizer import Optimizer
from hydratron.plan.memory import Footprint, choose_micro_batch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
LOSS, TOKENS, BALANCE, SQUARED_NORM = range(4)


class TrainStep:
    def __init__(
        self, cfg: Config, model: Description, layout: Layout, seq_len: int, ranks: Ranks, timers: Timers
    ) -> None:
        trainer, device, zero = cfg.trainer, ranks.device, cfg.distributed.zero
        self._ranks, self._timers, self._seq_len = ranks, timers, seq_len
        self.precision = choose_precision(trainer.precision, device)
        footprint = Footprint(
            seq_len, self.precision == "bf16", zero, cfg.optim.kind == "muon", trainer.recompute
        )
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        chosen = choose_micro_batch(model.arch, layout, footprint, trainer.global_batch, gpu_bytes)
        self.micro_batch = trainer.micro_batch or min(ranks.gather(chosen))

        kernels = choose_kernels(trainer.compile, device)
        blueprint = Blueprint(
            model.arch, kernels, balance_coefficient(cfg.model, model.config), trainer.recompute
        )
        self._has_experts = model.arch.experts > 0
        modules = build_chunks(blueprint, model.config, layout, seq_len, DTYPES[self.precision], device)
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=zero,
            overlap_grad_reduce=cfg.distributed.overlap,
            overlap_param_gather=cfg.distributed.overlap and zero,
            align_param_gather=cfg.distributed.overlap and zero and layout.vpp > 1,
        )
        self.chunks = [
            # Later chunks reduce their gradients off the critical path, where buckets gain nothing.
            DistributedDataParallel(
                config=module.config, ddp_config=ddp_config, module=module, disable_bucketing=n > 0
            )
            for n, module in enumerate(modules)
        ]
        self.optimizer = Optimizer(
            cfg.optim, self.chunks, find_shards(modules, model.arch), trainer.skip_spikes
        )
        register_hooks(self.chunks, self.optimizer.megatron, timers)
        # All ranks that share a batch's rows see them whole, so only one of them counts and hashes them.
        self.counts_rows = not (
            mpu.get_tensor_model_parallel_rank()
            or mpu.get_pipeline_model_parallel_rank()
            or mpu.get_context_parallel_rank()
        )

    def prepare(self, batch: Batch) -> list[MicroBatch]:
        starts = range(0, len(batch.tokens), self.micro_batch)
        return [
            to_micro_batch(batch, slice(row, row + self.micro_batch), self._ranks.device) for row in starts
        ]

    def train_step(self, micro_batches: list[MicroBatch], lr: float) -> dict[str, Tensor]:
        """The results stay on the device; nothing here waits for it."""
        with self._timers.phase("optimizer"):
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
        sums = self._run(micro_batches, forward_only=False)
        with self._timers.phase("optimizer"):
            sums[SQUARED_NORM] = self.optimizer.squared_grad_norm()
        with self._timers.phase("grad_sync"):
            dist.all_reduce(sums)
        with self._timers.phase("optimizer"):
            tokens = sums[TOKENS].clamp(min=1)
            results = {
                "train/loss": sums[LOSS] / tokens,
                "train/grad_norm": sums[SQUARED_NORM].sqrt() / tokens,
            }
            self.optimizer.step(lr, results["train/loss"], results["train/grad_norm"], tokens)
        return results | ({"train/aux_loss": sums[BALANCE] / tokens} if self._has_experts else {})

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The loss per supervised token and their count, or nothing without any."""
        sums = self._new_sums()
        for chunk in self.chunks:
            chunk.eval()
        for batch in batches:
            sums += self._run(self.prepare(batch), forward_only=True)
        for chunk in self.chunks:
            chunk.train()
        dist.all_reduce(sums)
        tokens = int(sums[TOKENS])
        return {"val/loss": float(sums[LOSS]) / tokens, "val/tokens": tokens} if tokens else {}

    def _new_sums(self) -> Tensor:
        return torch.zeros(4, dtype=torch.float64, device=self._ranks.device)

    def _run(self, micro_batches: list[MicroBatch], forward_only: bool) -> Tensor:
        """This rank's share of the sums over the global batch."""
        sums = self._new_sums()

        def forward(batches: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Any]:
            batch = next(batches)
            return chunk(batch), lambda loss: count(loss, batch)

        def count(loss: Tensor, batch: MicroBatch) -> tuple[Tensor, int, dict[str, Any]]:
            sums[LOSS] += loss.detach()
            return loss, len(batch.targets), {}

        iterators = [iter(micro_batches) for _ in self.chunks]
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iterators,
            model=self.chunks,
            num_microbatches=len(micro_batches),
            seq_length=self._seq_len,
            micro_batch_size=self.micro_batch,
            forward_only=forward_only,
        )
        if self.counts_rows:
            sums[TOKENS] = torch.cat([batch.row_weights for batch in micro_batches]).sum(dtype=torch.float64)
        if balances := [loss for batch in micro_batches for loss in batch.balance.values()]:
            sums[BALANCE] = torch.stack(balances).sum(dtype=torch.float64)
        return sums
