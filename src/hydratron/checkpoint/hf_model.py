"""A checkpoint as a transformers model in this process, with the user's own sublayers in place."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hydratron.checkpoint.chunks import StoredTensors
from hydratron.checkpoint.export import read_tensors
from hydratron.checkpoint.model_files import saved_model
from hydratron.config.code import importing_from, source_digest
from hydratron.config.schema import ModelConfig, stored_config
from hydratron.errors import UserError
from hydratron.model.architecture import Architecture
from hydratron.model.description import customised
from hydratron.model.hf.loading import load_module
from hydratron.model.layers.custom import PlainModule
from hydratron.model.modules.plain_call import PlainCall
from hydratron.model.modules.rotary import Rotary
from hydratron.run.checkpoints import CODE, MODEL_FILES, read_state


class _InTransformers(nn.Module):
    """A plain module where transformers expects one of its own."""

    def __init__(self, call: PlainCall, returns_pair: bool, rotary: Callable[[Tensor], Rotary]) -> None:
        super().__init__()
        self.call, self.returns_pair, self.rotary = call, returns_pair, rotary

    def forward(self, hidden_states: Tensor, *_: Any, **given: Any) -> Any:
        mask = given.get("attention_mask")
        if any(given.get(name) is not None for name in ("past_key_values", "cache")) or (
            mask is not None and not mask[..., 0, 0].all()
        ):
            raise UserError(
                f"{self.call.target} sees whole sequences: use no cache, and pad only on the right"
            )
        out, _ = self.call(hidden_states, self.rotary(hidden_states))
        return (out, None) if self.returns_pair else out


def load_hf_model(folder: Path, dtype: torch.dtype) -> Any:
    """On the CPU and in evaluation mode. Code that was edited or is gone comes from the checkpoint's copy."""
    cfg = stored_config(read_state(folder)["config"])
    now = {f"model.{name}": source_digest(plugin.target) for name, plugin in cfg.model.sublayers.items()}
    is_edited = any(cfg.code.digests.get(key, digest) != digest for key, digest in now.items())
    with importing_from(folder / MODEL_FILES / CODE) if is_edited else nullcontext():
        return _load(folder, cfg.model, dtype)


def _load(folder: Path, cfg: ModelConfig, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig

    model = customised(saved_model(folder), cfg)
    arch, config = model.arch, model.hf_config
    tensors = read_tensors(StoredTensors(folder), arch.named_tensors.values(), dtype)
    # What the user's modules replace is loaded as zeros, so that transformers misses nothing.
    standard = {
        name: tensors[name]
        if name in tensors and tensors[name].shape == named.shape
        else torch.zeros(named.shape)
        for name, named in model.standard.named_tensors.items()
    }
    loaded = load_module(config, model.standard.as_stored(standard), dtype)
    if (folder / MODEL_FILES / "generation_config.json").exists():
        loaded.generation_config = GenerationConfig.from_pretrained(folder / MODEL_FILES)
    if not (isinstance(arch, Architecture) and isinstance(model.standard, Architecture)):
        return loaded

    def rotary(x: Tensor) -> Rotary:
        return Rotary(arch, config, x.shape[1], x.device, x.dtype)

    for (layer, slot, sublayer), (*_, original) in zip(
        arch.sublayers(), model.standard.sublayers(), strict=True
    ):
        if sublayer is original:
            continue
        if not isinstance(sublayer, PlainModule):
            raise UserError(f"{type(sublayer).__name__} is built on Megatron, and cannot run in transformers")
        call, (path,) = PlainCall(sublayer), arch.naming.modules_of(slot, layer)
        for name, param in call.module.named_parameters():
            param.data = tensors[f"{path}.{name}"]
        loaded.set_submodule(path, _InTransformers(call, slot in arch.naming.returns_pair, rotary))
        loaded.config.use_cache = loaded.generation_config.use_cache = False
    return loaded.eval()
