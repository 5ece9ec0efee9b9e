"""A transformers model as the one pipeline chunk that Megatron's schedule runs."""

import logging
from dataclasses import replace
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from hydratron.config.layout import Layout
from hydratron.config.schema import Config
from hydratron.errors import UserError
from hydratron.model.balancing import balance_coefficient
from hydratron.model.description import Description
from hydratron.model.head import Head, LossFunction
from hydratron.model.hf.blueprint import TransformersBlueprint
from hydratron.model.hf.body import Body
from hydratron.model.hf.loading import refusing
from hydratron.model.hf.probe import POSITIONS, logits_of, probe_tokens
from hydratron.model.hf.speedups import OURS, accumulate_in_place, recompute_layers
from hydratron.model.hf.trial import Findings, Trial
from hydratron.model.kernels.elementwise import Kernels
from hydratron.model.megatron_config import megatron_config
from hydratron.model.micro_batch import MicroBatch
from hydratron.model.modules.context import Terms
from hydratron.model.modules.router import balance_loss, picks_per_row
from hydratron.model.pretrained.configs import build_config, fields_of
from hydratron.model.shards import dtype_of

log = logging.getLogger(__name__)

# Otherwise transformers would add work of its own, and RWKV would rescale its weights for inference.
_FOR_TRAINING = {"output_router_logits": False, "use_cache": False, "rescale_every": 0}


class TransformersChunk(MegatronModule):
    """The module stays in evaluation mode, which turns off dropout, layer drop and the routers' noise."""

    pre_process = post_process = True
    model_type = ModelType.encoder_or_decoder

    def __init__(
        self,
        cfg: Config,
        model: Description,
        layout: Layout,
        seq_len: int,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        arch = model.arch
        assert isinstance(arch, TransformersBlueprint)
        super().__init__(megatron_config(arch, layout, dtype))
        fields, self.coefficient = fields_of(model.hf_config), balance_coefficient(cfg.model, model)
        config = build_config(
            fields | {name: value for name, value in _FOR_TRAINING.items() if name in fields}
        )
        recomputed = arch.layer_names if cfg.trainer.recompute else []
        found = Trial(config, arch.vocab, seq_len, device).findings(self.coefficient > 0, recomputed)
        self.arch = arch = _as_found(arch, found, cfg.distributed.overlap)
        self.packs = found.packs
        self.model = _build(config, arch, found, device, dtype)  # Megatron would unwrap one named `module`
        if dtype != torch.float32:
            with refusing(config.model_type, "it fails in bf16, so set trainer.precision=fp32"):
                logits_of(self.model, probe_tokens(arch.vocab, fields, min(seq_len, POSITIONS), device)[:1])
        if not cfg.distributed.overlap:
            accumulate_in_place(self.model)
        recompute_layers(self.model, recomputed)
        self.body, output = Body(self.model), self.model.get_output_embeddings()
        self._dtype = output.weight.dtype
        is_shared = not found.used.isdisjoint(output.weight.spec.aliases)
        self._head = Head(output.weight, output.bias, arch, layout, kernels, is_embedding=is_shared)
        attention = "our" if found.speedups.attention == OURS else f"its {found.speedups.attention}"
        log.info(
            f"transformers backend, with {attention} attention; packed documents "
            + ("share a pass" if found.packs else "run one at a time")
        )

    def train(self, mode: bool = True) -> "TransformersChunk":
        self.training = mode
        return self

    def set_input_tensor(self, _: Any) -> None:
        """The schedule calls it, although no stage comes before."""

    def head(self) -> Head:
        return self._head

    def forward(self, batch: MicroBatch, loss: LossFunction) -> tuple[Tensor, Terms]:
        hidden, routers = self._run(batch)
        root, terms = self._head.apply(loss, hidden.transpose(0, 1).to(self._dtype), batch)
        if not routers:
            return root, terms
        balance = torch.stack([self._balance(logits, batch) for logits in routers]).mean()
        return root + self.coefficient * balance, terms | {"aux_loss": balance.detach()}

    def _run(self, batch: MicroBatch) -> tuple[Tensor, list[Tensor]]:
        tokens, lengths, with_routers = (
            batch.tokens,
            batch.document_lengths,
            self.training and self.coefficient > 0,
        )
        if lengths is None or len(lengths) == len(tokens):
            return self.body(tokens, with_routers)
        if self.packs:
            return self.body(tokens, with_routers, position_ids=batch.positions, document_lengths=lengths)
        runs = (self.body(document[None], with_routers) for document in tokens.flatten().split(lengths))
        columns = zip(*([hidden, *routers] for hidden, routers in runs), strict=True)
        hidden, *routers = (torch.cat(each, 1).view(*tokens.shape, -1) for each in columns)
        return hidden, routers

    def _balance(self, logits: Tensor, batch: MicroBatch) -> Tensor:
        probs = logits.transpose(0, 1).float().softmax(-1)
        chosen = probs.topk(self.arch.experts_per_token).indices
        return balance_loss(probs, picks_per_row(probs, chosen), batch.row_weights)


def _as_found(arch: TransformersBlueprint, found: Findings, overlaps: bool) -> TransformersBlueprint:
    """What text never reaches is frozen, or weight decay would wear it away."""
    head = set(arch.module.get_output_embeddings().parameters())
    heads = {name for name, param in arch.module.named_parameters() if param in head}
    trained = [spec for spec in arch.tensors if not spec.is_frozen and heads.isdisjoint(spec.aliases)]
    # The probe's few tokens may miss an expert that is a module of its own.
    unused = [
        spec.name for spec in trained if found.used.isdisjoint(spec.aliases) and "expert" not in spec.name
    ]
    idle = [
        spec.name
        for spec in trained
        if found.always_used.isdisjoint(spec.aliases) and spec.name not in unused
    ]
    if overlaps and idle:
        raise UserError(
            f"distributed.overlap needs every parameter in every pass, and this model can skip {idle[0]}; "
            "set distributed.overlap=false"
        )
    if unused:
        log.info("%d tensor(s) are frozen, as text never reaches them: %s, ...", len(unused), unused[0])
    return replace(
        arch, freeze=(*arch.freeze, *unused), logit_scale=found.logit_scale, logit_cap=found.logit_cap
    )


def _build(
    config: Any, arch: TransformersBlueprint, found: Findings, device: torch.device, dtype: torch.dtype
) -> Any:
    """With weights of 0. Saved buffers become frozen parameters, so that `Weights` has them."""
    shapes = arch.module.state_dict()
    blanks = {  # never written, so they take no memory on the host
        spec.name: torch.empty(shapes[spec.name].shape, dtype=dtype_of(spec, dtype)) for spec in arch.tensors
    }
    module = found.speedups.load(config, blanks, dtype)
    for spec in arch.tensors:
        zeros = torch.zeros_like(blanks.pop(spec.name), device=device)
        param = nn.Parameter(zeros, requires_grad=not spec.is_frozen)
        vars(param)["spec"] = spec
        for path, _, leaf in (name.rpartition(".") for name in spec.aliases):
            setattr(module.get_submodule(path), leaf, param)
    return module.to(device)
