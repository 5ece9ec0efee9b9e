"""This rank's part of the model, inside Megatron's data parallelism and pipeline schedules."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.data import Batch
from hydratron.engine.ranks import Ranks
from hydratron.metrics.timers import Timers
from hydratron.model.architecture import Architecture
from hydratron.model.balancing import balance_coefficient, router_bias_rate
from hydratron.model.description import Description
from hydratron.model.gpt import build_chunks
from hydratron.model.head import LossFunction
from hydratron.model.kernels.elementwise import choose_kernels
from hydratron.model.megatron_config import megatron_config
from hydratron.model.micro_batch import MicroBatch, to_micro_batch
from hydratron.model.modules.context import BuildContext, Terms
from hydratron.model.modules.custom import PlainModuleRunner
from hydratron.model.modules.rotary import Rotary
from hydratron.model.weights import Weights

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class ParallelModel:
    """Runs micro-batches forward and backward. `cfg` has its precision and micro-batch chosen."""

    def __init__(
        self, cfg: Config, model: Description, layout: Layout, seq_len: int, ranks: Ranks, timers: Timers
    ) -> None:
        arch, device, dtype = model.arch, ranks.device, DTYPES[cfg.trainer.precision]
        self.layout, self.seq_len, self.device, self.dtype = layout, seq_len, device, dtype
        self.micro_batch = cfg.trainer.micro_batch or 1
        self.router_bias_rate = router_bias_rate(cfg.model, model)
        kernels = choose_kernels(cfg.trainer.compile, device)
        self.modules: list[Any]
        if whole := model.whole:
            from hydratron.model.hf.trial import Trial

            ranks.from_first(lambda: Trial(model.hf_config, arch.vocab, seq_len, device).check_whole(whole))
        if isinstance(arch, Architecture):
            rotary = Rotary(arch, model.hf_config, seq_len, device, dtype)
            settings, coefficient = (
                megatron_config(arch, layout, dtype),
                balance_coefficient(cfg.model, model),
            )
            context = BuildContext(
                arch, layout, settings, kernels, device, timers, cfg.seed, seq_len, rotary, coefficient
            )
            self.modules = build_chunks(context, cfg.trainer.recompute)
            ranks.together(self._check_sublayers)
        else:
            from hydratron.model.hf.chunk import TransformersChunk

            self.modules = [TransformersChunk(cfg, model, layout, seq_len, kernels, device, dtype)]
            arch = self.modules[0].arch
        zero, overlap = cfg.distributed.zero, cfg.distributed.overlap
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=zero,
            overlap_grad_reduce=overlap,
            # Megatron waits for a parameter as its module is called, and transformers reads some directly.
            overlap_param_gather=overlap and zero and model.backend == "native",
            align_param_gather=overlap and zero and layout.vpp > 1,
        )
        self.chunks = [
            # Later chunks reduce their gradients off the critical path, where buckets gain nothing.
            DistributedDataParallel(
                config=each.config, ddp_config=ddp_config, module=each, disable_bucketing=n > 0
            )
            for n, each in enumerate(self.modules)
        ]
        self.weights = Weights(self.modules, arch, device)
        # All ranks that share a batch's rows see them whole, so only one of them counts and hashes them.
        self.counts_rows = not (
            mpu.get_tensor_model_parallel_rank()
            or mpu.get_pipeline_model_parallel_rank()
            or mpu.get_context_parallel_rank()
        )

    def split(self, batch: Batch) -> list[MicroBatch]:
        starts = range(0, len(batch.tokens), self.micro_batch)
        return [to_micro_batch(batch, slice(row, row + self.micro_batch), self.device) for row in starts]

    def run(self, micro_batches: list[MicroBatch], loss: LossFunction, training: bool) -> Terms:
        """This rank's share of sums over the global batch, `loss` and `tokens` among them."""
        parts: dict[str, list[Tensor]] = defaultdict(list)

        def forward(batches: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Any]:
            output, terms = chunk(batch := next(batches), loss)
            for name, value in terms.items():
                parts[name].append(value.double())
            return output, lambda root: (root, len(batch.targets), {})

        for chunk in (chunk for chunk in self.chunks if chunk.training != training):
            chunk.train(training)
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(micro_batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(micro_batches),
            seq_length=self.seq_len,
            micro_batch_size=self.micro_batch,
            forward_only=not training,
        )
        tokens = torch.cat([batch.row_weights for batch in micro_batches]).sum(dtype=torch.float64)
        sums = {name: torch.stack(values).sum() for name, values in parts.items()}
        return {"loss": torch.zeros_like(tokens)} | sums | {"tokens": tokens * self.counts_rows}

    def _check_sublayers(self) -> None:
        for chunk in self.modules:
            for module in chunk.modules():
                if isinstance(module, PlainModuleRunner):
                    module.check()
