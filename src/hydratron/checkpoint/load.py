"""Choose a sound checkpoint, and load it into this rank's parameters and optimizer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torch import Tensor

from hydratron.checkpoint.chunks import StoredTensors, TensorChunk, chunk_of
from hydratron.engine.ranks import Ranks
from hydratron.errors import UserError
from hydratron.optim.slots import Slot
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


def slot_chunks(slot: Slot, state: str | None, flat: Tensor) -> Iterator[TensorChunk]:
    """`flat` has one value for each element that this rank updates."""
    for tile in slot.shard.tiles:
        for part in tile.within(slot.start, slot.stop):
            yield chunk_of(slot.shard.spec, state, part.place, part.offsets, part.view(flat, slot.start))


def load(folder: Path, slots: Sequence[Slot], with_moments: bool) -> None:
    stored = StoredTensors(folder)
    chunks: list[TensorChunk] = []
    for slot in slots:
        spec, flat = slot.shard.spec, slot.shard.param.detach().view(-1)
        precise = stored.most_precise(spec)
        source = None if slot.has_master else precise
        padding = max((tile.stop for tile in slot.shard.tiles), default=0)  # a vocabulary's is not stored
        flat[padding:] = 0
        slot.main[max(0, padding - slot.start) :] = 0
        chunks += [
            chunk_of(spec, source, tile.place, tile.offsets, tile.view(flat)) for tile in slot.shard.tiles
        ]
        if slot.has_master:
            chunks += slot_chunks(slot, precise, slot.main)
        for name, moment in slot.moments.items() if with_moments else ():
            chunks += slot_chunks(slot, name, moment)
    stored.read_into(chunks)
