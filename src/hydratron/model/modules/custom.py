"""Run an ordinary torch module on any layout.

It is only ever shown whole sequences that begin at position 0, as [rows, positions, hidden]. Positions that
other ranks hold are gathered for it, and packed documents go through it one by one. A module that says it is
`tokenwise` is spared both.
"""

import zlib
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from hydratron.errors import UserError
from hydratron.model.layers.custom import PlainModule
from hydratron.model.modules.context import STEP_METRICS, BuildContext, LayerInputs, Terms
from hydratron.model.modules.plain_call import PlainCall
from hydratron.model.modules.terms import with_loss
from hydratron.model.sequence import own_positions, whole_rows

_PROBE_POSITIONS = 32


class PlainModuleRunner(nn.Module):
    """Gives a plain module the interface of a sublayer."""

    def __init__(self, plain: PlainModule, context: BuildContext) -> None:
        super().__init__()
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(
                zlib.crc32(f"{context.seed} {context.layer} {context.slot}".encode())
            )
            self.call = PlainCall(plain)
        for name, param in self.call.module.named_parameters():
            context.bind(param, name)
        self.context, self.tokenwise = context, getattr(self.call.module, "tokenwise", False)
        self.instances = sum(
            getattr(each, "target", None) == plain.target for *_, each in context.arch.sublayers()
        )

    def forward(self, x: Tensor, inputs: LayerInputs) -> tuple[Tensor, Terms]:
        context, is_split = self.context, self.context.layout.sequence_parallel
        with context.timers.part(context.slot):
            if self.tokenwise:
                out, values = self._sequences(x.transpose(0, 1))
                own = slice(None)
            else:
                out, values = self._documents(
                    whole_rows(x, is_split).transpose(0, 1), inputs.document_lengths
                )
                own = own_positions(context.seq_len, is_split)
        out, terms = out[:, own].transpose(0, 1), {}
        for name, each in values.items():  # weighted as the experts' balancing loss is
            total = each[:, own].float().sum(1) @ inputs.row_weights / context.seq_len / self.instances
            out = with_loss(out, total) if name.endswith("loss") else out
            terms[name] = total.detach() * (is_split or mpu.get_tensor_model_parallel_rank() == 0)
        return out, terms

    def _documents(self, x: Tensor, lengths: list[int] | None) -> tuple[Tensor, Terms]:
        if lengths is None:
            return self._sequences(x)
        outs, values = zip(
            *(self._sequences(each[None]) for each in x.flatten(0, 1).split(lengths)), strict=True
        )
        joined = {name: torch.cat([each[name] for each in values], 1).view(x.shape[:2]) for name in values[0]}
        return torch.cat(outs, 1).view(x.shape), joined

    def _sequences(self, x: Tensor) -> tuple[Tensor, Terms]:
        return self.call(x.contiguous(), None if self.tokenwise else self.context.rotary)

    def check(self) -> None:
        """Refuse a module whose results would depend on the layout. It overwrites the weights."""
        if problem := self._problem():
            raise UserError(f"{self.call.target} cannot be used: {problem}")

    def _problem(self) -> str | None:
        context, params = self.context, dict(self.call.module.named_parameters())
        layout, generator = context.layout, torch.Generator().manual_seed(0)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator).to(
                context.device, context.megatron_config.params_dtype
            )

        def differs(changed: Tensor, part: Any) -> bool:
            error = (self._sequences(changed)[0] - out)[part].float().norm()
            return bool(error > 0.01 * out[part].float().norm())

        summed = context.megatron_config.qk_layernorm and layout.tp > 1 and not layout.sequence_parallel
        if summed and any("q_layernorm" in name or "k_layernorm" in name for name in params):
            return "Megatron sums the gradients of q_layernorm and k_layernorm over `tp`; rename them"
        with torch.no_grad():  # a zero weight would hide what lies before it
            for param in params.values():
                param.add_(noise(*param.shape) / param.shape[-1:].numel() ** 0.5)
        buffers = {name: buffer.clone() for name, buffer in self.call.module.named_buffers()}
        half = min(context.seq_len, _PROBE_POSITIONS) // 2
        x, other = noise(2, 2, 2 * half, context.arch.hidden)
        out, terms = self._sequences(x)
        if taken := terms.keys() & {*STEP_METRICS, "loss"}:
            return f"it reports {taken.pop()!r}, which is a built-in metric; rename it"
        if differs(x, ...):
            return "it gives random results, which would depend on the layout. Set its dropout to 0."
        if differs(torch.cat([x[:1], 3 * other[1:]]), 0):
            return "one row changes another's result, which would depend on the micro-batch"
        if differs(torch.cat([x[:, :half], 3 * other[:, half:]], 1), (slice(None), slice(half))):
            return "it is not causal, as later positions change the results of earlier ones"
        shifted = torch.cat([3 * other[:, :half], x[:, half:]], 1)
        if self.tokenwise and differs(shifted, (slice(None), slice(half, None))):
            return "it says that it is `tokenwise`, but one position changes another's result"
        for name, buffer in self.call.module.named_buffers():
            if name in buffers and not torch.equal(buffer, buffers[name]):
                return f"it changes its buffer {name}, which would differ between ranks and is not saved"
        if trained := {name: param for name, param in params.items() if param.requires_grad}:
            total = out.sum() + sum(each.sum() for name, each in terms.items() if name.endswith("loss"))
            grads = [None] * len(trained)
            if total.requires_grad:
                grads = torch.autograd.grad(total, list(trained.values()), allow_unused=True)  # type: ignore[assignment]
            if unused := [name for name, grad in zip(trained, grads, strict=True) if grad is None]:
                return f"its parameter {unused[0]} gets no gradient. Use it, or set requires_grad=False."
        return None
