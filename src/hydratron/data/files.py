"""Finding files, local or remote, and learning their size and version without reading them.

Paths are plain strings here: with thousands of shards, pathlib would take most of the start-up time.
"""

# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH116, PTH118, PTH120, PTH123, PTH207
import glob
import os
import re
import socket
import stat
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, urlsplit

import xxhash

from hydratron.config.data import is_url
from hydratron.config.redaction import redact
from hydratron.data.retrying import Unavailable, may_pass, retrying
from hydratron.data.shard import Shard, filesystem_of, local_stamp, open_remote
from hydratron.errors import UserError, causes
from hydratron.run.folder import RunFolder

# What the various fsspec backends call a file's version.
_VERSION_KEYS = ("etag", "last-modified", "lastmodified", "last_modified", "mtime", "generation", "blob_id")


def normalize(path: str) -> str:
    if is_url(path) and "::" in re.sub(r"\[.*?\]|\?.*", "", path):  # not in an IPv6 address or a query
        raise UserError(f"{redact(path)} is a chained URL. Name the files themselves, or unpack the archive.")
    if path.startswith("file://"):
        path = unquote(path.removeprefix("file://"))
    return path if is_url(path) else os.path.abspath(os.path.expanduser(path))


def label_of(url: str) -> str:
    return redact(url) if is_url(url) else url


def join(folder: str, name: str) -> str:
    if is_url(name):
        return normalize(name)
    if is_url(folder) and not name.startswith("/"):
        path, mark, query = folder.partition("?")
        return f"{path.rstrip('/')}/{name}{mark}{query}"
    return os.path.normpath(os.path.join(folder, name))


def parent(url: str) -> str:
    path, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return os.path.dirname(path) + mark + query


def with_suffix(url: str, old: str, new: str) -> str:
    """Replace the ending `old`, whatever its case."""
    path, mark, query = url.partition("?") if is_url(url) else (url, "", "")
    return path[: len(path) - len(old)] + new + mark + query


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each fsspec backend has its own
        cause = error.__cause__ or error
        # Before a server has answered once, a wrong address is likelier than a pause.
        absent = any(isinstance(each, ConnectionRefusedError | socket.gaierror) for each in causes(error))
        raise (Unavailable if is_url(url) and may_pass(error) and not absent else UserError)(
            f"{label_of(url)} cannot be read: {redact(f'{type(cause).__name__}: {cause}')}. "
            "Check the address, and that you have access to it."
        ) from None


def read_bytes(url: str) -> bytes:
    def read() -> bytes:
        with _reaching(url), open_remote(url) if is_url(url) else open(url, "rb") as file:
            return file.read()

    return retrying(read)


def _look_up_local(path: str) -> Shard | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if not stat.S_ISREG(found.st_mode):
        return None
    stamp = local_stamp(found)
    return Shard(path, path, found.st_size, stamp, identity=(found.st_dev, found.st_ino, stamp))


def _look_up(url: str) -> Shard | None:
    if not is_url(url):
        return _look_up_local(url)
    with _reaching(url):
        filesystem, path = filesystem_of(url)
        try:
            info = {key.lower(): value for key, value in filesystem.info(path).items()}
        except FileNotFoundError as error:
            # Over HTTP a refusal or a dead server arrives as this too, and must not pass for a missing file.
            if url.startswith("http") and getattr(error.__cause__, "status", None) != 404:
                raise
            return None
        if info["type"] != "file":
            return None
        size, version = info.get("size"), [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
        if size is None or not version:  # only the content can tell whether the cache is stale
            size, digest = 0, xxhash.xxh3_128()
            with open_remote(url) as file:
                while block := file.read(1 << 20):
                    size += len(block)
                    digest.update(block)
            version = [digest.hexdigest()]
    stamp = f"{size}-{'-'.join(version)}"
    return Shard(url, redact(url), size, stamp, identity=(unquote(redact(url)), stamp))


def look_up(urls: list[str]) -> list[Shard | None]:
    """None for each one that is not a file."""
    if not any(map(is_url, urls)):
        return [_look_up_local(path) for path in urls]
    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(lambda url: retrying(lambda: _look_up(url)), urls))
    finally:
        pool.shutdown(cancel_futures=True)


def _tree(folder: str, with_runs: bool, above: tuple[str, ...] = ()) -> Iterator[tuple[str, list[str]]]:
    """A folder and each one below it, with their files. A link is followed unless it leads back."""
    with _reaching(folder):
        found = [each.path for each in os.scandir(folder) if not each.name.startswith(".")]
    above = (*above, os.path.realpath(folder) + "/")
    folders = set(filter(os.path.isdir, found))
    yield folder, [path for path in found if path not in folders]
    for path in folders:
        target = os.path.realpath(path).rstrip("/") + "/"
        # With data.path=. a run would find its own files when it goes on.
        if not any(each.startswith(target) for each in above) and (with_runs or not _is_run(path)):
            yield from _tree(path, with_runs, above)


def _walk(folder: str) -> Iterator[str]:
    return (path for _, paths in _tree(folder, with_runs=False) for path in paths)


def _glob(pattern: str) -> list[str]:
    """The library's `**` would go round a loop of links."""
    head, star, rest = f"{pattern}/".partition("/**/")
    if not star:
        return glob.glob(pattern)
    tops = filter(os.path.isdir, glob.glob(head or "/"))
    found = [each for top in tops for each in _tree(top, with_runs=True)]
    if not rest:
        return [path for _, paths in found for path in paths]
    return [path for folder, _ in found for path in _glob(f"{glob.escape(folder)}/{rest[:-1]}")]


def _is_run(folder: str) -> bool:
    run = RunFolder(Path(folder))
    return os.path.exists(run.sweep_records) or (os.path.exists(run.record) and os.path.exists(run.hydra))


def expand(pattern: str) -> list[str]:
    """The files in a folder and below it, or those that match a glob, in order. Hidden ones are left out."""
    if not is_url(pattern):
        matches = [pattern] if os.path.isdir(pattern) else _glob(pattern)
        return sorted({path for each in matches for path in (_walk(each) if os.path.isdir(each) else [each])})
    return retrying(lambda: _expand_remote(pattern))


def _expand_remote(pattern: str) -> list[str]:
    with _reaching(pattern):
        filesystem, path = filesystem_of(pattern)
        magic = glob.has_magic(urlsplit(path).path if is_url(path) else path)
        found = filesystem.glob(path, detail=True) if magic else {path: {"type": "directory"}}
        names = {name for name, info in found.items() if info["type"] != "directory"}
        for folder in found.keys() - names:
            names.update(filesystem.find(folder.rstrip("/") + "/"))
    # Some backends leave the scheme and the host out of the names that they list.
    prefix = pattern.partition(path.rstrip("/"))[0]
    named = pattern.count("/.")  # hidden folders that the user chose
    urls = (name if is_url(name) else prefix + name for name in names)
    return sorted(url for url in urls if url.count("/.") <= named)
