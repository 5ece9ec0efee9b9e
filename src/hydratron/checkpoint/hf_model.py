"""A checkpoint as a transformers model in this process, with the user's own sublayers in place."""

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
from hydratron.model.description import customised
from hydratron.model.layers.custom import PlainModule
from hydratron.model.modules.plain_call import PlainCall
from hydratron.run.checkpoints import CODE, MODEL_FILES, read_state


class _InTransformers(nn.Module):
    """A plain module where transformers expects one of its own."""

    def __init__(self, call: PlainCall, is_attention: bool, rotary: Any) -> None:
        super().__init__()
        self.call, self.is_attention, self.rotary = call, is_attention, rotary

    def forward(self, hidden_states: Tensor, *_: Any, **given: Any) -> Any:
        mask = given.get("attention_mask")
        if given.get("past_key_values") is not None or (mask is not None and not mask[..., 0, 0].all()):
            raise UserError(
                f"{self.call.target} sees whole sequences: use no cache, and pad only on the right"
            )
        positions = torch.arange(hidden_states.shape[1], device=hidden_states.device)[None]
        out, _ = self.call(hidden_states, self.rotary and self.rotary(hidden_states, positions))
        return (out, None) if self.is_attention else out


def load_hf_model(folder: Path, dtype: torch.dtype) -> Any:
    """On the CPU and in evaluation mode. Code that was edited or is gone comes from the checkpoint's copy."""
    cfg = stored_config(read_state(folder)["config"])
    now = {f"model.{name}": source_digest(plugin.target) for name, plugin in cfg.model.sublayers.items()}
    is_edited = any(cfg.code.digests.get(key, digest) != digest for key, digest in now.items())
    with importing_from(folder / MODEL_FILES / CODE) if is_edited else nullcontext():
        return _load(folder, cfg.model, dtype)


def _load(folder: Path, cfg: ModelConfig, dtype: torch.dtype) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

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
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    loaded = model_class.from_pretrained(None, config=config, state_dict=standard, dtype=dtype)
    if (folder / MODEL_FILES / "generation_config.json").exists():
        loaded.generation_config = GenerationConfig.from_pretrained(folder / MODEL_FILES)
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
        rotary = getattr(loaded.base_model, "rotary_emb", None)
        loaded.set_submodule(path, _InTransformers(call, slot == "attention", rotary))
        loaded.config.use_cache = loaded.generation_config.use_cache = False
    return loaded.eval()
