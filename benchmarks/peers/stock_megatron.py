"""Megatron-Core as it comes without Transformer Engine: its local layers, its loss and its optimizer step.

The benchmarks time it, and the tests use it as an oracle. Hydratron supplies only the process groups, the
sizes and, on a CPU, the stand-ins without which Megatron does not start.
"""

import torch
import torch.nn.functional as F
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe import moe_utils

from hydratron.engine import cpu


def build_model(arch, device, dtype=torch.float32):
    if device.type == "cpu":  # from 0.21 its rotary cache builds a CUDA device
        rotary_pos_embedding.torch = cpu._StandIn(rotary_pos_embedding.torch, device=lambda *_: device)
    norm, attention, _, mlp, *_ = arch.layers[0]
    experts, count = {}, getattr(mlp, "count", None)
    if count:
        experts = {"num_moe_experts": count, "moe_router_topk": mlp.top_k, "moe_grouped_gemm": False}
        experts["moe_token_dispatcher_type"] = "allgather"
        vars(moe_utils).setdefault("te_general_gemm", None)  # 0.16 forgets it without Transformer Engine
    config = TransformerConfig(
        num_layers=len(arch.layers),
        hidden_size=arch.hidden,
        ffn_hidden_size=mlp.width,
        num_attention_heads=attention.heads,
        num_query_groups=attention.kv_heads,
        kv_channels=attention.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=norm.eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        calculate_per_token_loss=True,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        finalize_model_grads_func=finalize_model_grads,
        **experts,
    )
    spec = get_gpt_layer_local_spec(num_experts=count, moe_grouped_gemm=False, normalization="RMSNorm")
    with cpu.constructing():
        model = GPTModel(
            config=config,
            transformer_layer_spec=spec,
            vocab_size=arch.vocab,
            max_sequence_length=arch.max_positions,
            share_embeddings_and_output_weights=arch.tied,
            position_embedding_type="rope",
            rotary_base=arch.rope["rope_theta"],
        )
    return model.to(device, dtype)


def summed_loss(model, tokens, labels):
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return (model(tokens, positions, None, labels=labels.clamp(min=0)) * (labels >= 0)).sum()


def make_step(model, lr):
    """A function that trains on a list of (tokens, labels) micro-batches."""
    config = model.config
    ddp = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model)
    with cpu.constructing():
        settings = OptimizerConfig(lr=lr, bf16=config.bf16, params_dtype=config.params_dtype, adam_beta2=0.95)
        optimizer = get_megatron_optimizer(config=settings, model_chunks=[ddp])

    def forward(batches, chunk):
        tokens, labels = next(batches)
        return summed_loss(chunk, tokens, labels), lambda loss: (loss, (labels >= 0).sum().int(), {})

    def step(micro_batches):
        ddp.zero_grad_buffer()
        optimizer.zero_grad()
        rows, seq_len = micro_batches[0][0].shape
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=[ddp],
            num_microbatches=len(micro_batches),
            seq_length=seq_len,
            micro_batch_size=rows,
        )
        with cpu.constructing():
            optimizer.step()

    return step
