"""A shard is one file of a corpus. This module gives its bytes, local or remote, compressed or not."""

import bz2
import gzip
import lzma
import os
import shutil
import string
import tempfile
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol
from urllib.parse import quote

from hydratron.data.retrying import Unavailable, is_local_trouble, may_pass
from hydratron.errors import UserError


def _open_zstd(file: IO[bytes]) -> Any:
    import pyarrow  # unlike the zstandard package, it notices a stream that was cut off

    return pyarrow.CompressedInputStream(file, "zstd")


DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


class Selection(Protocol):
    """Chooses the stretches of a shard's tokens that are in use."""

    def spans(self, entry: Any) -> list[tuple[int, int]]: ...


class Shard(NamedTuple):
    """One file of a corpus."""

    url: str  # an absolute path or a URL. It may hold credentials: show `label` instead.
    label: str
    size: int  # in bytes
    stamp: str  # changes whenever the file does
    format: str = ""  # a module in formats/
    companion: "Shard | None" = None  # a second file that the format needs
    part: Selection | None = None  # the tokens in use, where some are held out
    identity: Hashable = None  # the same under every name and link that the file has
    has_reader: bool = False  # the user's own reads it, whatever its suffix

    def __repr__(self) -> str:
        return f"Shard({self.label!r})"

    @property
    def remote(self) -> bool:
        return "://" in self.url

    @property
    def plain(self) -> bool:
        """Whether the file can be memory-mapped where it lies."""
        return not self.remote and not split_suffix(self.label)[1]

    def check_unchanged(self) -> None:
        path = Path(self.url)
        if not self.remote and not (path.exists() and local_stamp(path.stat()) == self.stamp):
            raise UserError(
                f"{self.label} was changed or removed while in use. Start again once the file is in place."
            )


class Split(NamedTuple):
    """A source's training and validation files."""

    train: list[Shard]
    validation: list[Shard]


def split_suffix(name: str) -> tuple[str, str]:
    """`a.JSONL.gz` gives (".jsonl", ".gz"), and `a.txt` gives (".txt", "")."""
    stem, dot, last = name.lower().rpartition(".")
    if dot + last in DECOMPRESSORS:
        return "." + stem.rpartition(".")[2], dot + last
    return dot + last, ""


def local_stamp(stat: os.stat_result) -> str:
    # ctime gives away a rewrite that kept both the size and the modification time.
    return f"{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"


def filesystem_of(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL, and the path within it."""
    import fsspec

    if not url.startswith("http"):
        return fsspec.url_to_fs(url)
    from aiohttp import ClientTimeout

    # By default a download fails after five minutes, however well it goes, and a signed query is respelled.
    timeout = ClientTimeout(total=None, sock_connect=30, sock_read=120)
    signed = "?" in url
    url = quote(url, safe=string.punctuation) if signed else url  # what is escaped already stays as it is
    return fsspec.url_to_fs(url, client_kwargs={"timeout": timeout}, encoded=signed)


def open_remote(url: str) -> IO[bytes]:
    filesystem, path = filesystem_of(url)
    # One plain request, which also suits a web server that cannot serve ranges.
    return filesystem.open(path, "rb", **({"block_size": 0} if url.startswith("http") else {}))


@contextmanager
def open_shard(shard: Shard, scratch: Path) -> Iterator[IO[bytes]]:
    """The shard's bytes as a seekable file. Remote and compressed ones pass through a file in `scratch`."""
    with ExitStack() as stack:

        def spooled(source: IO[bytes]) -> IO[bytes]:
            copy = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            shutil.copyfileobj(source, copy, 1 << 20)
            copy.seek(0)
            return copy

        if shard.remote:
            try:
                file = spooled(stack.enter_context(open_remote(shard.url)))
            except Exception as error:  # each fsspec backend has its own
                if is_local_trouble(error):
                    raise
                cause = error.__cause__ or error
                kind = Unavailable if may_pass(error) else UserError
                raise kind(
                    f"{shard.label} could not be downloaded: {type(cause).__name__}: {cause}."
                ) from None
            if (size := os.fstat(file.fileno()).st_size) != shard.size:
                raise Unavailable(f"{shard.label}: received {size} of {shard.size} bytes.")
        else:
            shard.check_unchanged()
            try:
                file = stack.enter_context(Path(shard.url).open("rb"))
            except OSError as error:
                raise UserError(f"{shard.label} cannot be read: {error.strerror}.") from None
        if compression := split_suffix(shard.label)[1]:
            try:
                file = spooled(DECOMPRESSORS[compression](file))
            except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
                if is_local_trouble(error):
                    raise
                raise UserError(
                    f"{shard.label} could not be decompressed: {error}. If it is cut off, copy it again."
                ) from None
        yield file
