"""Checkpoints as folders: their names, checksums and publication. Nothing here needs torch.

A checkpoint is written as step_N.partial and renamed once every file is on disk, so a folder named step_N
was complete at some time. Checksums tell whether it still is.
"""

import itertools
import json
import re
import shutil
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from hydratron.errors import UserError
from hydratron.system import write_durably
from hydratron.waiting import announced

# Format 1 lacks the state of the user's code, and holds a description of the model that is no longer read.
FORMAT_VERSION = 2
STATE = "hydratron.json"
CHECKSUMS = "checksums.json"
MODEL_FILES = "hf"  # the transformers config, the tokenizer and the generation config
CODE = "code"  # within that, the source of the user's own sublayers


def step_folder(root: Path, step: int) -> Path:
    return root / f"step_{step:08d}"


def partial_folder(folder: Path) -> Path:
    return folder.with_suffix(".partial")


def marker(root: Path) -> Path:
    """It outlives the checkpoints, so that losing them is never mistaken for a new run."""
    return root.parent / ".last_checkpoint"


def list_checkpoints(root: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in root.glob("step_*") if re.fullmatch(r"step_\d{8,}", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("step_")), reverse=True)


def read_state(folder: Path) -> dict[str, Any]:
    state = json.loads((folder / STATE).read_bytes())
    if state["format"] not in (1, FORMAT_VERSION):
        raise UserError(f"{folder} has format {state['format']}, which needs a newer release of Hydratron")
    return state


def checksum(path: Path) -> str:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def checksums(folder: Path, files: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in files}


def find_damage(folder: Path, part: int = 0, parts: int = 1) -> str | None:
    """Check every `parts`-th file against its checksum, and name the first bad one."""
    try:
        expected = sorted(json.loads((folder / CHECKSUMS).read_bytes()).items())
    except (FileNotFoundError, ValueError, AttributeError):
        return f"{CHECKSUMS} is missing or unreadable"

    def check(name: str, wanted: str) -> str | None:
        try:
            return None if checksum(folder / name) == wanted else f"{name} does not match its checksum"
        except FileNotFoundError:
            return f"{name} is missing"

    with announced(f"verifying {folder}"), ThreadPoolExecutor(8) as pool:
        return next(filter(None, pool.map(lambda entry: check(*entry), expected[part::parts])), None)


def publish(folder: Path, sums: Mapping[str, str]) -> None:
    write_durably(partial_folder(folder) / CHECKSUMS, json.dumps(sums, indent=1).encode())
    partial_folder(folder).rename(folder)
    write_durably(marker(folder.parent), folder.name.encode())


def set_aside(folder: Path) -> Path:
    names = (folder.with_suffix(f".damaged{number or ''}") for number in itertools.count())
    return folder.rename(next(name for name in names if not name.exists()))


def remove_partial(root: Path) -> None:
    for folder in root.glob("step_*.partial"):
        shutil.rmtree(folder)
