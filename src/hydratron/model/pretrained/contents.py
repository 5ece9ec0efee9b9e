"""Sort a folder's tensors into those of the language model and those that only travel with it.

The second kind are a multimodal model's other towers, and layers for multi-token prediction.
"""

import re
from pathlib import Path
from typing import NamedTuple

from hydratron.errors import UserError
from hydratron.model.pretrained.configs import is_multimodal, quantization_of, text_fields
from hydratron.model.pretrained.files import FileTensor, open_tensors
from hydratron.model.pretrained.hub import read_config
from hydratron.model.pretrained.quantized import check_full_precision, dequantized

# Constants that older releases of transformers saved beside the weights.
OLD_BUFFERS = re.compile(r"(rotary_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias|\.position_ids)$")
_TEXT_MODEL = re.compile(r"(model\.)?(language|text)_model\.")


class Contents(NamedTuple):
    """Of a transformers folder."""

    own: dict[str, FileTensor]  # named as in a folder that holds the language model alone
    carried: dict[str, FileTensor]
    prefix: str  # of the language model's tensors within a multimodal model's


def read_contents(folder: Path) -> Contents:
    fields, tensors = read_config(folder / "config.json"), open_tensors(folder)
    if quantization := quantization_of(fields):
        tensors = dequantized(tensors, quantization.get("weight_block_size"))
    check_full_precision(tensors)
    prefix = ""
    if is_multimodal(fields):
        if not (prefixes := {match[0] for name in tensors if (match := _TEXT_MODEL.match(name))}):
            raise UserError(
                f"model_type={fields['model_type']} has no tensors under language_model in {folder}, so its "
                "text model cannot be found. Save the text model alone to train it as such."
            )
        prefix = max(prefixes, key=len)
    text = text_fields(folder)
    depth, more = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
    predictors = ("mtp.", "model.mtp", *(f"model.layers.{depth + number}." for number in range(more)))
    own, carried = {}, {}
    for name, tensor in tensors.items():
        is_text = not prefix or _TEXT_MODEL.match(name) or name.startswith("lm_head.")
        inner = _TEXT_MODEL.sub(r"\1", name, count=1) if prefix else name
        if is_text and not inner.startswith(predictors):
            own[inner] = tensor
        else:
            carried[name] = tensor
    return Contents(own, carried, prefix)


def within_whole(name: str, prefix: str) -> str:
    """The opposite, for one of `own`."""
    if not prefix.startswith("model."):
        return prefix + name
    return prefix + name.removeprefix("model.") if name.startswith("model.") else name


def refuse_mismatches(folder: Path, problems: list[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 8} more"] if len(problems) > 8 else []
        raise UserError(
            "\n  ".join([f"the weights in {folder} do not fit the config:", *problems[:8], *more])
        )


def untied(folder: Path, name: str) -> UserError:
    return UserError(
        f"{folder} ties its embeddings but holds a different {name}; "
        "add +model.config.tie_word_embeddings=false to train both"
    )
