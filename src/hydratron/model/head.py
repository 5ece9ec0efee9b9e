"""The output layer. It never holds more than a chunk of the logits.

`map`, `scores` and `log_probs` are ordinary differentiable functions, which compute a chunk's logits again
going backward. `minimise` is the faster way for a loss that is a plain sum over tokens.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    gather_from_tensor_model_parallel_region,
)
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from hydratron.config.layout import Layout
from hydratron.data import IGNORE
from hydratron.model.blueprint import Blueprint
from hydratron.model.kernels.elementwise import Kernels
from hydratron.model.kernels.matmul import add_weight_grad, already_added, linear, project
from hydratron.model.limits import CHUNK_LOGITS
from hydratron.model.micro_batch import MicroBatch
from hydratron.model.modules.context import Terms
from hydratron.model.scores import TokenScores
from hydratron.model.sequence import whole_rows

# From the last norm's output, a rank's loss to back-propagate and its share of each summed term.
LossFunction = Callable[[Tensor, "Head", MicroBatch], tuple[Tensor, Terms]]


class Head:
    """What an objective gets in place of the logits."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        arch: Blueprint,
        layout: Layout,
        kernels: Kernels,
        is_embedding: bool,
    ) -> None:
        """`is_embedding` says that this rank uses the same parameter for its input."""
        self._weight, self._bias, self._kernels, self._layout = weight, bias, kernels, layout
        self._scale, self._cap, self.vocab_size = arch.logit_scale, arch.logit_cap, arch.vocab
        self._is_embedding = is_embedding
        self._first_id = mpu.get_tensor_model_parallel_rank() * len(weight)
        self._real_ids = max(0, min(len(weight), self.vocab_size - self._first_id))

    def apply(self, loss: LossFunction, hidden: Tensor, batch: MicroBatch) -> tuple[Tensor, Terms]:
        root, terms = loss(hidden, self, batch)
        # A weight shared with this stage's embedding is reported by the embedding, which finishes last.
        return root if self._is_embedding else _WeightDone.apply(root, self._weight), terms

    def map(self, function: Callable[..., Tensor], hidden: Tensor, *per_token: Tensor) -> Tensor:
        """Call `function(logits, *per_token)` on chunks of tokens, with fp32 logits of [tokens, vocabulary].

        `hidden` is [..., hidden]. Each of `per_token`, and the result, begin with the same axes.
        """

        def on_chunk(x: Tensor, *rest: Tensor) -> Tensor:
            logits = linear(self._scaled(x), self._weight, is_only_use=False)
            logits = logits if self._bias is None else logits + self._bias
            logits = (logits / self._cap).tanh() * self._cap if self._cap else logits
            logits = gather_from_tensor_model_parallel_region(logits)
            return function(logits[:, : self.vocab_size].float(), *rest)

        axes, size = hidden.shape[:-1], self._chunk_tokens(self.vocab_size)
        flat = copy_to_tensor_model_parallel_region(hidden.to(self._weight.dtype).contiguous())
        columns = (each.flatten(0, len(axes) - 1).split(size) for each in (flat, *per_token))
        if len(chunks := list(zip(*columns, strict=True))) == 1:
            return on_chunk(*chunks[0]).unflatten(0, axes)
        results = [
            checkpoint(on_chunk, *each, use_reentrant=False, preserve_rng_state=False) for each in chunks
        ]
        return torch.cat(results).unflatten(0, axes)

    def scores(self, hidden: Tensor, labels: Tensor) -> TokenScores:
        """Each in the shape of `labels`. Where a label is IGNORE, they are those of token 0."""

        def both(logits: Tensor, targets: Tensor) -> Tensor:
            log_z = logits.logsumexp(-1)
            return torch.stack([logits.gather(1, targets[:, None])[:, 0] - log_z, log_z], -1)

        targets = labels.clamp(min=0)
        log_prob, log_z = self.map(both, hidden, targets).unbind(-1)
        return TokenScores(log_prob, log_z, targets)

    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The log-probability of each label, and 0 where it is IGNORE."""
        return self.scores(hidden, labels).log_prob.where(labels != IGNORE, 0)

    def whole_rows(self, hidden: Tensor) -> Tensor:
        """From this rank's [positions, rows, hidden] to [rows, all positions, hidden]."""
        if self._layout.sequence_parallel:  # every `tp` rank will have the whole gradient
            hidden = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return whole_rows(hidden).transpose(0, 1).contiguous()

    def minimise(
        self, token_loss: Callable[[TokenScores], tuple[Tensor, Terms]], hidden: Tensor, batch: MicroBatch
    ) -> tuple[Tensor, Terms]:
        """Differentiate each chunk's loss while its logits are at hand, and skip unsupervised positions.

        The weight's gradient is added here and now. So this returns no loss that could be weighted, but a
        stand-in whose backward pass carries the rest of the gradient into the layers, and the summed terms.
        """
        if self._layout.sequence_parallel:
            hidden = gather_from_sequence_parallel_region(hidden)
        else:
            hidden = copy_to_tensor_model_parallel_region(hidden)
        hidden = self._scaled(hidden.flatten(0, 1).index_select(0, batch.supervised))  # [tokens, hidden]
        grad = torch.empty_like(hidden) if torch.is_grad_enabled() else None
        grad_bias = None if self._bias is None else torch.zeros_like(self._bias, dtype=torch.float32)
        sums: Terms = defaultdict(lambda: hidden.new_zeros((), dtype=torch.float64))
        size = self._chunk_tokens(len(self._weight))
        with torch.no_grad():
            for chunk in (slice(start, start + size) for start in range(0, max(1, len(hidden)), size)):
                outs = None if grad is None else grad[chunk], grad_bias
                for name, total in self._chunk(
                    token_loss, hidden[chunk], batch.targets[chunk], *outs
                ).items():
                    sums[name] += total
        root = _Gradient.apply(hidden, grad)
        return root if grad_bias is None else root + _Gradient.apply(self._bias, grad_bias), dict(sums)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self._scale == 1 else hidden * self._scale

    def _chunk(
        self,
        token_loss: Any,
        hidden: Tensor,
        targets: Tensor,
        grad_hidden: Tensor | None,
        grad_bias: Tensor | None,
    ) -> Terms:
        weight: Any = self._weight
        local = (targets - self._first_id)[:, None]
        owned, local = (local >= 0) & (local < self._real_ids), local.clamp(0, len(weight) - 1)
        logits = project(hidden, weight, self._bias)  # [tokens, this rank's vocabulary]
        if self._cap:
            squashed = logits.div_(self._cap).tanh_()
            logits = squashed * self._cap
        logits[:, self._real_ids :] = -1e30  # finite, as a shard may hold nothing but padding
        log_prob, own_log_z, kept = self._kernels.softmax_scores(logits, local)
        log_prob, log_z = self._over_all_shards(log_prob, own_log_z, owned)
        with torch.set_grad_enabled(grad_hidden is not None):
            leaves = [each[:, 0].detach().requires_grad_() for each in (log_prob, log_z)]
            loss, terms = token_loss(TokenScores(leaves[0], leaves[1], targets))
        if grad_hidden is not None:
            by_prob, by_z = (
                each[:, None] for each in torch.autograd.grad(loss, leaves, materialize_grads=True)
            )
            # The logits' gradient is scale * softmax + pull at the target. The scale is applied to the small
            # matrices instead, which saves a pass over the logits, so it must not be 0 where there is a pull.
            scale, pull = (by_z - by_prob) * (own_log_z - log_z).exp(), by_prob * owned
            scale = torch.where(scale.abs() < 1e-9 * pull.abs(), 1e-9 * pull, scale)
            pull = torch.where(scale == 0, 0, pull / scale)
            grad = self._kernels.softmax_gradient(kept, own_log_z, local, pull).to(hidden.dtype)
            if self._cap:
                grad = torch.ops.aten.tanh_backward(grad, squashed)
            if grad_bias is not None:
                grad_bias += (scale.to(grad.dtype).T @ grad)[0]
            grad_hidden.copy_(project(grad, weight.T).mul_(scale))
            if weight.requires_grad:
                add_weight_grad(weight.main_grad, grad, hidden.clone().mul_(scale))
        return terms

    def _over_all_shards(self, log_prob: Tensor, log_z: Tensor, owned: Tensor) -> tuple[Tensor, Tensor]:
        if self._layout.tp == 1:
            return log_prob, log_z
        mine = torch.stack([(log_prob + log_z).where(owned, 0), log_z])  # the first is the target's logit
        shards = mine.new_empty(self._layout.tp, *mine.shape)
        dist.all_gather(list(shards), mine, group=mpu.get_tensor_model_parallel_group())
        log_z = shards[:, 1].logsumexp(0)
        return shards[:, 0].sum(0) - log_z, log_z

    def _chunk_tokens(self, width: int) -> int:
        return max(1, CHUNK_LOGITS[self._weight.device.type] // width // 32) * 32


class _Gradient(torch.autograd.Function):
    """A scalar whose gradient with respect to `x` is the given one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return ctx.saved_tensors[0] * incoming, None


class _WeightDone(torch.autograd.Function):
    """Tells Megatron of a weight whose gradient goes straight into its buffer, after all of its uses."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:  # type: ignore[override]
        return grad, already_added(ctx.weight) if ctx.needs_input_grad[1] else None
