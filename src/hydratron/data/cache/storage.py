"""Where the cache is, and how anything is written to it."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock

from hydratron.config.data import local_path
from hydratron.errors import UserError
from hydratron.system import replacing


def cache_root(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hydratron"
    chosen = cache_dir or os.environ.get("HYDRATRON_CACHE") or str(default)
    return local_path(chosen, "data.cache_dir or $HYDRATRON_CACHE").absolute()


def key_of(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Make a folder of the cache, and report a full or read-only disk as the user's to fix."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno == errno.EMFILE:
            raise
        raise UserError(
            f"The data cache cannot be written: {error} (in {folder}). "
            "Free some space there, or set data.cache_dir to another folder."
        ) from None


def lock(path: Path, timeout: float = -1) -> FileLock:
    """Only the kernel's lock will do: a marker file would outlive a killed job, and block the next."""
    return FileLock(path, timeout=timeout, fallback_to_soft=False)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    with writing_in(path.parent), replacing(path) as file:
        yield file
