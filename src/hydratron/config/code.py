"""Find the files behind a `_target_` without importing them, to notice when they are edited."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

_LIBRARIES = ("hydratron", "torch", "transformers")  # whose upgrades do not make a run another one


def make_importable(folder: str | None) -> None:
    """Last on the path, so that a folder named `wandb` or `datasets` hides no library."""
    if folder and folder not in sys.path:
        sys.path.append(folder)


def source_digest(target: str) -> str | None:
    """Of the target's file and of those that it imports from beside it. Comments and layout do not count."""
    parts = target.split(".")
    roots = () if parts[0] in _LIBRARIES else (Path(entry) for entry in sys.path)
    for root in roots:
        if pending := list(_files(root, parts)):
            sources: dict[Path, bytes] = {}
            while pending:
                if (path := pending.pop()) not in sources:
                    sources[path], imported = _read(path, root)
                    # Among installed packages, every other one lies beside it.
                    own = [
                        names for names in imported if root.name != "site-packages" or names[0] == parts[0]
                    ]
                    pending += [file for names in own for file in _files(root, names)]
            return xxhash.xxh3_64_hexdigest(b"\0".join(sources[path] for path in sorted(sources)))
    return None


def _files(root: Path, parts: list[str]) -> Iterator[Path]:
    for end in range(1, len(parts) + 1):
        *folders, name = parts[:end]
        yield from filter(Path.is_file, (root.joinpath(*folders, f"{name}{x}.py") for x in ("", "/__init__")))


def _read(path: Path, root: Path) -> tuple[bytes, list[list[str]]]:
    text, imported = path.read_bytes(), []
    with suppress(SyntaxError, ValueError):  # importing it will say what is wrong
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imported += [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                package = path.relative_to(root).parts[: -node.level] if node.level else ()
                module = node.module.split(".") if node.module else []
                imported += [[*package, *module, alias.name] for alias in node.names]
        text = ast.unparse(tree).encode()
    return text, imported
