"""Ask the hub once for a job, and once more for each machine that does not share the first one's cache."""

import os
from pathlib import Path

from hydratron.engine.ranks import Ranks
from hydratron.model.pretrained.hub import Download, fetch


def fetch_once(ranks: Ranks, wanted: Download) -> Path:
    """Every rank must call it."""
    if ranks.world == 1 or all(ranks.gather(Path(wanted.name).is_dir())):
        return fetch(wanted)

    def download() -> tuple[Path, list[Path]]:
        return (folder := fetch(wanted)), list(folder.iterdir())

    folder, files = ranks.patiently(lambda: download() if ranks.rank == 0 else None)[0]  # type: ignore[misc]
    if all(ranks.gather(has_them := all(path.exists() for path in files))):
        return folder
    pinned = wanted._replace(revision=folder.name)
    ranks.patiently(lambda: not has_them and os.environ.get("LOCAL_RANK", "0") == "0" and fetch(pinned))
    return ranks.together(lambda: folder if has_them else fetch(pinned, cached_only=True))[ranks.rank]
