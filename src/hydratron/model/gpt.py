"""Megatron's `GPTModel` with the tuned layer and loss, cut into this rank's pipeline chunks."""

from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hydratron.config.layout import Layout
from hydratron.engine import cpu, optional
from hydratron.model.architecture import Architecture
from hydratron.model.head import OutputLoss
from hydratron.model.inputs import MicroBatch, context_slice
from hydratron.model.modules.attention import Attention, rotation_tables
from hydratron.model.modules.blocks import Blueprint, Mlp, Norm
from hydratron.model.modules.experts import MixtureOfExperts


class Layer(MegatronModule, BaseTransformerLayer):
    def __init__(self, config: Any, blueprint: Blueprint, index: int, **_: Any) -> None:
        super().__init__(config)
        arch = blueprint.arch
        self.layer_number, self.recompute = index + 1, blueprint.recompute
        self.input_layernorm = Norm(config, arch.hidden, arch.norm_eps)
        self.self_attention = Attention(config, blueprint, arch.windows[index])
        self.pre_mlp_layernorm = Norm(config, arch.hidden, arch.norm_eps)
        self.mlp = MixtureOfExperts(config, blueprint, index + 1) if arch.experts else Mlp(config, blueprint)

    def forward(self, hidden_states: Tensor, attention_mask: MicroBatch, **_: Any) -> tuple[Tensor, None]:
        """Megatron's block hands each layer the mask untouched, so the micro-batch travels in its place."""
        if self.recompute and self.training:
            options = {"use_reentrant": False, "preserve_rng_state": False}
            return checkpoint(self._compute, hidden_states, attention_mask, **options), None  # type: ignore[arg-type]
        return self._compute(hidden_states, attention_mask), None

    def _compute(self, x: Tensor, batch: MicroBatch) -> Tensor:
        x = x + self.self_attention(self.input_layernorm(x), batch)
        return x + self.mlp(self.pre_mlp_layernorm(x), batch)


class Gpt(GPTModel):
    """Returns the summed loss on the last pipeline stage, and hidden states before it."""

    rotation: tuple[Tensor, ...] = ()
    frozen_id: int | None = None

    def forward(self, batch: MicroBatch) -> Tensor:
        hidden = self._embed(batch) if self.pre_process else None
        if self.rotation:
            cos, sin = (table[batch.positions].unsqueeze(2) for table in self.rotation)
            batch.rotation = cos, sin
        hidden = self.decoder(hidden_states=hidden, attention_mask=batch)
        if not self.post_process:
            return hidden.contiguous()  # to be sent
        own = self.output_layer.weight
        return self.output_layer(
            hidden, self.shared_embedding_or_output_weight() if own is None else own, batch
        )

    def _embed(self, batch: MicroBatch) -> Tensor:
        positions = batch.positions[context_slice(len(batch.positions))].T.expand_as(batch.tokens)
        hidden = self.embedding(input_ids=batch.tokens, position_ids=positions)
        if self.frozen_id is None:
            return hidden
        first = mpu.get_tensor_model_parallel_rank() * len(hidden) if self.config.sequence_parallel else 0
        frozen = batch.tokens.T[first : first + len(hidden), :, None] == self.frozen_id
        return torch.where(frozen.contiguous(), hidden.detach(), hidden)


def build_chunks(
    blueprint: Blueprint,
    hf_config: Any,
    layout: Layout,
    seq_len: int,
    dtype: torch.dtype,
    device: torch.device,
) -> list[Gpt]:
    """This rank's parts of the model. Their weights are still to be filled in."""
    arch = blueprint.arch
    config = megatron_config(arch, layout, dtype)
    depths = layout.stage_layers(arch.layers)
    tables = rotation_tables(hf_config, arch.head_dim, seq_len) if arch.rope else ()
    rotation = tuple(table.to(device, dtype) for table in tables)
    chunks = []
    for number in range(layout.vpp):
        stage = number * layout.pp + mpu.get_pipeline_model_parallel_rank()
        indices = range(sum(depths[:stage]), sum(depths[: stage + 1]))
        layers = [ModuleSpec(Layer, params={"blueprint": blueprint, "index": index}) for index in indices]
        with cpu.constructing(), optional.hidden_variables():
            chunk = Gpt(
                config=config,
                transformer_layer_spec=TransformerBlockSubmodules(layer_specs=layers, layer_norm=Norm),
                vocab_size=arch.padded_vocab(layout.tp),
                max_sequence_length=arch.max_positions,
                pre_process=stage == 0,
                post_process=stage == len(depths) - 1,
                share_embeddings_and_output_weights=arch.tied,
                position_embedding_type="none" if arch.rope else "learned_absolute",
                **({"vp_stage": number} if layout.vpp > 1 else {}),
            )
        if chunk.post_process:
            chunk.output_layer = OutputLoss(config, blueprint, chunk.output_layer.weight)
        chunk.rotation, chunk.frozen_id = rotation, arch.frozen_id
        chunks.append(chunk.to(device, dtype))
    return chunks


def megatron_config(arch: Architecture, layout: Layout, dtype: torch.dtype) -> TransformerConfig:
    interleaved = layout.vpp > 1
    config = TransformerConfig(
        num_layers=arch.layers,
        hidden_size=arch.hidden,
        ffn_hidden_size=arch.ffn,
        num_attention_heads=arch.heads,
        num_query_groups=arch.kv_heads,
        kv_channels=arch.head_dim,
        normalization="RMSNorm" if arch.rms_norm else "LayerNorm",
        layernorm_epsilon=arch.norm_eps,
        qk_layernorm=arch.qk_norm,  # Megatron then sums their gradients over the heads of all ranks
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if interleaved else None,
        context_parallel_size=layout.cp,
        sequence_parallel=layout.sequence_parallel,
        # Gradients are then plain sums over tokens, and not means over micro-batches or ranks.
        calculate_per_token_loss=True,
        # Batched messages between two interleaved stages could be matched in the wrong order.
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
        batch_p2p_sync=False,
        **_uneven_stages(layout.stage_layers(arch.layers)),
    )
    # Given this, the constructor would ask for Megatron's own expert layers.
    config.expert_model_parallel_size = layout.ep
    return config


def _uneven_stages(depths: list[int]) -> dict[str, Any]:
    if len(set(depths)) == 1:
        return {}
    contents = [["decoder"] * count for count in depths]
    contents[0].insert(0, "embedding")
    contents[-1].append("loss")
    return {"pipeline_model_parallel_layout": contents}
