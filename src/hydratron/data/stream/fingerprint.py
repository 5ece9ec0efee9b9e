"""Notices that a corpus changed, and names the file, from a few numbers however many files there are.

Each file has a name, hashed to x, and a fact about it, hashed with the name to v. A seal holds the sums of v
and of x*v modulo a prime. When one file changes or is added, the second sum moves by x times what the first
one moves by, and only that file has this x.
"""

import os
from collections.abc import Iterable
from pathlib import Path

import xxhash

from hydratron.data.shard import Shard

_PRIME = 2**61 - 1
_PROBE = 1 << 16  # bytes


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(os.fsencode(text))


def seal(facts: Iterable[tuple[str, object]]) -> str:
    total = weighted = 0
    for name, fact in facts:
        value = _hash(f"{name}\0{fact}")
        total += value
        weighted += _hash(name) * value
    return f"{total % _PRIME:x}-{weighted % _PRIME:x}"


def culprit(before: str, after: str, names: Iterable[str]) -> str | None:
    """The one file whose change explains the difference between two seals, if there is one."""
    total, weighted = (
        int(new, 16) - int(old, 16) for old, new in zip(before.split("-"), after.split("-"), strict=True)
    )
    return next((name for name in names if (_hash(name) * total - weighted) % _PRIME == 0), None)


def relative_names(shards: list[Shard]) -> list[str]:
    """Names that stay the same when the files are moved together."""
    labels = [shard.label for shard in shards]
    folder, last = min(labels), max(labels)  # what these two share, all share
    while not last.startswith(folder := folder[: folder.rfind("/", 0, -1) + 1]):
        pass
    return [label.removeprefix(folder) for label in labels]


def probe(shard: Shard) -> str:
    """A digest of a local file's start, middle and end."""
    digest = xxhash.xxh3_64()
    with Path(shard.url).open("rb") as file:
        for start in (0, shard.size // 2 - _PROBE // 2, shard.size - _PROBE):
            file.seek(max(0, start))
            digest.update(file.read(_PROBE))
    return digest.hexdigest()
