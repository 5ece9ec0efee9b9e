"""Tells a dataset's splits from the names of its files and folders, as the Hugging Face hub does."""

import re

from hydratron.data.shard import Shard
from hydratron.data.stream.fingerprint import relative_names
from hydratron.errors import UserError

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SHARDED = re.compile(r"(.+)-\d{5}-of-\d{5}")
_FILLERS = {"", "of", "part", "shard", "split", "set", "data"}
# What the `datasets` library keeps beside the splits.
_DESCRIPTIONS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}


def find_splits(shards: list[Shard]) -> dict[str, list[Shard]]:
    """The files of `train`, `validation` and `test`. A file that names no split is training data."""
    shards = [shard for shard in shards if shard.label.rpartition("/")[2] not in _DESCRIPTIONS] or shards
    names = [name.lower() for name in relative_names(shards)]
    named = [_named(name, bare=False) for name in names]
    if {"train"} not in named or all(splits <= {"train"} for splits in named):
        # Without a sibling, a word is likelier part of a title, as in test-pilot.txt.
        named = [_named(name, bare=True) for name in names]
    found: dict[str, list[Shard]] = {"train": [], "validation": [], "test": []}
    if all(splits == named[0] for splits in named):  # the user has picked them
        return found | {"train": shards}
    for shard, splits in zip(shards, named, strict=True):
        if len(splits) > 1:
            raise UserError(
                f"{shard.label} is named after the splits {' and '.join(sorted(splits))}. Rename it, or give "
                "data.path a glob of the training files alone."
            )
        found[next(iter(splits), "train")].append(shard)
    return found


def _named(name: str, bare: bool) -> set[str]:
    """A numbered shard's name counts first, then folders, then the file. `bare` names hold nothing else."""
    *folders, file = name.split("/")
    sharded = _SHARDED.match(file)
    stem = re.sub(r"(\.(txt|jsonl?|ndjson|parquet|npy|bin|gz|bz2|xz|zstd?))+$", "", file)
    for part in [*(sharded.groups() if sharded else ()), *folders, stem]:
        words = set(re.split(r"[-._ 0-9]+", part)) - _FILLERS
        is_shard = sharded and part == sharded[1]
        if (known := words & _SPLITS.keys()) and (is_shard or not bare or known == words):
            return {_SPLITS[word] for word in known}
    return set()
