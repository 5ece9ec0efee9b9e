"""Megatron's `GPTModel` with our layers and head, cut into this rank's pipeline chunks."""

from collections import Counter
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import MegatronModule, ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import BaseTransformerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hydratron.engine import cpu, optional
from hydratron.model.head import Head, LossFunction
from hydratron.model.layers import BLOCKS
from hydratron.model.micro_batch import MicroBatch
from hydratron.model.modules.context import BuildContext, LayerInputs, Terms
from hydratron.model.sequence import own_positions
from hydratron.model.shards import dtype_of


def _apply(sublayer: nn.Module, x: Tensor, inputs: LayerInputs, terms: Any) -> Tensor:
    out = sublayer(x, inputs)
    if isinstance(out, tuple):
        terms.update(out[1])
        return out[0]
    return out


class DecoderLayer(MegatronModule, BaseTransformerLayer):
    """The modules of one `Layer`. Megatron builds it, and passes its own `config` by that name."""

    def __init__(self, config: Any, context: BuildContext, index: int, **_: Any) -> None:
        super().__init__(config)
        self.layer_number = index + 1
        self.residual_scale = context.arch.residual_scale
        for slot, sublayer in context.arch.layers[index].slots().items():
            self.add_module(slot, sublayer.build(context.of(index, slot)))

    def forward(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Terms]:
        terms: Any = Counter()
        for block in BLOCKS:
            out = x
            for slot in block:
                if sublayer := self._modules.get(slot):
                    out = _apply(sublayer, out, inputs, terms)
            x = x.add(out, alpha=self.residual_scale)
        return x, dict(terms)


class _OutputWeight(nn.Module):
    def forward(self) -> None:
        """With ZeRO-1 and overlap, Megatron waits for a parameter's gathering as its module is called."""


class Gpt(GPTModel):
    """One pipeline chunk. Hidden states are [this rank's positions, rows, hidden]."""

    context: BuildContext
    recompute: bool

    def forward(self, batch: MicroBatch, loss: LossFunction) -> tuple[Tensor, Terms]:
        """The loss in the last chunk, and hidden states before it."""
        hidden = self._embed(batch) if self.pre_process else self.decoder.input_tensor
        rotations = self.context.rotary.at(batch.positions)
        inputs = LayerInputs(batch.positions.T, rotations, batch.document_lengths, batch.row_weights)
        terms: Any = Counter()
        for layer in self.decoder.layers:
            if self.recompute and self.training:
                hidden, own = checkpoint(layer, hidden, inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden, own = layer(hidden, inputs)
            terms.update(own)
        if not self.post_process:
            return hidden.contiguous(), dict(terms)  # to be sent
        hidden = _apply(self.decoder.final_layernorm, hidden, inputs, terms)
        self.output_layer()
        root, own = self.head().apply(loss, hidden, batch)
        return root, dict(terms) | own

    def head(self) -> Head:
        context, own = self.context, self.output_layer.weight
        weight = self.shared_embedding_or_output_weight() if own is None else own
        return Head(weight, None, context.arch, context.layout, context.kernels, is_embedding=own is None)

    def _embed(self, batch: MicroBatch) -> Tensor:
        seq_len, frozen_id = batch.tokens.shape[1], self.context.arch.frozen_id
        tokens = batch.tokens[:, own_positions(seq_len)]
        positions = batch.positions[:, own_positions(seq_len)].expand_as(tokens)
        hidden = self.embedding(input_ids=tokens, position_ids=positions)
        if (scale := self.context.arch.embedding_scale) != 1:
            hidden = hidden * scale
        if frozen_id is None:
            return hidden
        frozen = batch.tokens.T[own_positions(seq_len, self.config.sequence_parallel), :, None] == frozen_id
        return torch.where(frozen.contiguous(), hidden.detach(), hidden)


def build_chunks(context: BuildContext, recompute: bool) -> list[Gpt]:
    """This rank's parts of the model. Their weights are still to be filled in."""
    arch, layout, chunks = context.arch, context.layout, []
    for number, indices in enumerate(
        layout.chunk_layers(len(arch.layers), mpu.get_pipeline_model_parallel_rank())
    ):
        layers = [ModuleSpec(DecoderLayer, params={"context": context, "index": index}) for index in indices]
        with cpu.constructing(), optional.hidden_variables():
            chunk = Gpt(
                config=context.megatron_config,
                transformer_layer_spec=TransformerBlockSubmodules(layer_specs=layers),
                vocab_size=arch.padded_vocab(layout.tp),
                max_sequence_length=arch.max_positions,
                pre_process=indices.start == 0,
                post_process=indices.stop == len(arch.layers),
                share_embeddings_and_output_weights=arch.tied,
                position_embedding_type="none" if arch.rope else "learned_absolute",
                **({"vp_stage": number} if layout.vpp > 1 else {}),
            )
        _attach_ends(chunk, context)
        chunk.context, chunk.recompute = context, recompute
        for param in chunk.parameters():  # not buffers, as bf16 would ruin a table of frequencies
            param.data = param.data.to(
                context.device, dtype_of(param.spec, context.megatron_config.params_dtype)
            )
        chunks.append(chunk.to(context.device))
    return chunks


def _attach_ends(chunk: Gpt, context: BuildContext) -> None:
    ends = context.of(None, "ends")
    if chunk.pre_process:
        for name, param in chunk.embedding.named_parameters("embedding"):
            ends.bind(param, name)
            vars(param).pop("sequence_parallel", None)  # positions are added before the sequence is cut
    if chunk.post_process:
        chunk.decoder.final_layernorm = context.arch.final_norm.build(context.of(None, "final_norm"))
        if (weight := chunk.output_layer.weight) is not None:
            ends.bind(
                weight, "embedding.word_embeddings.weight" if context.arch.tied else "output_layer.weight"
            )
            vars(weight)["is_tied_copy"] = context.arch.tied
        chunk.output_layer = _OutputWeight()  # Megatron's own would compute all logits at once
        chunk.output_layer.register_parameter("weight", weight)
