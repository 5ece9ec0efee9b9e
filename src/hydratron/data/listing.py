"""Which shards a source consists of, and which of them are for validation."""

import json
import logging
import os
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import get_args

from hydratron.config.data import DataConfig, SourceConfig, SourceKind
from hydratron.data import files
from hydratron.data.demo import demo_files
from hydratron.data.formats import READER_FORMATS, format_of, formats, suffixes
from hydratron.data.shard import Shard, Split
from hydratron.data.splits import find_splits
from hydratron.errors import JSON_ERRORS, UserError

log = logging.getLogger(__name__)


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
        shards.append(shard._replace(format=name, companion=index))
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


def _find_for(cfg: SourceConfig, path: str) -> list[Shard]:
    """The user's own reader is given every file, whatever its suffix."""
    if cfg.reader is None:
        return _find(cfg.kind, path)
    url = files.normalize(path)
    found = [] if "*" in url else list(filter(None, files.look_up([url])))
    if not (found := found or list(filter(None, files.look_up(files.expand(url))))):
        raise UserError(f"{files.label_of(url)} does not exist, or is empty. Correct the path.")
    return [shard._replace(format=READER_FORMATS[cfg.kind], has_reader=True) for shard in found]


def _falcon(meta: str, root: str | None) -> list[Shard]:
    url = files.normalize(meta)
    label = files.label_of(url)
    expected = 'data=falcon needs a meta JSON that lists its shards, such as ["a.pkl", "b.pkl"].'
    if format_of("falcon", label) or Path(label).is_dir():
        raise UserError(f"{label} is not a JSON file. {expected}")
    try:
        names = json.loads(files.read_bytes(url))
    except JSON_ERRORS as error:
        raise UserError(f"{label} is not valid JSON ({error}). {expected}") from None
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise UserError(f"{label} is not a list of file names. {expected}")
    folder = files.normalize(root) if root else files.parent(url)
    return _packed_or_raw([files.join(folder, name) for name in names])


def _packed_or_raw(listed: list[str]) -> list[Shard]:
    """In a Falcon corpus a .parquet name means the .pkl beside it, if there is one."""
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


def _each_once(shards: list[Shard]) -> list[Shard]:
    """Links can lead to one file in several ways."""
    first = {shard.identity: shard for shard in reversed(shards)}
    return [shard for shard in shards if first[shard.identity] is shard]


def _named(shards: list[Shard]) -> str:
    return shards[0].label + (f" and {len(shards) - 1:,} more" if len(shards) > 1 else "")


def _validation_files(cfg: SourceConfig, path: str) -> list[Shard]:
    kind, url = cfg.kind, files.normalize(path)
    may_be_packed = kind == "falcon" and files.label_of(url).lower().endswith(".parquet") and "*" not in url
    if may_be_packed and files.look_up([files.with_suffix(url, ".parquet", ".pkl")])[0]:
        return _packed_or_raw([url])
    splits = find_splits(_find_for(cfg, path))
    shards = splits["validation"] or splits["test"] or splits["train"]
    return _each_once(_packed_or_raw([shard.url for shard in shards]) if kind == "falcon" else shards)


def identities(shards: list[Shard]) -> set[Hashable]:
    """Of these files, and of each Falcon shard's other form, raw or packed."""
    twins = [
        files.with_suffix(url, old, new)
        for shard in shards
        for url in {shard.url, shard.url if shard.remote else os.path.realpath(shard.url)}
        for old, new in ((".pkl", ".parquet"), (".parquet", ".pkl"))
        if files.label_of(url).lower().endswith(old) and (old == ".pkl" or not shard.remote)
    ]
    found = list(shards)
    for url in twins:
        with suppress(UserError):  # some servers refuse to say that a file is missing
            found += filter(None, files.look_up([url]))
    return {shard.identity for shard in found}


def _dataset(cfg: SourceConfig, path: str) -> Split:
    """A folder's or a glob's files, less the splits that are not for training."""
    splits = find_splits(_find_for(cfg, path))
    if not splits["train"]:
        raise UserError(
            f"{files.label_of(path)} has a validation and a test split, but none to train on. "
            "Give data.path the training files."
        )
    uses_split = cfg.val_path is None and cfg.val_fraction is None
    for name in "validation", "test":
        if splits[name]:
            role = "is the validation set" if name == "validation" and uses_split else "is not trained on"
            log.info("The %s split %s: %s", name, role, _named(splits[name]))
    kept_out = identities(splits["validation"] + splits["test"])
    train = [shard for shard in _each_once(splits["train"]) if shard.identity not in kept_out]
    return Split(train, _each_once(splits["validation"]) if uses_split else [])


def list_shards(cfg: SourceConfig, cache_root: Path, legacy: bool = False) -> Split:
    """The validation set is empty where there are no files for it: see `hold_out`."""
    if cfg.kind == "demo":
        return Split(*(_find("text", str(path)) for path in demo_files(cache_root)))
    assert cfg.path is not None
    if cfg.kind == "falcon":
        shards = _falcon(cfg.path, cfg.root)
        validation = shards[-1:]
    else:
        shards, validation = Split(_find(cfg.kind, cfg.path), []) if legacy else _dataset(cfg, cfg.path)
    if cfg.val_path is not None:
        validation = _find(cfg.kind, cfg.val_path) if legacy else _validation_files(cfg, cfg.val_path)
    held = {shard.url for shard in validation} if legacy else identities(validation)
    if not (train := [shard for shard in shards if (shard.url if legacy else shard.identity) not in held]):
        raise UserError(
            f"{files.label_of(cfg.path)} leaves nothing to train on: "
            f"{'its last file is' if cfg.kind == 'falcon' and not cfg.val_path else 'all its files are in'} "
            "the validation set. Add a file, or point data.val_path at other files."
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
