"""Find the files behind a `_target_` without importing them, to notice when they are edited."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

_LIBRARIES = ("hydratron", "torch", "transformers")  # whose upgrades do not make a run another one


def make_importable(folder: str | None) -> None:
    """Last on the path, so that a folder named `wandb` or `datasets` hides no library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)


def source_files(target: str) -> dict[str, Path]:
    """The target's file and those that it imports from beside it, by their paths within the package."""
    parts = target.split(".")
    for root in () if parts[0] in _LIBRARIES else map(Path, sys.path):
        found: set[Path] = set()
        pending = list(_files(root, parts))
        while pending:
            if (path := pending.pop()) not in found:
                found.add(path)
                # Among installed packages, every other one lies beside it.
                own = (
                    each
                    for each in _imports(path, root)
                    if root.name != "site-packages" or each[0] == parts[0]
                )
                pending += [file for names in own for file in _files(root, names)]
        if found:
            return {path.relative_to(root).as_posix(): path for path in sorted(found)}
    return {}


def source_digest(target: str) -> str | None:
    """Comments and layout do not count."""
    sources = [ast.unparse(_parsed(path)) for path in source_files(target).values()]
    return xxhash.xxh3_64_hexdigest("\0".join(sources).encode()) if sources else None


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Within it, the modules in `folder` take the place of any others of their names."""
    names = {path.stem for path in folder.iterdir()}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in names}

    others = take_out()
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        take_out()
        sys.modules.update(others)


def _files(root: Path, parts: list[str]) -> Iterator[Path]:
    for end in range(1, len(parts) + 1):
        *folders, name = parts[:end]
        yield from filter(Path.is_file, (root.joinpath(*folders, f"{name}{x}.py") for x in ("", "/__init__")))


def _parsed(path: Path) -> ast.Module:
    with suppress(SyntaxError, ValueError):  # importing it will say what is wrong
        return ast.parse(path.read_bytes())
    return ast.parse("")


def _imports(path: Path, root: Path) -> Iterator[list[str]]:
    for node in ast.walk(_parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(root).parts[: -node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            yield from ([*package, *module, alias.name] for alias in node.names)
