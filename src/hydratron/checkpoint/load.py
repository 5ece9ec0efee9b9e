"""Choose a sound checkpoint, and load it into this rank's parameters and optimizer."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from hydratron.checkpoint.chunks import StoredTensors, TensorChunk, chunk_of
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.model.shards import ParamShard
from hydratron.model.weights import Weights
from hydratron.optim.optimizer import Optimizer
from hydratron.run.checkpoints import find_damage, list_checkpoints, marker


def damage(folder: Path, ranks: Ranks) -> str | None:
    """The ranks share the files among them."""
    return next(filter(None, ranks.gather(find_damage(folder, ranks.rank, ranks.world))), None)


def newest_sound(root: Path, ranks: Ranks) -> tuple[Path | None, dict[Path, str]]:
    """The checkpoint to continue from, and what is wrong with each newer one. Nothing is changed."""
    damaged: dict[Path, str] = {}
    for folder in ranks.from_first(lambda: list_checkpoints(root)):
        if not (problem := damage(folder, ranks)):
            return folder, damaged
        damaged[folder] = problem
    had_one = ranks.from_first(marker(root).exists)
    if damaged or had_one:
        problems = [f"{folder.name}: {problem}" for folder, problem in damaged.items()] or ["they are gone"]
        fix = "Restore one from a backup, or name a new run_dir to start again."
        raise UserError("\n  ".join([f"no checkpoint in {root} can be used:", *problems]) + "\n" + fix)
    return None, damaged


def range_chunks(
    shard: ParamShard, state: str | None, flat: Tensor, stacked: bool = True
) -> Iterator[TensorChunk]:
    """`flat` has one value for each element that this rank updates."""
    spec = shard.spec if stacked else replace(shard.spec, stacked=0)
    for tile in shard.own_tiles():
        yield chunk_of(spec, state, tile.expert, tile.offsets, tile.view(flat, shard.start))


def load_weights(stored: StoredTensors, weights: Weights) -> None:
    chunks: list[TensorChunk] = []
    for shard in weights.shards:
        vars(shard.param).pop("initial", None)
        spec, flat, precise = shard.spec, shard.flat, stored.most_precise(shard.spec)
        source = precise if flat.dtype == torch.float32 else None
        padding = max((tile.stop for tile in shard.tiles), default=0)  # a vocabulary's is not stored
        flat[padding:] = 0
        shard.precise[max(0, padding - shard.start) :] = 0
        chunks += [chunk_of(spec, source, tile.expert, tile.offsets, tile.view(flat)) for tile in shard.tiles]
        if shard.master is not None:
            chunks += range_chunks(shard, precise, shard.master)
    stored.read_into(chunks)
    weights.version += 1


def moment_chunks(shards: Iterable[ParamShard], optimizer: Optimizer) -> Iterator[TensorChunk]:
    for shard in shards:
        for name, moment in shard.moments.items():
            yield from range_chunks(shard, name, moment, stacked=optimizer.layers_are_alike)
