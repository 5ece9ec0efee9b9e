"""Which shards a source consists of, and which of them are for validation."""

import json
import logging
from pathlib import Path
from typing import NamedTuple, get_args

from hydratron.config.data import DataConfig, SourceConfig, SourceKind
from hydratron.data import files
from hydratron.data.demo import demo_files
from hydratron.data.formats import format_of, formats, suffixes
from hydratron.data.shard import Shard
from hydratron.errors import UserError

log = logging.getLogger(__name__)

VAL_FRACTION = 0.01
VAL_MAX_BYTES = 8 << 20  # the default holds out no more than this, which is a few million tokens


class Split(NamedTuple):
    train: list[Shard]
    validation: list[Shard]


def _reads(kind: str, name: str) -> str:
    """The end of a message about a file that this kind of data does not read."""
    if others := [other for other in get_args(SourceKind) if format_of(other, name)]:
        fix = f"Choose data={' or data='.join(others)}"
    else:
        fix = "Convert it to one of those" + ", or rename it to .txt if it is plain text" * (kind == "text")
    return f"data={kind} reads ({', '.join(suffixes(kind))}). {fix}."


def _identify(kind: str, urls: list[str], found: list[Shard | None]) -> list[Shard]:
    """Give each file its format, and its index file if the format has one."""
    shards = []
    for url, shard in zip(urls, found, strict=True):
        if shard is None:
            fix = "Restore it, or correct the meta JSON or data.root" if kind == "falcon" else "Restore it"
            raise UserError(f"{files.label_of(url)} is missing. {fix}.")
        if (name := format_of(kind, shard.label)) is None:
            raise UserError(f"{shard.label} is not a file that {_reads(kind, shard.label)}")
        index = None
        if suffix := formats()[name].companion_suffix:
            ending = Path(shard.label).suffix
            index_url = files.with_suffix(url, ending, suffix.upper() if ending.isupper() else suffix)
            if (index := files.look_up([index_url])[0]) is None:
                raise UserError(f"{files.label_of(index_url)} is missing. Put it beside {shard.label}.")
        shards.append(Shard(url, shard.label, shard.size, shard.stamp, name, index))
    return shards


def _find(kind: str, path: str) -> list[Shard]:
    """The shards that a file, folder, glob or URL stands for."""
    url = files.normalize(path)
    label, names = files.label_of(url), [url]
    if kind == "tokens" and format_of(kind, label) is None:  # Megatron names a pair by its prefix
        names = [files.with_suffix(url, ".idx" if label.lower().endswith(".idx") else "", ".bin"), url]
    for name in names:
        # A web server answers for a folder as it does for a file.
        may_be_file = "://" not in name or (format_of(kind, files.label_of(name)) and "*" not in name)
        if may_be_file and (shard := files.look_up([name])[0]):
            return _identify(kind, [name], [shard])
    everything = files.expand(url)
    if not (urls := [each for each in everything if format_of(kind, files.label_of(each))]):
        if not everything:
            raise UserError(f"{label} does not exist, or is empty. Correct the path.")
        other = files.label_of(everything[0])
        raise UserError(f"{label} holds files such as {other}, but none that {_reads(kind, other)}")
    shards = _identify(kind, urls, files.look_up(urls))
    used = {*urls, *(shard.companion.url for shard in shards if shard.companion)}
    if others := [files.label_of(each) for each in everything if each not in used]:
        for other in others:
            if kind == "tokens" and other.lower().endswith(".idx"):
                raise UserError(
                    f"The .bin that belongs to {other} is missing. Restore it, or remove the .idx."
                )
        log.warning(
            "Left out %d file(s) that data=%s does not read, such as %s", len(others), kind, others[0]
        )
    return shards


def _falcon(meta: str, root: str | None) -> list[Shard]:
    url = files.normalize(meta)
    label = files.label_of(url)
    expected = 'data=falcon needs a meta JSON that lists its shards, such as ["a.pkl", "b.pkl"].'
    if format_of("falcon", label) or Path(label).is_dir():
        raise UserError(f"{label} is not a JSON file. {expected}")
    try:
        names = json.loads(files.read_bytes(url))
    except ValueError as error:
        raise UserError(f"{label} is not valid JSON ({error}). {expected}") from None
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"{label} is not a list of file names. {expected}")
    folder = files.normalize(root) if root else files.parent(url)
    listed = [files.join(folder, name) for name in names]
    urls = [
        files.with_suffix(each, ".parquet", ".pkl")
        if files.label_of(each).lower().endswith(".parquet")
        else each
        for each in listed
    ]
    found = files.look_up(urls)
    unpacked = [number for number, shard in enumerate(found) if shard is None]
    for number, shard in zip(unpacked, files.look_up([listed[each] for each in unpacked]), strict=True):
        urls[number], found[number] = listed[number], shard
    return _identify("falcon", urls, found)


def hold_out(shards: list[Shard], fraction: float | None) -> Split:
    """Hold out the end of the corpus. File sizes decide where, so no seed, length or layout changes it.

    Sizes count only to a factor of two, so that line ends or a byte-order mark do not move the cut.
    """
    largest = max(shard.size for shard in shards)

    def rough(size: int) -> float:
        return 0.5 ** (max(1, largest // size).bit_length() - 1) if size else 0

    total = sum(rough(shard.size) for shard in shards)
    wanted = total * (VAL_FRACTION if fraction is None else fraction)
    if fraction is None:
        wanted = min(wanted, VAL_MAX_BYTES / 2 ** largest.bit_length())
    train, validation = list(shards), []
    while wanted > 1e-12:
        shard = train.pop()
        if (size := rough(shard.size)) > wanted:
            cut = 1 - wanted / size
            train.append(shard._replace(part=(0.0, cut)))
            shard = shard._replace(part=(cut, 1.0))
        validation.append(shard)
        wanted -= size
    return Split(train, validation[::-1])


def list_shards(cfg: SourceConfig, cache_root: Path) -> Split:
    """The validation set is empty where the user named none: see `hold_out`."""
    if cfg.kind == "demo":
        return Split(*(_find("text", str(path)) for path in demo_files(cache_root)))
    assert cfg.path is not None
    shards = _falcon(cfg.path, cfg.root) if cfg.kind == "falcon" else _find(cfg.kind, cfg.path)
    if cfg.val_path is not None:
        validation = _find(cfg.kind, cfg.val_path)
    elif cfg.kind == "falcon":
        validation = shards[-1:]
    else:
        return Split(shards, [])
    held = {shard.url for shard in validation}
    if not (train := [shard for shard in shards if shard.url not in held]):
        why = (
            "its last file is the validation set" if cfg.val_path is None else "val_path names all its files"
        )
        raise UserError(
            f"{files.label_of(cfg.path)} leaves nothing to train on: {why}. "
            "Add a file, or point data.val_path at other files."
        )
    return Split(train, validation)


def needs_tokenizer(cfg: DataConfig) -> bool:
    """Whether any source that is in use holds raw text."""
    for source in cfg.named_sources().values():
        if source.weight == 0:
            continue
        if source.kind == "demo":
            return True
        names = set(suffixes(source.kind).values())
        if len({formats()[name].tokenized for name in names}) > 1:  # only its files can tell
            names = {shard.format for shards in list_shards(source, Path()) for shard in shards}
        if not all(formats()[name].tokenized for name in names):
            return True
    return False
