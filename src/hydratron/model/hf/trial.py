"""Find out what a transformers model does by running it, as no list of models stays true.

The trial has the model's real shape, random weights, and fp32.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hydratron.errors import UserError
from hydratron.model.hf.body import Body
from hydratron.model.hf.loading import load_module, quietly, refusing
from hydratron.model.hf.noise import Noise
from hydratron.model.hf.probe import POSITIONS, are_close, leaves_of, logits_of, probe_tokens, shortened
from hydratron.model.hf.speedups import OURS, Speedups, recompute_layers
from hydratron.model.pretrained.configs import Fields, build_config, fields_of, whole_fields

_FASTER: dict[str, tuple[Any, ...]] = {"attention": (OURS, "sdpa"), "experts": (OURS,), "norms": (True,)}
_DRAWS_WITH_EXPERTS = 3
_CANNOT_RUN = "transformers cannot run it on token ids alone"


@dataclass(frozen=True)
class Findings:
    """What the trial found."""

    speedups: Speedups
    packs: bool  # whether documents can share a row without seeing each other
    logit_scale: float
    logit_cap: float | None
    used: frozenset[str]  # the parameters that text reaches, before the output layer
    always_used: frozenset[str]  # those that even one token reaches


class Trial:
    """Refuses a model that cannot be trained rightly."""

    def __init__(self, config: Any, vocab: int, seq_len: int, device: torch.device) -> None:
        self._type, self._vocab, self._noise = config.model_type, vocab, Noise(device)
        self._fields = shortened(fields_of(config), seq_len)
        lacks_padding = self._fields.get("pad_token_id", 0) is None
        with refusing(self._type, _CANNOT_RUN + ", perhaps as its pad_token_id is null" * lacks_padding):
            self._config = build_config(self._fields)
            self._weights = self._noise.weights(self._config)
            self._plain = self._load(Speedups())
            self._draws = [
                probe_tokens(vocab, self._fields, min(seq_len, POSITIONS), device, seed)
                for seed in range(_DRAWS_WITH_EXPERTS if "expert" in " ".join(self._weights) else 1)
            ]
            self._tokens, self._expected = self._draws[0], cache(partial(_two_rows, self._plain))
            self._expected(self._tokens)

    def check(self) -> tuple[float, float | None]:
        """Whether it can be trained at all. Gives the scale and the cap of its logits."""
        with refusing(self._type, _CANNOT_RUN):
            self._check_causal()
            return self._logit_function()

    def findings(self, needs_routers: bool, recomputed: list[str]) -> Findings:
        """`recomputed` names the layers that will be."""
        scale, cap = self.check()
        with refusing(self._type, _CANNOT_RUN):
            speedups, module = self._fastest()
            packs = speedups.attention == OURS and _succeeds(partial(self._holds, self._isolates, module))
            found = Findings(speedups, packs, scale, cap, *self._used(module, needs_routers))
        way_on = "; try trainer.recompute=false" * bool(recomputed)
        with refusing(self._type, f"its backward pass fails{way_on}"), torch.enable_grad(), quietly():
            recompute_layers(self._plain, recomputed)
            logits = self._plain(input_ids=self._tokens[:1], use_cache=False).logits
            torch.autograd.grad(logits.sum(), list(self._plain.get_input_embeddings().parameters()))
        return found

    def check_whole(self, whole: Fields) -> None:
        """On text, a multimodal model must compute what its language model does alone."""
        mappings = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        with refusing(whole["model_type"], _CANNOT_RUN):
            config = build_config(whole_fields(whole, self._fields))
            kind = next((each[type(config)] for each in mappings if type(config) in each), None)
            kind = kind or getattr(transformers, whole["architectures"][0])
            options = {"attn_implementation": "eager", "experts_implementation": "eager"}
            module = load_module(config, self._noise.weights(config, kind), torch.float32, kind, **options)
            is_alike = self._holds(self._agrees, self._noise.to_device(module))
        if not is_alike:
            raise UserError(
                f"model_type={whole['model_type']} computes other logits for text than its {self._type} does "
                "alone, so training that would be wrong. Save the text model alone to train it as such."
            )

    def _load(self, speedups: Speedups) -> Any:
        return self._noise.to_device(speedups.load(self._config, self._weights, torch.float32))

    def _refuse(self, problem: str) -> UserError:
        return UserError(f"model_type={self._type} cannot be trained with this config: {problem}")

    def _holds(self, claim: Callable[..., bool], *arguments: Any) -> bool:
        """Now and then rounding tips a router's choice. A real difference shows for any tokens."""
        return any(claim(*arguments, tokens) for tokens in self._draws)

    def _agrees(self, module: Any, tokens: Tensor) -> bool:
        return are_close(_two_rows(module, tokens), self._expected(tokens))

    def _ignores(self, part: Any, tokens: Tensor) -> bool:
        """Whether the first half of the first row is the same with other tokens in `part` of two rows."""
        changed, half = tokens.clone(), tokens.shape[1] // 2 - 1
        changed[part] = tokens[2][part[1]]
        return are_close(_two_rows(self._plain, changed)[0, :half], self._expected(tokens)[0, :half])

    def _check_causal(self) -> None:
        if not self._expected(self._tokens).isfinite().all() or not self._holds(self._agrees, self._plain):
            raise self._refuse("its results are not finite, or change from one call to the next")
        if not self._holds(self._ignores, (0, slice(self._tokens.shape[1] // 2 - 1, None))):
            problem = "it is not causal, as later tokens change the results of earlier ones."
            fix = " Add +model.config.is_decoder=true to train it as a decoder."
            raise self._refuse(problem + fix * (self._fields.get("is_decoder") is False))
        if not self._holds(self._ignores, (1, slice(None))):
            raise self._refuse("one row changes another's results, which would depend on the micro-batch")

    def _logit_function(self) -> tuple[float, float | None]:
        """Some models scale or cap what their output layer gives. Made-up outputs show by how much."""
        head, seen = self._plain.get_output_embeddings(), []

        def answer(value: float) -> float:
            with head.register_forward_hook(lambda *call: torch.full_like(call[2], value)):
                return float(logits_of(self._plain, self._tokens[:1, :2]).max())

        scale, limit = answer(2.0**-20) * 2**20, answer(2.0**40)
        cap = None if limit > 2**39 * scale else limit
        scale = 1.0 if abs(scale - 1) < 1e-6 else scale
        with head.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
            expected = _two_rows(self._plain, self._tokens)
        logits = nn.functional.linear(seen[0] * scale, head.weight, head.bias)
        logits = (logits / cap).tanh() * cap if cap else logits
        if len(seen) > 1 or not are_close(logits[..., : self._vocab], expected):
            raise self._refuse("its logits are not those of its output layer, perhaps scaled and capped")
        return scale, cap

    def _fastest(self) -> tuple[Speedups, Any]:
        """All of ours if that works, and otherwise each that does."""
        best, module = Speedups(), None

        def adopt(speedups: Speedups) -> bool:
            nonlocal best, module
            if works := self._holds(self._agrees, faster := self._load(speedups)):
                best, module = speedups, faster
            return works

        if not _succeeds(partial(adopt, Speedups(OURS, OURS, True))):
            for name, choices in _FASTER.items():
                any(_succeeds(partial(adopt, best._replace(**{name: each}))) for each in choices)
        return best, module or self._load(best)

    def _isolates(self, module: Any, tokens: Tensor) -> bool:
        tokens, length = tokens[:2], tokens.shape[1]
        cuts = sorted({0, length // 3, length, length + 1, length + length // 6, 2 * length})
        lengths = [end - start for start, end in itertools.pairwise(cuts)]
        positions = torch.cat([torch.arange(each, device=tokens.device) for each in lengths]).view_as(tokens)
        packed = logits_of(module, tokens, position_ids=positions, document_lengths=lengths)
        apart = [logits_of(self._plain, document[None]) for document in tokens.flatten().split(lengths)]
        return are_close(packed, torch.cat(apart, 1).view_as(packed))

    def _used(self, module: Any, needs_routers: bool) -> tuple[frozenset[str], frozenset[str]]:
        names, body, found = {param: name for name, param in module.named_parameters()}, Body(module), []
        for tokens in self._tokens, self._tokens[:1, :1]:
            with torch.enable_grad():
                hidden, routers = body(tokens, needs_routers)
            found.append(frozenset(names[leaf] for leaf in leaves_of(hidden) if leaf in names))
            if needs_routers and not routers:
                raise self._refuse(
                    "its routers' logits cannot be had for a balancing loss; set model.aux_loss=0"
                )
        return found[0], found[1]


def _two_rows(module: Any, tokens: Tensor) -> Tensor:
    return logits_of(module, tokens[:2])


def _succeeds(attempt: Callable[[], bool]) -> bool:
    try:
        return attempt()
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model's code expects something that ours lacks
        return False
