"""A new run's weights, through a second copy of the module that transformers fills."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hydratron.model.architecture import Architecture
from hydratron.model.blueprint import Blueprint
from hydratron.model.hf.blueprint import TransformersBlueprint
from hydratron.model.hf.loading import load_module, new_module, refusing
from hydratron.model.pretrained.contents import OLD_BUFFERS, read_contents, refuse_mismatches, untied
from hydratron.model.shards import Tile
from hydratron.model.tensors import TensorSpec
from hydratron.model.weight_sources import WeightSource, whole_random_weights


def random_weights(config: Any, native: Architecture | None, seed: int) -> WeightSource:
    """A native family gets the weights that its native layers would, so that the two can be compared."""
    if native:
        return _from(load_module(config, native.as_stored(whole_random_weights(native, seed)), torch.float32))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return _from(new_module(config, torch.float32))


def pretrained_weights(folder: Path, config: Any, arch: Blueprint, precision: torch.dtype) -> WeightSource:
    stored = read_contents(folder).own
    largest = max(stored.values(), key=lambda each: torch.Size(each.shape).numel(), default=None)
    # Where the dtypes agree, the files are mapped and not copied.
    dtype = precision if largest and largest.dtype in ("BF16", "quantized") else torch.float32
    tensors = {
        name: each.read().to(dtype) if each.dtype == "quantized" else each.read()
        for name, each in stored.items()
    }
    with refusing(config.model_type, f"transformers cannot load {folder}"):
        module, report = load_module(
            config, tensors, dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    problems = [
        f"{kind}: {name}" for kind in ("missing", "unexpected") for name in sorted(report[f"{kind}_keys"])
    ]
    problems += [
        f"{name} has the shape {tuple(found)}, not {tuple(wanted)}"
        for name, found, wanted in sorted(report["mismatched_keys"])
    ]
    refuse_mismatches(folder, problems)
    loaded = module.state_dict(keep_vars=True)
    for spec in arch.tensors:
        for name in (name for name in spec.aliases if loaded[name] is not loaded[spec.name]):
            if not torch.equal(loaded[name], loaded[spec.name]):
                raise untied(folder, name)
    # Loading has rounded the few tensors that a bf16 model keeps in fp32.
    homes = _homes(stored, module).items()
    return _from(
        module, {home: tensors[name] for name, home in homes if home and stored[name].dtype == "F32"}
    )


def unread_tensors(stored: Collection[str], arch: Blueprint) -> set[str]:
    """Those that transformers passes over and other programs may expect, as in Gemma 4's last layers."""
    assert isinstance(arch, TransformersBlueprint)
    homes = _homes(stored, arch.module)
    return {name for name in stored if name not in homes and not OLD_BUFFERS.search(name)}


def _homes(stored: Iterable[str], module: Any) -> dict[str, str | None]:
    """The module's name for each stored tensor that it takes, or None where that is joined or split."""
    steps, own, homes = get_model_conversion_mapping(module), module.state_dict(), {}
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    for name in stored:
        home, conversion = rename_source_key(name, renamings, converters, module.base_model_prefix, own)
        if home in own:
            homes[name] = None if conversion else home
        elif name in own:
            homes[name] = name
    return homes


def _from(module: Any, exact: dict[str, Tensor] | None = None) -> WeightSource:
    tensors = module.state_dict() | (exact or {})

    def fill(spec: TensorSpec, tile: Tile, out: Tensor) -> None:
        out.copy_(tensors[spec.name][tile.expert].reshape(out.shape))

    return fill
