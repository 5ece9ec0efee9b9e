"""What a pretrained model holds beside its language model. Each checkpoint keeps it for the export."""

import json
from pathlib import Path

import torch
from safetensors.torch import save

from hydratron.model.architecture import Architecture
from hydratron.model.blueprint import Blueprint
from hydratron.model.pretrained.configs import is_multimodal
from hydratron.model.pretrained.contents import read_contents, within_whole
from hydratron.model.pretrained.hub import read_config

FOLDER = "carried"  # within a checkpoint's model files
TENSORS, PREFIX = "model.safetensors", "prefix.json"
PROCESSOR_FILES = "*processor_config.json"


def carried_from_model(folder: Path, arch: Blueprint) -> dict[str, bytes]:
    """By their path within a checkpoint's model files."""
    contents = read_contents(folder)
    if not isinstance(arch, Architecture):
        from hydratron.model.hf.weight_sources import unread_tensors

        for name in sorted(unread_tensors(contents.own, arch)):
            contents.carried[within_whole(name, contents.prefix)] = contents.own[name]
    if not contents.carried and not contents.prefix:
        return {}
    tensors = {
        name: (each.read().to(torch.bfloat16) if each.dtype == "quantized" else each.read())
        .contiguous()
        .clone()
        for name, each in contents.carried.items()
    }
    files = {TENSORS: save(tensors), PREFIX: json.dumps({"prefix": contents.prefix}).encode()}
    if is_multimodal(read_config(folder / "config.json")):
        files |= {
            path.name: path.read_bytes() for path in (folder / "config.json", *folder.glob(PROCESSOR_FILES))
        }
    return {f"{FOLDER}/{name}": content for name, content in files.items()}


def carried_from_checkpoint(model_files: Path) -> dict[str, bytes]:
    return {f"{FOLDER}/{path.name}": path.read_bytes() for path in (model_files / FOLDER).glob("*")}
